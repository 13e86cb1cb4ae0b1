"""COCO's average precision, by pycocotools, and precision and recall at a threshold."""

import contextlib
import io
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from datasets import List, Value
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from ..models.errors import InputError
from .base import LocalMetric
from .box_matching import match_images, precision_and_recall

_COCO_MAX_DETECTIONS = 100


def _as_coco(images: Any, num_classes: int, last_field: str) -> COCO:
    objects = [(image, row) for image, rows in enumerate(images) for row in rows if row[0] >= 0]
    annotations = [
        {
            "id": number,  # pycocotools takes a match with the id 0 for none
            "image_id": image,
            "category_id": int(label),
            "bbox": [left, top, right - left, bottom - top],
            "area": (right - left) * (bottom - top),
            last_field: last,
        }
        for number, (image, (label, left, top, right, bottom, last)) in enumerate(objects, start=1)
    ]
    coco = COCO()
    coco.dataset = {
        "images": [{"id": image} for image in range(len(images))],
        "categories": [{"id": index} for index in range(num_classes)],
        "annotations": annotations,
    }
    coco.createIndex()
    return coco


def _max_detections(references: Any) -> int:
    """How many of an image's boxes of one class are scored. COCO's 100 would cap the recall of a crowded image."""
    counts = [Counter(row[0] for row in rows if row[0] >= 0) for rows in references]
    most = max((count for image_counts in counts for count in image_counts.values()), default=0)
    return _COCO_MAX_DETECTIONS if most <= _COCO_MAX_DETECTIONS else 2 * most


class AveragePrecision(LocalMetric):
    """Each image has rows of a class, four corners, and a score (predictions) or a crowd mark (references).

    Rows of a negative class are padding. Overlap does not depend on the unit. A class with no true box has no score.
    With a `threshold`, the scores include the precision and the recall of the boxes over it, at an IoU of 0.5.
    """

    inputs = dict.fromkeys(("predictions", "references"), List(List(Value("float64"))))

    def __init__(self, class_names: Sequence[str], threshold: float | None = None) -> None:
        super().__init__()
        self.class_names = class_names
        self.threshold = threshold

    def _compute(self, predictions: Any, references: Any) -> dict[str, float]:
        num_classes = len(self.class_names)
        with contextlib.redirect_stdout(io.StringIO()):  # it prints its progress, and standard output is for results
            truth = _as_coco(references, num_classes, "iscrowd")
            detections = _as_coco(predictions, num_classes, "score")
            run = COCOeval(truth, detections, "bbox")
            run.params.areaRng = run.params.areaRng[:1]  # all sizes together
            run.params.maxDets = sorted({_COCO_MAX_DETECTIONS, _max_detections(references)})
            run.evaluate()
            run.accumulate()
        recall = run.eval["recall"][..., 0, 0]  # (overlaps from 0.5 to 0.95, classes)
        present = np.flatnonzero(recall[0] >= 0).tolist()
        if not present:
            raise InputError("the images hold no box to score")
        precision = run.eval["precision"][..., 0, -1].mean(1)[:, present]
        at_threshold = {}
        if self.threshold is not None:
            precisions, recalls = precision_and_recall(match_images(predictions, references), [self.threshold])
            at_threshold = {"precision": float(precisions[0]), "recall": float(recalls[0]), "threshold": self.threshold}
        return {
            "map": float(precision.mean()),
            "map_50": float(precision[0].mean()),
            "map_75": float(precision[5].mean()),
            "mar_100": float(recall[:, present].mean()),
            **at_threshold,
            **{
                f"ap/{self.class_names[index]}": float(ap) for index, ap in zip(present, precision.mean(0), strict=True)
            },
        }
