"""COCO's average precision, by pycocotools."""

import contextlib
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from datasets import List, Value
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from ..models.errors import InputError
from .base import LocalMetric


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


class AveragePrecision(LocalMetric):
    """Each image has rows of a class, four corners, and a score (predictions) or a crowd mark (references).

    Rows of a negative class are padding. Overlap does not depend on the unit. A class with no true box has no score.
    """

    inputs = dict.fromkeys(("predictions", "references"), List(List(Value("float64"))))

    def __init__(self, class_names: Sequence[str]) -> None:
        super().__init__()
        self.class_names = class_names

    def _compute(self, predictions: Any, references: Any) -> dict[str, float]:
        num_classes = len(self.class_names)
        with contextlib.redirect_stdout(io.StringIO()):  # it prints its progress, and standard output is for results
            truth = _as_coco(references, num_classes, "iscrowd")
            detections = _as_coco(predictions, num_classes, "score")
            run = COCOeval(truth, detections, "bbox")
            run.params.areaRng = run.params.areaRng[:1]  # all sizes together
            run.params.maxDets = [100]
            run.evaluate()
            run.accumulate()
        recall = run.eval["recall"][..., 0, 0]  # (overlaps from 0.5 to 0.95, classes)
        present = np.flatnonzero(recall[0] >= 0).tolist()
        if not present:
            raise InputError("the images hold no box to score")
        precision = run.eval["precision"][..., 0, 0].mean(1)[:, present]
        return {
            "map": float(precision.mean()),
            "map_50": float(precision[0].mean()),
            "map_75": float(precision[5].mean()),
            "mar_100": float(recall[:, present].mean()),
            **{
                f"ap/{self.class_names[index]}": float(ap) for index, ap in zip(present, precision.mean(0), strict=True)
            },
        }
