"""Batches of images with the numbers to predict."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from datasets import Dataset, DatasetDict, IterableDataset

from ...data.label_maps import LabelMap
from ...data.labels import format_list
from ...data.options import VALUES
from ...data.rows import Example, ImageRows
from ...data.values import NO_VALUES, VALUES_COLUMN, target_array, target_names
from ...models.base_config import REGRESSION, VisionConfig
from ...models.errors import InputError
from ..base.data import Batch
from ..image_level.data import ImageLevelData

logger = logging.getLogger(__name__)

_STREAMED_ROWS_SEEN = 2000  # to find the targets' scale
_MAX_SCALE_CHANGE = 2.0
_MIN_RELATIVE_SPREAD = 1e-5  # float32 has seven digits


def _names_in(dataset: Dataset | IterableDataset) -> list[str]:
    names = target_names(dataset)
    if names is None:
        raise InputError(NO_VALUES)
    return names


def _training_targets(train: Dataset | IterableDataset, names: list[str]) -> np.ndarray:
    """(images, targets). A stream gives a sample."""
    if isinstance(train, Dataset):
        return target_array(train, names)
    rows = train.select_columns(VALUES_COLUMN).shuffle(seed=0).take(_STREAMED_ROWS_SEEN)
    return np.array([[row[VALUES_COLUMN][name] for name in names] for row in rows])


def _check_spread(names: list[str], mean: np.ndarray, std: np.ndarray) -> None:
    for name, own_mean, own_std in zip(names, mean, std, strict=True):
        if own_std <= np.finfo(float).eps * 1000 * abs(own_mean):
            raise InputError(f"every training image has the same {name}, {own_mean:g}, so there is nothing to learn")
        if own_std < _MIN_RELATIVE_SPREAD * abs(own_mean):
            raise InputError(
                f"the {name} varies by only {own_std:.3g} around {own_mean:.9g}, which a model's float32 outputs "
                "cannot resolve; subtract a constant from that column"
            )


def _has_similar_scale(config: VisionConfig, mean: np.ndarray, std: np.ndarray) -> bool:
    if config.target_mean is None or config.target_std is None:
        return False
    is_near = np.abs(mean - config.target_mean) <= config.target_std
    is_as_wide = np.abs(np.log(std / config.target_std)) <= np.log(_MAX_SCALE_CHANGE)
    return bool(is_near.all() and is_as_wide.all())


class ValueRows(ImageRows):
    """`columns` has the data's column for each of the model's targets."""

    def __init__(self, dataset: Dataset | IterableDataset, columns: Sequence[str]) -> None:
        super().__init__(dataset)
        self.columns = columns

    def example(self, row: dict[str, Any], entropy: tuple[int, ...], training: bool, weight: float = 1) -> Example:
        example = super().example(row, entropy, training, weight)
        return replace(example, values=[row[VALUES_COLUMN][column] for column in self.columns])


class RegressionData(ImageLevelData):
    data_options = {"target": VALUES}

    @classmethod
    def config_for(
        cls, data: DatasetDict, label_map: LabelMap | None, overrides: dict[str, Any], start: VisionConfig | None
    ) -> dict[str, Any]:
        """A model that is trained further keeps the order of its targets, and their scale if that still fits."""
        if "id2label" in overrides:
            raise InputError("class_names does not apply to the regression task, whose targets are named by the data")
        names = _names_in(data["train"])
        if start is not None and sorted(start.class_names) != sorted(names):
            start = None
        if start is not None:
            names = start.class_names
        targets = _training_targets(data["train"], names)
        mean = targets.mean(0)
        std = targets.std(0)
        _check_spread(names, mean, std)
        if start is not None and _has_similar_scale(start, mean, std):
            mean = np.array(start.target_mean)
            std = np.array(start.target_std)
        return {
            "id2label": dict(enumerate(names)),
            "problem_type": REGRESSION,
            "target_mean": mean.tolist(),
            "target_std": std.tolist(),
        }

    def fallback_data_options(self) -> dict[str, Any]:
        return {"label_column": ",".join(self.config.class_names)}

    def can_score(self, dataset: Dataset) -> bool:
        return target_names(dataset) is not None

    def rows(self, dataset: Dataset) -> ImageRows:
        data_names = _names_in(dataset)
        if self.config.class_names == [f"LABEL_{index}" for index in range(len(data_names))]:  # from num_labels alone
            self.config.id2label = dict(enumerate(data_names))
            self.config.label2id = {name: index for index, name in enumerate(data_names)}
        self.config.problem_type = REGRESSION
        names = self.config.class_names
        if set(names) <= set(data_names):
            return ValueRows(dataset, names)
        if len(names) == len(data_names) == 1:
            logger.warning(f"The model predicts {names[0]!r}, and is compared with the data's {data_names[0]!r}.")
            return ValueRows(dataset, data_names)
        raise InputError(f"the model predicts {format_list(names)}, but the data has {format_list(data_names)}")

    def collate(self, examples: Sequence[Example]) -> Batch:
        labels = torch.tensor([example.values for example in examples])  # (batch, targets)
        return {**self.collate_inputs(examples), "labels": labels}
