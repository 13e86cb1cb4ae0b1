"""Rows for a DataLoader. Each carries its own seed, so augmentation survives resuming and worker processes."""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from datasets import Array2D, Array3D, Dataset, Image, IterableDataset
from datasets.utils.file_utils import xopen

from ..models.errors import InputError, as_input_error
from .labels import UNLABELLED

TEACHER = "teacher_probabilities"  # a column, from `pack_probabilities`
_EVALUATION_SEED = 0


def pack_probabilities(probabilities: torch.Tensor) -> bytes:
    """In 255ths, most of which are zeros and take no room."""
    file = io.BytesIO()
    np.savez_compressed(file, (probabilities * 255).round().byte().cpu().numpy())
    return file.getvalue()


def unpack_probabilities(content: bytes) -> torch.Tensor:
    return torch.from_numpy(np.load(io.BytesIO(content))["arr_0"]) / 255


def without_decoding(dataset: Dataset | IterableDataset) -> Any:
    """Leave decoding to `read_image`, which names a bad file and is the one way in."""
    for name, feature in dataset.features.items():
        if isinstance(feature, Image):
            dataset = dataset.cast_column(name, Image(decode=False))
    arrays = {name: feature for name, feature in dataset.features.items() if isinstance(feature, Array2D | Array3D)}
    if not arrays:
        return dataset
    if isinstance(dataset, IterableDataset):
        raise InputError(f"streaming reads encoded images, but the column {next(iter(arrays))} holds arrays")
    return dataset.with_transform(partial(_as_arrays, {name: feature.dtype for name, feature in arrays.items()}))


def _as_arrays(dtypes: dict[str, str], batch: dict[str, list]) -> dict[str, list]:
    return {**batch, **{name: [np.array(row, dtypes[name]) for row in batch[name]] for name in dtypes if name in batch}}


@dataclass(frozen=True)
class Example:
    image: Any
    label: int | list[int] | None  # in the model's numbering
    mask: Any
    seed: int
    training: bool
    weight: float  # in the loss
    objects: dict[str, list] | None = None  # their labels in the model's numbering
    degraded: Any = None  # the damaged version of a clean image
    soft_labels: torch.Tensor | None = None  # a teacher's probabilities; the label or the mask may then be missing
    values: list[float] | None = None  # the targets of regression, in the model's order


class TrainingRow(NamedTuple):
    seed: int
    epoch: int
    row: int
    weight: float


def seed_from(*entropy: int) -> int:
    return int(np.random.SeedSequence(entropy).generate_state(1)[0])


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed what torchvision draws, and leave the global stream as it was."""
    state = torch.default_generator.get_state()  # `fork_rng` takes as long as a small image's augmentation
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        torch.default_generator.set_state(state)


class ImageRows(torch.utils.data.Dataset):
    """A plain index gives a row to evaluate, and a `TrainingRow` one to train on. A stream uses `example`."""

    def __init__(self, dataset: Dataset | IterableDataset, class_ids: Mapping[int, int] | None = None) -> None:
        self.source = dataset
        self.rows = without_decoding(dataset)
        self.is_stream = isinstance(dataset, IterableDataset)
        self.class_ids = class_ids
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, key: int | TrainingRow) -> Example:
        return self.__getitems__([key])[0]

    def __getitems__(self, keys: Sequence[int | TrainingRow]) -> list[Example]:
        rows = self.rows.__getitems__([key.row if isinstance(key, TrainingRow) else key for key in keys])
        return [
            self.example(row, (key.seed, key.epoch, key.row), True, key.weight)
            if isinstance(key, TrainingRow)
            else self.example(row, (_EVALUATION_SEED, key), False)
            for key, row in zip(keys, rows, strict=True)
        ]

    def example(self, row: dict[str, Any], entropy: tuple[int, ...], training: bool, weight: float = 1) -> Example:
        seed = seed_from(*entropy)
        soft_labels = unpack_probabilities(row[TEACHER]) if TEACHER in row else None
        label = None if soft_labels is not None and row.get("label") is None else self._model_label(row.get("label"))
        image, mask, degraded = (download_if_remote(row.get(name)) for name in ("image", "mask", "degraded"))
        return Example(image, label, mask, seed, training, weight, degraded=degraded, soft_labels=soft_labels)

    def _model_label(self, label: Any) -> int | list[int] | None:
        if self.class_ids is None:
            return None
        if label is None or label == UNLABELLED:  # stored data is checked before it is used
            raise InputError("an image in the stream has no label")
        return [self.class_ids[index] for index in label] if isinstance(label, list) else self.class_ids[label]


class ObjectRows(ImageRows):
    def example(self, row: dict[str, Any], entropy: tuple[int, ...], training: bool, weight: float = 1) -> Example:
        objects = row["objects"] | {"label": self._model_label(row["objects"]["label"])}
        return Example(download_if_remote(row["image"]), None, None, seed_from(*entropy), training, weight, objects)


def download_if_remote(record: Any) -> Any:
    """Hub datasets may point into an archive or a repository, which only `datasets` can open."""
    is_remote = isinstance(record, dict) and record["bytes"] is None and "://" in record["path"]
    if not is_remote:
        return record
    with as_input_error(f"cannot read {record['path']}", OSError), xopen(record["path"], "rb") as file:
        return {"bytes": file.read(), "path": record["path"]}


def image_names(dataset: Dataset, rows: Sequence[int]) -> list[str]:
    """Their paths, or else their row numbers."""
    if not len(rows):
        return []
    batches = without_decoding(dataset.select_columns("image")).select(list(rows)).iter(256)
    paths = [image.get("path") if isinstance(image, dict) else None for batch in batches for image in batch["image"]]
    return [path or f"row {row}" for path, row in zip(paths, rows, strict=True)]


def sample_rows(num_rows: int, count: int) -> np.ndarray:
    """Up to `count` row numbers, in order. The sample is the same at every call."""
    return np.sort(np.random.default_rng(0).permutation(num_rows)[:count])


def sample_dataset(dataset: Dataset, count: int) -> Dataset:
    return dataset.select(sample_rows(len(dataset), count))
