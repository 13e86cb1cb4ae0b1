"""Intersection over union, and the Dice coefficient."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
import torch
from datasets import List, Value
from torch import Tensor

from ..models.errors import InputError
from .base import LocalMetric

# A first class that has no name of its own is the background by convention: id 0, or the colour black.
_UNNAMED_BACKGROUNDS = ("0", "LABEL_0", "#000000")


def find_background(class_names: Sequence[str]) -> int | None:
    """The id of the class that stands for everything else, or None if all the classes are things of their own."""
    for index, name in enumerate(class_names):
        if name.strip("_").lower() in ("background", "bg"):
            return index
    return 0 if len(class_names) > 1 and class_names[0] in _UNNAMED_BACKGROUNDS else None


def class_areas(predicted: Tensor, truth: Tensor, num_classes: int, ignored: int) -> tuple[Tensor, Tensor]:
    """One image's labelled pixels by class: (2, classes) rightly predicted and predicted, and (classes,) true."""
    is_labelled = truth != ignored
    predicted = predicted[is_labelled]
    truth = truth[is_labelled]
    intersection = truth[predicted == truth].bincount(minlength=num_classes)
    predicted_area = predicted.bincount(minlength=num_classes)
    return torch.stack([intersection, predicted_area]), truth.bincount(minlength=num_classes)


class MeanIoU(LocalMetric):
    """IoU and Dice over all pixels of the dataset, from `class_areas`.

    A class that is never true or predicted has neither. If there is a background, the means of the other classes
    come first.
    """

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
        dices = {index: 2 * iou / (1 + iou) for index, iou in ious.items()}

        scores = {}
        background = find_background(self.class_names)
        foreground = [index for index in ious if index != background]
        if background is not None:  # where nothing else is true or predicted, nothing is wrong
            scores["foreground_iou"] = fmean([ious[index] for index in foreground] or [1.0])
            scores["foreground_dice"] = fmean([dices[index] for index in foreground] or [1.0])
        scores["mean_iou"] = fmean(ious.values())
        scores["mean_dice"] = fmean(dices.values())
        scores["pixel_accuracy"] = float(intersection.sum() / true_area.sum())
        for index, iou in ious.items():
            scores[f"iou/{self.class_names[index]}"] = iou
            scores[f"dice/{self.class_names[index]}"] = dices[index]
        return scores
