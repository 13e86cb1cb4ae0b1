"""Split names, and the validation split that is made where there is none."""

import logging
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from datasets import ClassLabel, Dataset, DatasetDict

from ..models.errors import InputError

logger = logging.getLogger(__name__)

_ALIASES = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing"),
}
SPLITS = tuple(_ALIASES)
SPLIT_COLUMNS = ("split", "set", "subset", "usage")


def split_name(word: str) -> str | None:
    return next((name for name, aliases in _ALIASES.items() if word.lower() in aliases), None)


def split_words(name: str) -> tuple[list[str], tuple[str, ...]]:
    """The splits that a name such as `val2017` or `seg_train` mentions, and its other words."""
    words = re.findall(r"[^\W\d_]+|\d+", name.lower())
    return list(filter(None, map(split_name, words))), tuple(word for word in words if not split_name(word))


def by_split_column(splits: Mapping[str, Any]) -> Mapping[str, Any]:
    """One table whose rows name their own splits, as those splits."""
    dataset = next(iter(splits.values()), None)
    column = next((name for name in getattr(dataset, "features", None) or () if name.lower() in SPLIT_COLUMNS), None)
    if dataset is None or column is None or len(splits) > 1:
        return splits
    if not isinstance(dataset, Dataset):
        raise InputError(f"a stream cannot be split by its column {column!r}; put each split in shards of its own")
    values = dataset[column][:]
    if isinstance(feature := dataset.features[column], ClassLabel):
        values = feature.int2str(values)
    names = np.array([split_name(str(value)) or "" for value in values])
    if not all(names) and (column.lower() == "split" or any(names)):
        raise InputError(
            f"the column {column!r} holds {values[names.tolist().index('')]!r}, not train, validation or test"
        )
    rows = dataset.remove_columns(column)
    return {name: rows.select(np.flatnonzero(names == name)) for name in SPLITS if name in names} or splits


def rename_splits(splits: Mapping[str, Dataset]) -> dict[str, Dataset]:
    renamed: dict[str, Dataset] = {}
    for given, dataset in splits.items():
        name = split_name(given) or ("train" if len(splits) == 1 else None)
        if name is None or (isinstance(dataset, Dataset) and not len(dataset)):
            logger.warning(f"The split {given!r} was left out: it is {'empty' if name else 'of no known kind'}.")
        elif name in renamed:
            raise InputError(f"two splits mean {name!r}, among {', '.join(splits)}; keep one")
        else:
            renamed[name] = dataset
    if not renamed:
        raise InputError(f"found no images in a train, validation or test split, among {', '.join(splits)}")
    return renamed


def with_validation(splits: dict[str, Dataset], fraction: float, seed: int, whole_classes: bool = False) -> DatasetDict:
    if fraction and "train" in splits and "validation" not in splits:
        train = splits["train"]
        has_classes = isinstance(train.features.get("label"), ClassLabel)
        by_class = has_classes and (whole_classes or any("is_query" in split.features for split in splits.values()))
        held_out = (_held_out_classes if by_class else _held_out)(train, fraction, seed)
        if held_out.any():
            rest, validation = train.select(np.flatnonzero(~held_out)), train.select(np.flatnonzero(held_out))
            splits = {**splits, "train": rest, "validation": validation}
    return DatasetDict({name: splits[name] for name in SPLITS if name in splits})


def _held_out_classes(dataset: Dataset, fraction: float, seed: int) -> np.ndarray:
    """About `fraction` of the classes, whole. Telling classes apart takes two on each side, or none is held out."""
    labels = np.array(dataset["label"][:])
    classes = np.random.default_rng(seed).permutation(np.unique(labels))
    count = min(len(classes) - 2, max(2, round(fraction * len(classes))))
    return np.isin(labels, classes[: count if count > 1 else 0])


def _held_out(dataset: Dataset, fraction: float, seed: int) -> np.ndarray:
    """About `fraction` of each class. Every class keeps an image to train on, and gives one if it has two."""
    has_classes = isinstance(dataset.features.get("label"), ClassLabel)
    groups = np.array(dataset["label"][:]) if has_classes else np.zeros(len(dataset))
    random = np.random.default_rng(seed)
    held_out = np.zeros(len(dataset), dtype=bool)
    for group in np.unique(groups):
        members = random.permutation(np.flatnonzero(groups == group))
        held_out[members[: min(len(members) - 1, max(1, round(fraction * len(members))))]] = True
    return held_out
