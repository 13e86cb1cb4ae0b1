"""Split names, and the validation split that is made where there is none."""

import logging
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from datasets import ClassLabel, Dataset, DatasetDict
from scipy.sparse import coo_array

from ..models.errors import InputError

logger = logging.getLogger(__name__)

_ALIASES = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing"),
}
GROUP = "group_key"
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


def with_validation(
    splits: Mapping[str, Dataset], fraction: float, seed: int, whole_classes: bool = False
) -> DatasetDict:
    """Rows with the same value in the column GROUP stay together."""
    if fraction and "train" in splits and "validation" not in splits:
        train = splits["train"]
        has_classes = isinstance(train.features.get("label"), ClassLabel)
        by_class = has_classes and (whole_classes or any("is_query" in split.features for split in splits.values()))
        held_out = (_held_out_classes if by_class else _held_out)(train, fraction, seed)
        if GROUP in train.features and not by_class:
            held_out = _held_out_groups(
                np.unique(train[GROUP][:], return_inverse=True)[1], strata(train), held_out, seed
            )
        splits = split_off(splits, held_out)
    return DatasetDict({name: splits[name] for name in SPLITS if name in splits})


def split_off(splits: Mapping[str, Dataset], held_out: np.ndarray) -> DatasetDict:
    """With these rows of `train` as `validation`."""
    parts = {"train": np.flatnonzero(~held_out), "validation": np.flatnonzero(held_out)} if held_out.any() else {}
    splits = {**splits, **{name: splits["train"].select(rows) for name, rows in parts.items()}}
    return DatasetDict({name: splits[name] for name in SPLITS if name in splits})


def strata(dataset: Dataset) -> np.ndarray:
    has_classes = isinstance(dataset.features.get("label"), ClassLabel)
    return np.array(dataset["label"][:]) if has_classes else np.zeros(len(dataset), int)


def _held_out_groups(groups: np.ndarray, classes: np.ndarray, by_image: np.ndarray, seed: int) -> np.ndarray:
    """Whole groups, in about the numbers that `by_image` takes of each class. No class gives its last image."""
    whole = by_image & ~np.isin(groups, groups[~by_image])
    if whole.sum() >= 0.9 * by_image.sum():  # a few copies need not reshuffle the split
        return whole
    classes = np.unique(classes, return_inverse=True)[1]
    counts = coo_array((np.ones(len(groups), int), (groups, classes))).tocsr()  # (groups, classes)
    sizes, wanted = np.bincount(classes), np.bincount(classes, by_image)
    taken, chosen = np.zeros(len(sizes)), np.zeros(groups.max() + 1, bool)
    order = np.random.default_rng(seed).permutation(len(chosen))

    def offer(group: int, is_forced: bool) -> None:
        own = slice(*counts.indptr[group : group + 2])
        at, after = counts.indices[own], taken[counts.indices[own]] + counts.data[own]
        most = (1.25 if taken[at].any() else 2) * wanted[at].sum()
        fits = (taken[at] < 0.8 * wanted[at]).any() and after.sum() <= most
        has_room = not taken.any() or taken.sum() + counts.data[own].sum() <= 1.25 * wanted.sum()
        if (
            not chosen[group]
            and (after < sizes[at]).all()
            and (not taken[at].all() and has_room if is_forced else fits and has_room)
        ):
            taken[at], chosen[group] = after, True

    for group in order:
        offer(group, False)
    for group in order[np.bincount(groups)[order].argsort(kind="stable")] if not taken.all() else ():
        offer(group, True)  # a class whose groups are all large gives its smallest
    return chosen[groups]


def folds_of(groups: np.ndarray, classes: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Each row's fold. The groups are dealt out class by class, each to the fold that has the fewest of its class."""
    _, firsts, places, sizes = np.unique(groups, return_index=True, return_inverse=True, return_counts=True)
    order = np.lexsort((np.random.default_rng(seed).random(len(sizes)), -sizes, classes[firsts]))
    folds, totals, of_class, current = np.zeros(len(sizes), int), np.zeros(count), np.zeros(count), None
    for group in order:
        if classes[firsts[group]] != current:
            current, of_class = classes[firsts[group]], np.zeros(count)
        folds[group] = fold = np.lexsort((totals, of_class))[0]
        totals[fold] += sizes[group]
        of_class[fold] += sizes[group]
    return folds[places]


def _held_out_classes(dataset: Dataset, fraction: float, seed: int) -> np.ndarray:
    """About `fraction` of the classes, whole. Telling classes apart takes two on each side, or none is held out."""
    labels = np.array(dataset["label"][:])
    classes = np.random.default_rng(seed).permutation(np.unique(labels))
    count = min(len(classes) - 2, max(2, round(fraction * len(classes))))
    return np.isin(labels, classes[: count if count > 1 else 0])


def _held_out(dataset: Dataset, fraction: float, seed: int) -> np.ndarray:
    """About `fraction` of each class. Every class keeps an image to train on, and gives one if it has two."""
    classes, random = strata(dataset), np.random.default_rng(seed)
    held_out = np.zeros(len(dataset), dtype=bool)
    for each in np.unique(classes):
        members = random.permutation(np.flatnonzero(classes == each))
        held_out[members[: min(len(members) - 1, max(1, round(fraction * len(members))))]] = True
    return held_out
