"""Intersection over union."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from datasets import List, Value
from torch import Tensor

from ..models.errors import InputError
from .base import LocalMetric


def class_areas(predicted: Tensor, truth: Tensor, num_classes: int, ignored: int) -> tuple[Tensor, Tensor]:
    """One image's labelled pixels by class: (2, classes) rightly predicted and predicted, and (classes,) true."""
    labelled = truth != ignored
    predicted, truth = predicted[labelled], truth[labelled]
    hits, claimed, true = (ids.bincount(minlength=num_classes) for ids in (truth[predicted == truth], predicted, truth))
    return torch.stack([hits, claimed]), true


class MeanIoU(LocalMetric):
    """IoU over all pixels of the dataset, from `class_areas`. A class that is never true or predicted has none."""

    inputs = {"predictions": List(List(Value("int64"))), "references": List(Value("int64"))}

    def __init__(self, class_names: Sequence[str], unused: Sequence[int] = ()) -> None:
        """The `unused` ids are gaps in the numbering, and no classes."""
        super().__init__()
        self.class_names, self.unused = class_names, list(unused)

    def _compute(self, predictions: Any, references: Any) -> dict[str, float]:
        (hits, claimed), true = np.sum(predictions, axis=0), np.sum(references, axis=0)
        if not true.any():
            raise InputError("the masks have no labelled pixel to score")
        union = claimed + true - hits
        union[[index for index in self.unused if not true[index]]] = 0
        ious = {index: float(hits[index] / union[index]) for index in np.flatnonzero(union).tolist()}
        return {
            "mean_iou": float(np.mean(list(ious.values()))),
            "pixel_accuracy": float(hits.sum() / true.sum()),
            **{f"iou/{self.class_names[index]}": iou for index, iou in ious.items()},
        }
