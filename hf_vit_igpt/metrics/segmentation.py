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
    is_labelled = truth != ignored
    predicted = predicted[is_labelled]
    truth = truth[is_labelled]
    intersection = truth[predicted == truth].bincount(minlength=num_classes)
    predicted_area = predicted.bincount(minlength=num_classes)
    return torch.stack([intersection, predicted_area]), truth.bincount(minlength=num_classes)


class MeanIoU(LocalMetric):
    """IoU over all pixels of the dataset, from `class_areas`. A class that is never true or predicted has none."""

    inputs = {"predictions": List(List(Value("int64"))), "references": List(Value("int64"))}

    def __init__(self, class_names: Sequence[str], unused: Sequence[int] = ()) -> None:
        """The `unused` ids are gaps in the numbering, and no classes."""
        super().__init__()
        self.class_names = class_names
        self.unused = list(unused)

    def _compute(self, predictions: Any, references: Any) -> dict[str, float]:
        intersection, predicted_area = np.sum(predictions, axis=0)
        true_area = np.sum(references, axis=0)
        if not true_area.any():
            raise InputError("the masks have no labelled pixel to score")
        union = predicted_area + true_area - intersection
        union[[index for index in self.unused if not true_area[index]]] = 0
        ious = {index: float(intersection[index] / union[index]) for index in np.flatnonzero(union).tolist()}
        return {
            "mean_iou": float(np.mean(list(ious.values()))),
            "pixel_accuracy": float(intersection.sum() / true_area.sum()),
            **{f"iou/{self.class_names[index]}": iou for index, iou in ious.items()},
        }
