"""Rows for a DataLoader. Each carries its own seed, so augmentation survives resuming and worker processes."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from datasets import Array2D, Array3D, Dataset, Image

_EVALUATION_SEED = 0


def undecoded(dataset: Dataset) -> Dataset:
    """Leave decoding to `read_image`, which names a bad file and is the one way in."""
    for name, feature in dataset.features.items():
        if isinstance(feature, Image):
            dataset = dataset.cast_column(name, Image(decode=False))
    arrays = {name: feature for name, feature in dataset.features.items() if isinstance(feature, Array2D | Array3D)}
    if not arrays:
        return dataset

    def as_arrays(batch: dict[str, list]) -> dict[str, list]:
        typed = {name: [np.array(row, arrays[name].dtype) for row in batch[name]] for name in arrays if name in batch}
        return {**batch, **typed}

    return dataset.with_transform(as_arrays)


@dataclass(frozen=True)
class Example:
    image: Any
    label: int | list[int] | None  # in the model's numbering
    mask: Any
    seed: int
    training: bool


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed what torchvision draws, and leave the global stream as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


class ImageRows(torch.utils.data.Dataset):
    """A plain index gives a row to evaluate; `EpochSampler`'s (seed, epoch, index) gives one to train on."""

    def __init__(self, dataset: Dataset, class_ids: Mapping[int, int] | None = None) -> None:
        self.source = dataset
        self.rows = undecoded(dataset)
        self.class_ids = class_ids
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, key: int | tuple[int, int, int]) -> Example:
        return self.__getitems__([key])[0]

    def __getitems__(self, keys: Sequence[int | tuple[int, int, int]]) -> list[Example]:
        entropies = [key if isinstance(key, tuple) else (_EVALUATION_SEED, key) for key in keys]
        rows = self.rows.__getitems__([entropy[-1] for entropy in entropies])
        return [
            Example(
                image=_fetched(row["image"]),
                label=self._model_label(row.get("label")),
                mask=_fetched(row.get("mask")),
                seed=int(np.random.SeedSequence(entropy).generate_state(1)[0]),
                training=isinstance(key, tuple),
            )
            for key, entropy, row in zip(keys, entropies, rows, strict=True)
        ]

    def _model_label(self, label: Any) -> int | list[int] | None:
        if self.class_ids is None:
            return None
        return [self.class_ids[index] for index in label] if isinstance(label, list) else self.class_ids[label]


def _fetched(record: Any) -> Any:
    """Hub data sets may point into an archive or a repository, which only `datasets` can open."""
    is_remote = isinstance(record, dict) and record["bytes"] is None and "://" in record["path"]
    return Image().decode_example(record) if is_remote else record


class EpochSampler(torch.utils.data.Sampler):
    """An order that depends on the seed and the epoch alone."""

    def __init__(self, rows: ImageRows, seed: int, shuffle: bool = True) -> None:
        self.rows, self.seed, self.shuffle = rows, seed, shuffle

    def set_epoch(self, epoch: int) -> None:
        # Accelerate tells the sampler or, when it resumes several processes, only the data set.
        self.rows.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[tuple[int, int, int]]:
        epoch = self.rows.epoch
        order = np.random.default_rng((self.seed, epoch)).permutation(len(self)) if self.shuffle else range(len(self))
        return ((self.seed, epoch, int(index)) for index in order)
