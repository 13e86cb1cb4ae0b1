"""The record of which images a run trained on, and which it validated on.

Each checkpoint and each finished model has one. It lets a resumed run and `evaluate` find the run's own split again,
even after images were added, removed, moved or renamed.
"""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from datasets import Dataset
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from ..models.errors import as_input_error
from ..outputs.files import write
from ..outputs.migrations import KeyedImages, migrate_split_record
from ..outputs.ownership import SPLIT_NAME
from .groups import group_numbers
from .image_keys import image_keys
from .rows import without_decoding

_ATTRIBUTE = "_split_record"


@dataclass(frozen=True, kw_only=True, eq=False)
class SplitRecord:
    """An image's key is a hash of its content. Its group is a number that counts within its split."""

    train_keys: np.ndarray
    train_groups: np.ndarray
    validation_keys: np.ndarray
    validation_groups: np.ndarray

    @classmethod
    def from_splits(cls, train: object, validation: object) -> Self:
        """Only a stored dataset is recorded. A stream or a missing split counts as empty."""
        return cls(
            train_keys=_keys(train),
            train_groups=_groups(train),
            validation_keys=_keys(validation),
            validation_groups=_groups(validation),
        )

    @classmethod
    def load(cls, folder: Path, splits: Mapping[str, object]) -> Self | None:
        """The record of a checkpoint or a model, or None if it has none.

        `splits` is the data as `load_images` splits it. Only a migration reads it.
        """
        with as_input_error(f"the record of the split in {folder} is damaged", SafetensorError, TypeError, KeyError):
            if (folder / SPLIT_NAME).is_file():
                return cls(**load_file(folder / SPLIT_NAME))
            train = _keyed_images(splits.get("train"))
            validation = _keyed_images(splits.get("validation"))
            fields = migrate_split_record(folder, train, validation)
        return None if fields is None else cls(**fields)

    def to_bytes(self) -> bytes:
        return save(asdict(self))

    def save(self, folder: Path) -> None:
        write(folder / SPLIT_NAME, self.to_bytes())

    def attach_to(self, model: object) -> None:
        """Keep the record with a model in memory, which has no folder to hold it."""
        vars(model)[_ATTRIBUTE] = self

    @staticmethod
    def attached_to(model: object) -> "SplitRecord | None":
        return vars(model).get(_ATTRIBUTE)

    def without_training_images(self) -> Self:
        return replace(self, train_keys=self.train_keys[:0], train_groups=self.train_groups[:0])

    def extended_by(self, later: "SplitRecord") -> "SplitRecord":
        """The record of a resumed run. An image that has left the data still counts as trained on."""
        is_gone = ~np.isin(self.train_keys, later.train_keys)
        gone_groups = len(later.train_keys) + np.arange(is_gone.sum())
        return replace(
            later,
            train_keys=np.concatenate([later.train_keys, self.train_keys[is_gone]]),
            train_groups=np.concatenate([later.train_groups, gone_groups]),
        )

    def is_trained_only(self, keys: np.ndarray) -> np.ndarray:
        """For each key: whether the run trained on that image, and did not validate on a copy of it."""
        return np.isin(keys, self.train_keys) & ~np.isin(keys, self.validation_keys)

    def is_validated_only(self, keys: np.ndarray) -> np.ndarray:
        """For each key: whether the run validated on that image, and did not train on a copy of it."""
        return np.isin(keys, self.validation_keys) & ~np.isin(keys, self.train_keys)

    def groups_of(self, keys: np.ndarray) -> np.ndarray:
        """A group number for each key, unique across both splits. An unknown image is a group of its own."""
        num_train_groups = int(self.train_groups.max(initial=-1)) + 1
        recorded_keys = np.concatenate([self.train_keys, self.validation_keys])
        recorded_groups = np.concatenate([self.train_groups, num_train_groups + self.validation_groups])
        group_by_key = dict(zip(recorded_keys.tolist(), recorded_groups.tolist(), strict=True))
        return np.array([group_by_key.get(key, -1 - row) for row, key in enumerate(keys.tolist())], np.int64)


def _keys(dataset: object) -> np.ndarray:
    return image_keys(dataset) if isinstance(dataset, Dataset) else np.zeros(0, np.int64)


def _groups(dataset: object) -> np.ndarray:
    return group_numbers(dataset).astype(np.int64) if isinstance(dataset, Dataset) else np.zeros(0, np.int64)


def _keyed_images(dataset: object) -> KeyedImages:
    def read_images() -> Iterator[Any]:
        if isinstance(dataset, Dataset):
            for batch in without_decoding(dataset.select_columns("image")).iter(256):
                yield from batch["image"]

    return KeyedImages(read_images(), _keys(dataset))
