"""A detector's scores and results."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ...data.decoding import Decoded
from ...data.rows import ImageRows
from ...metrics.base import LocalMetric
from ...metrics.detection import AveragePrecision
from ...models.box_geometry import box_scale
from ...plots.boxes import draw_boxes
from ...plots.page import Report
from ...prelabels.kinds import Boxes
from ..base.data import REFERENCES, Batch
from ..base.inference import Model, TaskInference
from ..base.results import Result, View
from .data import is_vit, pad_rows, whole_view_processor
from .report import detection_report


@dataclass(eq=False)
class Detection(Result):
    """The surest object first. `boxes` is (objects, 4): left, top, right and bottom, in pixels."""

    boxes: np.ndarray
    labels: list[str]
    scores: np.ndarray
    class_names: list[str] = field(repr=False)

    def _record(self) -> dict[str, Any]:
        rows = zip(self.labels, self.scores.tolist(), self.boxes.round(1).tolist(), strict=True)
        return {"objects": [{"label": label, "score": score, "box": box} for label, score, box in rows]}

    def plot(self) -> Image.Image:
        return draw_boxes(self.input, self._record()["objects"], self.class_names)

    def view(self) -> View:
        counts = ", ".join(f"{count} {label}" for label, count in Counter(self.labels).most_common())
        return View([(counts or "No object reaches that score", self.plot())])

    def to_prelabel(self) -> Boxes:
        return Boxes(self.boxes, self.labels, self.scores)


def as_rows(found: Mapping[str, Tensor]) -> Tensor:
    """One image's objects as the metric takes them, (objects, 6)."""
    return torch.column_stack([found["labels"], found["boxes"], found["scores"]])


def run_detector(model: Model, batch: Batch) -> dict[str, Tensor]:
    """The outputs that `post_process_object_detection` reads."""
    inputs = {name: value for name, value in batch.items() if name not in (REFERENCES, "labels")}
    outputs = model(**inputs, return_dict=True)
    return {name: outputs[name] for name in ("logits", "pred_boxes", "tiles") if name in outputs}


class DetectionInference(TaskInference):
    def inputs(self, model: Model, images: Iterable[Decoded]) -> dict[str, Tensor]:
        """For `embed` and `explain`, which read the backbone alone and so need each image as one view."""
        return TaskInference(self.config, whole_view_processor(self.config, self.processor)).inputs(model, images)

    def metric(self) -> LocalMetric:
        return AveragePrecision(self.config.class_names, self.processor.detection_threshold)

    def assess(self, model: Model, batch: Batch) -> tuple[Tensor, Tensor]:
        return self._summarise_outputs(run_detector(model, batch), batch)

    def summarise(self, logits: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        names = ("logits", "pred_boxes", "tiles") if is_vit(self.config) else ("logits", "pred_boxes")
        return self._summarise_outputs(dict(zip(names, logits, strict=False)), batch)

    def _summarise_outputs(self, outputs: Mapping[str, Tensor], batch: Batch) -> tuple[Tensor, Tensor]:
        found = self.processor.post_process_object_detection(outputs, threshold=-1)
        return pad_rows([as_rows(each) for each in found]), batch[REFERENCES]

    def report(self, rows: ImageRows, predictions: Tensor, references: Tensor) -> Report:
        threshold = self.processor.detection_threshold
        return detection_report(
            self.config.class_names, rows.source, predictions.numpy(), references.numpy(), threshold
        )

    def choices(self) -> dict[str, list[str]]:
        return {"label": self.config.class_names}

    def option_defaults(self) -> dict[str, Any]:
        return {"threshold": self.processor.detection_threshold}

    def export_facts(self) -> dict[str, Any]:
        facts = super().export_facts() | {
            "output_kind": "boxes",
            "threshold": self.processor.detection_threshold,
            "nms_iou": self.processor.detection_nms_iou,
        }
        if is_vit(self.config):
            facts |= {"tile_overlap": self.config.tile_overlap, "detection_tiles": self.config.detection_tiles}
        return facts

    def predict(self, model: Model, images: Sequence[Decoded], **options: Any) -> list[Detection]:
        inputs = self.processor.encode([self.processor.resize_and_crop(image.pixels) for image in images])
        outputs = run_detector(model, {name: value.to(model.device) for name, value in inputs.items()})
        names = self.config.class_names
        results = []
        found = self.processor.post_process_object_detection(outputs, options["threshold"])
        for image, objects in zip(images, found, strict=True):
            order = objects["scores"].argsort(descending=True, stable=True)
            boxes, labels, scores = (objects[key][order].cpu() for key in ("boxes", "labels", "scores"))
            boxes = boxes.double().clamp(0, 1) * box_scale(image.pixels.shape[-2:])
            results.append(Detection(boxes.numpy(), [names[label] for label in labels], scores.numpy(), names))
        return results

    def suffixes(self, **options: Any) -> dict[str, str]:
        return {"drawing": ".boxes.png"} if options.get("draw") else {}
