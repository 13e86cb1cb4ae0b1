"""Batches of images with their labels."""

from collections.abc import Sequence
from typing import Any

import torch
from datasets import Dataset, DatasetDict
from torch import Tensor

from ...data.classes import classes_of, labelled_rows, warn_of_untrained_classes
from ...data.label_maps import LabelMap
from ...data.labels import UNLABELLED, is_multi_label
from ...data.rows import Example, ImageRows, seeded
from ...data.summary import class_counts
from ...models.base_config import VisionConfig
from ...models.errors import InputError
from ...models.losses import MULTI_LABEL
from ..base.data import Batch
from ..image_level.data import ImageLevelData


def _problem_type(dataset: Dataset) -> str:
    return MULTI_LABEL if is_multi_label(dataset) else "single_label_classification"


class ClassificationData(ImageLevelData):
    data_options = {"target": "labels"}

    @property
    def is_multi_label(self) -> bool:
        return self.config.problem_type == MULTI_LABEL

    @classmethod
    def config_for(
        cls, data: DatasetDict, label_map: LabelMap | None, overrides: dict[str, Any], start: VisionConfig | None
    ) -> dict[str, Any]:
        warn_of_untrained_classes(data)
        return {"id2label": classes_of(data["train"], overrides), "problem_type": _problem_type(data["train"])}

    def can_score(self, dataset: Dataset) -> bool:
        return "label" in dataset.features

    def rows(self, dataset: Dataset) -> ImageRows:
        rows = labelled_rows(dataset, self.config)
        if self.config.problem_type is None:  # or the model would take MixUp's soft labels for multi-label ones
            self.config.problem_type = _problem_type(dataset)
        if is_multi_label(dataset) and not self.is_multi_label:
            raise InputError("the data has a list of labels for each image, but the model predicts one")
        return rows

    def class_frequencies(self, rows: ImageRows) -> Tensor:
        counts = class_counts(rows.source)
        num_labelled = len(rows) - counts.pop(UNLABELLED, 0)
        model_ids = rows.class_ids or {}
        fractions = torch.zeros(self.config.num_labels)
        for data_id, count in counts.items():
            fractions[model_ids[data_id]] += count / num_labelled
        return fractions

    def collate(self, examples: Sequence[Example]) -> Batch:
        uses_mixup = examples[0].training and self.augmenter.mixes
        if self.is_multi_label or uses_mixup or examples[0].soft_labels is not None:
            labels = torch.stack([self._target(example) for example in examples])  # (batch, classes)
        else:
            labels = torch.tensor([example.label for example in examples])  # (batch,)
        if not uses_mixup:
            return {**self.collate_inputs(examples), "labels": labels}
        images = [self.resize_and_crop(example) for example in examples]
        with seeded(examples[0].seed + 1):
            images, labels = self.augmenter.mix(images, labels)
        return {**self.processor.encode(images), "labels": labels}

    def _target(self, example: Example) -> Tensor:
        """A probability for each class: the label, the teacher's soft labels, or the mean of the two."""
        hard_labels = torch.zeros(self.config.num_labels)
        if example.label is not None:
            hard_labels[example.label] = 1
        soft_labels = example.soft_labels
        if soft_labels is None:
            return hard_labels
        if not self.is_multi_label:  # they were rounded for storage, and may even all be zero
            soft_labels = soft_labels + 1e-9
            soft_labels = soft_labels / soft_labels.sum()
        if example.label is None:
            return soft_labels
        return (hard_labels + soft_labels) / 2
