"""Batches of images with what is known of their defects."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from datasets import Dataset, DatasetDict
from torch import Tensor

from ...data.anomalies import DEFECT_MASK, IS_ANOMALOUS, read_defect_mask
from ...data.label_maps import LabelMap
from ...data.rows import Example, ImageRows, download_if_remote
from ...models.base_config import VisionConfig
from ...models.errors import InputError
from ..base.data import REFERENCES, Batch, TaskData

MIN_GOOD_IMAGES = 2  # one to score, and another to compare it with


class Truth(NamedTuple):
    is_anomalous: bool
    # (height, width), and true at the defect. None in a dataset without masks, and empty for a defect that lacks one.
    mask: Tensor | None


@dataclass(frozen=True)
class AnomalyExample(Example):
    has_masks: bool = False  # whether its dataset has any


class AnomalyRows(ImageRows):
    """An example's label is 1 for a defect."""

    def example(self, row: dict[str, Any], entropy: tuple[int, ...], training: bool, weight: float = 1) -> Example:
        return AnomalyExample(
            image=download_if_remote(row["image"]),
            label=int(row[IS_ANOMALOUS]),
            mask=download_if_remote(row.get(DEFECT_MASK)),
            seed=0,
            training=training,
            weight=weight,
            has_masks=DEFECT_MASK in row,
        )


class AnomalyData(TaskData):
    # Every good image goes into the bank, and is scored without its own group, so none needs to be held out.
    data_options = {"target": "anomalies", "validation_share": 0}

    @classmethod
    def config_for(
        cls, data: DatasetDict, label_map: LabelMap | None, overrides: dict[str, Any], start: VisionConfig | None
    ) -> dict[str, Any]:
        num_good = data["train"][IS_ANOMALOUS][:].count(False)
        if num_good < MIN_GOOD_IMAGES:
            raise InputError(
                f"setting a threshold takes at least {MIN_GOOD_IMAGES} good training images, and there are {num_good}"
            )
        return {}

    def can_score(self, dataset: Dataset) -> bool:
        return IS_ANOMALOUS in dataset.features

    def rows(self, dataset: Dataset) -> ImageRows:
        if not self.can_score(dataset):
            raise InputError(
                "nothing says which of these images are good: put them in folders such as good/ and crack/, or load "
                'them with target="anomalies"'
            )
        return AnomalyRows(dataset)

    def collate(self, examples: Sequence[Any]) -> Batch:
        if examples[0].training:
            raise InputError('an anomaly detector takes no gradient steps; fit it with train("anomaly", ...)')
        images = [self.processor.read(example.image) for example in examples]
        batch: Batch = self.processor.encode([self.processor.resize_and_crop(pixels) for pixels in images])
        batch[REFERENCES] = [_find_truth(example, pixels) for example, pixels in zip(examples, images, strict=True)]
        return batch


def _find_truth(example: AnomalyExample, pixels: Tensor) -> Truth:
    if not example.has_masks:
        mask = None
    elif example.mask is not None:
        mask = torch.from_numpy(read_defect_mask(example.mask))
    elif example.label:
        mask = torch.zeros(0, 0, dtype=torch.bool)
    else:
        mask = torch.zeros(pixels.shape[-2:], dtype=torch.bool)
    return Truth(is_anomalous=bool(example.label), mask=mask)
