"""Predictions for images that the predicting model was not trained on. A task calibrates its model with them."""

from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
from datasets import Dataset
from torch import Tensor

from ...data.groups import group_numbers


@dataclass(frozen=True, kw_only=True)
class Predictions:
    """Tensors on the CPU, with one row for each image."""

    outputs: Tensor  # (images, outputs): logits, or values in the targets' units
    labels: Tensor
    similarities: Tensor  # (images,): to the predicting model's training images, by the out-of-distribution detector

    def tensors(self) -> dict[str, Tensor]:
        return {field.name: getattr(self, field.name) for field in fields(Predictions)}


@dataclass(frozen=True, kw_only=True)
class HeldOutPredictions(Predictions):
    """The out-of-fold predictions of the training images, or else the trained model's for its validation split."""

    images: Dataset
    folds: np.ndarray | None  # each image's fold; None for a validation split
    is_fine_tuned: bool = True  # or else only a head was fitted for these predictions
    is_unseen: np.ndarray  # false where the model that the run started from had been trained on the image

    @property
    def is_out_of_fold(self) -> bool:
        return self.folds is not None

    @property
    def groups(self) -> np.ndarray:
        return group_numbers(self.images)

    def select(self, rows: np.ndarray) -> Self:
        """`rows` is a mask, or has row numbers."""
        rows = np.arange(len(self.images))[rows]
        if np.array_equal(rows, np.arange(len(self.images))):  # with many classes, a copy of the outputs is large
            return self
        tensors: dict[str, Any] = {name: tensor[rows] for name, tensor in self.tensors().items()}
        return replace(
            self,
            **tensors,
            images=self.images.select(rows),
            folds=None if self.folds is None else self.folds[rows],
            is_unseen=self.is_unseen[rows],
        )
