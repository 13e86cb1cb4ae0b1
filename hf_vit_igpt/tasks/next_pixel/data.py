"""Batches for the `next-pixel` task."""

from collections.abc import Sequence
from typing import Any

import torch
from datasets import Dataset, DatasetDict

from ...data.augmentation import Augmentation
from ...data.classes import classes_of, labelled_rows
from ...data.label_maps import LabelMap
from ...data.labels import is_multi_label
from ...data.rows import Example, ImageRows
from ...models.base_config import VisionConfig
from ...models.base_processor import VisionImageProcessor
from ...models.errors import InputError
from ..base.data import Batch, TaskData


class NextPixelData(TaskData):
    def __init__(
        self, config: VisionConfig, processor: VisionImageProcessor, augmentation: Augmentation | None = None
    ) -> None:
        # A model may score images at their own size, but a training batch needs one size.
        super().__init__(
            config, processor if processor.output_size else processor.replace(do_resize=True), augmentation
        )
        self.processor = processor

    @classmethod
    def config_for(
        cls, data: DatasetDict, label_map: LabelMap | None, overrides: dict[str, Any], start: VisionConfig | None
    ) -> dict[str, Any]:
        if not overrides.get("class_conditional"):
            return {}
        return {"id2label": classes_of(data["train"], overrides)}

    def rows(self, dataset: Dataset) -> ImageRows:
        if not self.config.class_conditional or "label" not in dataset.features:
            return ImageRows(dataset)
        if is_multi_label(dataset):
            raise InputError("class_conditional needs one label for each image, not a list")
        return labelled_rows(dataset, self.config)

    def collate(self, examples: Sequence[Example]) -> Batch:
        batch = self.collate_inputs(examples)
        batch["labels"] = batch["input_ids"]
        # Scores leave the class out, so that they are likelihoods of the image alone, as other models' are.
        if examples[0].training and examples[0].label is not None:
            batch["class_ids"] = torch.tensor([example.label for example in examples])
        return batch
