"""Choosing a detector's threshold, and how strictly it suppresses duplicates."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from ...metrics.box_matching import best_threshold, match_images
from ...metrics.detection import AveragePrecision
from ...models.detection_outputs import post_process
from .inference import as_rows

_NMS_IOUS = (0.3, 0.5, 0.7)
_MIN_GAIN = 0.005  # in the mean of AP and F1, for which another overlap replaces the model's usual one


class OperatingPoint(NamedTuple):
    threshold: float | None  # None if no threshold finds an object
    nms_iou: float
    merit: float


def choose_operating_point(
    outputs: Sequence[Mapping[str, Tensor]], references: Sequence[list], class_names: Sequence[str], usual_iou: float
) -> OperatingPoint:
    """`outputs` are the model's for some batches, and `references` the metric's rows for each of their images."""

    def try_overlap(nms_iou: float) -> OperatingPoint:
        found = [image for batch in outputs for image in post_process(batch, -1, nms_iou, None)]
        predictions = [as_rows(image).tolist() for image in found]
        threshold, f1 = best_threshold(match_images(predictions, references))
        average_precision = AveragePrecision(class_names)._compute(predictions, references)["map"]
        return OperatingPoint(threshold, nms_iou, merit=(average_precision + f1) / 2)

    usual = try_overlap(usual_iou)
    others = [try_overlap(nms_iou) for nms_iou in _NMS_IOUS if nms_iou != usual_iou]
    best = max(others, key=lambda point: point.merit)
    return best if best.merit > usual.merit + _MIN_GAIN else usual
