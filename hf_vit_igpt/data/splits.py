"""Split names, and the validation split that is made where there is none."""

import logging
import re
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from datasets import ClassLabel, Dataset, DatasetDict
from scipy.sparse import coo_array
from sklearn.model_selection import StratifiedGroupKFold

from ..models.errors import InputError

logger = logging.getLogger(__name__)

_ALIASES = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing"),
}
GROUP = "group_key"  # the column whose equal values keep rows on one side of a split
SPLITS = tuple(_ALIASES)
SPLIT_COLUMNS = ("split", "set", "subset", "usage")
_MAX_CLASSES_AT_ONCE = 200


def split_name(word: str) -> str | None:
    """The standard name of the split that a word such as `val` means."""
    return next((name for name, aliases in _ALIASES.items() if word.lower() in aliases), None)


def split_words(name: str) -> tuple[list[str], tuple[str, ...]]:
    """The splits that a name such as `val2017` or `seg_train` mentions, and its other words."""
    splits = []
    other_words = []
    for word in re.findall(r"[^\W\d_]+|\d+", name.lower()):
        if split := split_name(word):
            splits.append(split)
        else:
            other_words.append(word)
    return splits, tuple(other_words)


def by_split_column(splits: Mapping[str, Any]) -> Mapping[str, Any]:
    """Divide a single table into the splits that one of its columns names. Other data is returned as it is."""
    if len(splits) != 1:
        return splits
    (dataset,) = splits.values()
    columns = [name for name in dataset.features or () if name.lower() in SPLIT_COLUMNS]
    if not columns:
        return splits
    column = columns[0]
    if not isinstance(dataset, Dataset):
        raise InputError(f"a stream cannot be split by its column {column!r}; put each split in shards of its own")

    values = dataset[column][:]
    if isinstance(dataset.features[column], ClassLabel):
        values = dataset.features[column].int2str(values)
    names = [split_name(str(value)) for value in values]
    if not values or (column.lower() != "split" and not any(names)):
        return splits  # a column such as `set` may mean something else
    if None in names:
        raise InputError(f"the column {column!r} holds {values[names.index(None)]!r}, not train, validation or test")
    dataset = dataset.remove_columns(column)
    return {name: dataset.select(np.flatnonzero(np.array(names) == name)) for name in SPLITS if name in names}


def rename_splits(splits: Mapping[str, Dataset]) -> dict[str, Dataset]:
    """Give the splits their standard names. A single split of another name is `train`."""
    renamed: dict[str, Dataset] = {}
    for given_name, dataset in splits.items():
        name = split_name(given_name)
        if name is None and len(splits) == 1:
            name = "train"
        if name is None:
            logger.warning(f"The split {given_name!r} was left out: it is of no known kind.")
        elif isinstance(dataset, Dataset) and not len(dataset):
            logger.warning(f"The split {given_name!r} was left out: it is empty.")
        elif name in renamed:
            raise InputError(f"two splits mean {name!r}, among {', '.join(splits)}; keep one")
        else:
            renamed[name] = dataset
    if not renamed:
        raise InputError(f"found no images in a train, validation or test split, among {', '.join(splits)}")
    return renamed


def strata(dataset: Dataset) -> np.ndarray:
    """Each row's class, for a stratified split. Data without single labels is one stratum."""
    if isinstance(dataset.features.get("label"), ClassLabel):
        return np.array(dataset["label"][:])
    return np.zeros(len(dataset), int)


def holds_out_classes(splits: Mapping[str, Dataset], whole_classes: bool) -> bool:
    """Whether validation takes whole classes, as re-identification needs: it is scored on unseen identities."""
    if not isinstance(splits["train"].features.get("label"), ClassLabel):
        return False
    return whole_classes or any("is_query" in split.features for split in splits.values())


def with_validation(
    splits: Mapping[str, Dataset], fraction: float, seed: int, whole_classes: bool = False
) -> DatasetDict:
    """Hold out about `fraction` of `train`, if there is no validation split. The rows of a group stay together."""
    if not fraction or "train" not in splits or "validation" in splits:
        return _in_standard_order(splits)
    train = splits["train"]
    classes = strata(train)
    if holds_out_classes(splits, whole_classes):
        return split_off(splits, _choose_classes(classes, fraction, seed))
    is_held_out = _choose_images(classes, fraction, seed)
    if GROUP in train.features:
        groups = np.unique(train[GROUP][:], return_inverse=True)[1]
        is_held_out = _choose_groups(groups, classes, is_held_out, seed)
    return split_off(splits, is_held_out)


def split_off(splits: Mapping[str, Dataset], held_out: np.ndarray) -> DatasetDict:
    """Move the rows of `train` that the mask `held_out` marks to `validation`."""
    if not held_out.any():
        return _in_standard_order(splits)
    train = splits["train"].select(np.flatnonzero(~held_out))
    validation = splits["train"].select(np.flatnonzero(held_out))
    return _in_standard_order({**splits, "train": train, "validation": validation})


def _in_standard_order(splits: Mapping[str, Dataset]) -> DatasetDict:
    return DatasetDict({name: splits[name] for name in SPLITS if name in splits})


def _choose_classes(classes: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Mark about `fraction` of the classes. Telling classes apart takes two on each side, or none is marked."""
    shuffled = np.random.default_rng(seed).permutation(np.unique(classes))
    if len(shuffled) < 4:
        return np.zeros(len(classes), bool)
    count = np.clip(round(fraction * len(shuffled)), 2, len(shuffled) - 2)
    return np.isin(classes, shuffled[:count])


def _choose_images(classes: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Mark about `fraction` of each class. Every class keeps an image to train on, and gives one if it has two.

    Saved runs rely on this choice staying the same for the same classes and seed.
    """
    rng = np.random.default_rng(seed)
    is_chosen = np.zeros(len(classes), bool)
    for class_id in np.unique(classes):
        rows = rng.permutation(np.flatnonzero(classes == class_id))
        count = max(1, round(fraction * len(rows)))
        is_chosen[rows[: min(count, len(rows) - 1)]] = True
    return is_chosen


def _choose_groups(groups: np.ndarray, classes: np.ndarray, chosen_images: np.ndarray, seed: int) -> np.ndarray:
    """Mark whole groups, with about as many images of each class as the mask `chosen_images` has.

    One fold of `StratifiedGroupKFold` will not do. It offers only fractions of the form 1/k, may take the only group of
    a class, and holds a dense table of groups by classes, which is 8 GB for a million images of 1,000 classes.
    """
    in_whole_group = chosen_images & ~np.isin(groups, groups[~chosen_images])
    if in_whole_group.sum() >= 0.9 * chosen_images.sum():  # a few copies need not reshuffle the split
        return in_whole_group

    selection = _GroupSelection(groups, classes, chosen_images)
    order = np.random.default_rng(seed).permutation(groups.max() + 1)
    for group in order:
        if selection.is_allowed(group) and selection.fits_targets(group):
            selection.add(group)
    # A class whose groups are all too large gives its smallest.
    for group in order[np.bincount(groups)[order].argsort(kind="stable")]:
        if selection.adds_a_class(group) and selection.is_allowed(group):
            selection.add(group)
    return selection.is_chosen[groups]


class _GroupSelection:
    """The groups that are held out so far, and how many images of each class they have."""

    _MIN_OF_TARGET = 0.8
    _MAX_OF_TARGET = 1.25
    _MAX_OF_TARGET_FOR_FIRST_GROUP = 2

    def __init__(self, groups: np.ndarray, classes: np.ndarray, chosen_images: np.ndarray) -> None:
        classes = np.unique(classes, return_inverse=True)[1]
        self.table = coo_array((np.ones(len(groups), int), (groups, classes))).tocsr()  # (groups, classes)
        self.class_sizes = np.bincount(classes)
        self.targets = np.bincount(classes, weights=chosen_images)
        self.held_out = np.zeros(len(self.class_sizes))
        self.is_chosen = np.zeros(groups.max() + 1, bool)

    def _contents(self, group: int) -> tuple[np.ndarray, np.ndarray]:
        """The classes in a group, and its number of images of each."""
        entries = slice(self.table.indptr[group], self.table.indptr[group + 1])
        return self.table.indices[entries], self.table.data[entries]

    def is_allowed(self, group: int) -> bool:
        """Whether every class keeps an image to train on, and the split as a whole does not grow too large."""
        classes, counts = self._contents(group)
        if self.is_chosen[group] or (self.held_out[classes] + counts >= self.class_sizes[classes]).any():
            return False
        total = self.held_out.sum()
        return total == 0 or total + counts.sum() <= self._MAX_OF_TARGET * self.targets.sum()

    def fits_targets(self, group: int) -> bool:
        """Whether one of the group's classes needs more images, and together they do not get too many."""
        classes, counts = self._contents(group)
        held_out = self.held_out[classes]
        targets = self.targets[classes]
        if (held_out >= self._MIN_OF_TARGET * targets).all():
            return False
        limit = self._MAX_OF_TARGET if held_out.any() else self._MAX_OF_TARGET_FOR_FIRST_GROUP
        return held_out.sum() + counts.sum() <= limit * targets.sum()

    def adds_a_class(self, group: int) -> bool:
        classes, _ = self._contents(group)
        return not self.held_out[classes].all()

    def add(self, group: int) -> None:
        classes, counts = self._contents(group)
        self.held_out[classes] += counts
        self.is_chosen[group] = True


def assign_folds(groups: np.ndarray, classes: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Each row's fold, from 0 to `count` - 1. The folds have whole groups and about the same mix of classes.

    With fewer groups than folds, each group is a fold.
    """
    if len(np.unique(groups)) <= count:
        return np.unique(groups, return_inverse=True)[1]
    # scikit-learn holds a dense table of groups by classes, so it gets some classes at a time, with whole groups.
    _, first_rows, groups = np.unique(groups, return_index=True, return_inverse=True)
    class_numbers = np.unique(classes, return_inverse=True)[1]
    blocks = class_numbers[first_rows][groups] // _MAX_CLASSES_AT_ONCE
    folds = np.zeros(len(groups), int)
    for block in np.unique(blocks):
        rows = blocks == block
        folds[rows] = _stratify_folds(groups[rows], classes[rows], count, seed)
    return folds


def _stratify_folds(groups: np.ndarray, classes: np.ndarray, count: int, seed: int) -> np.ndarray:
    names, groups = np.unique(groups, return_inverse=True)
    if len(names) <= count:
        return groups
    if np.unique(classes, return_counts=True)[1].max() < count:  # scikit-learn refuses to stratify these
        classes = np.zeros(len(groups), int)
    # The groups are shuffled here, because `shuffle=True` loses the stratification in older versions of scikit-learn.
    shuffled = np.random.default_rng(seed).permutation(len(names))[groups]
    folds = np.zeros(len(groups), int)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The least populated class|The number of unique classes")
        for fold, (_, rows) in enumerate(StratifiedGroupKFold(count).split(groups, classes, shuffled)):
            folds[rows] = fold
    return folds
