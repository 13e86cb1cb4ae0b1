"""A run's validation split: made of whole groups, checked for leaks, and recorded."""

import logging
from collections.abc import Mapping
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from datasets import Dataset, DatasetDict
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from ..data.census import image_keys
from ..data.duplicate_search import Duplicates, find_duplicates
from ..data.duplicates import list_duplicates, warn_of_duplicates
from ..data.groups import group_numbers, with_groups
from ..data.labels import format_list
from ..data.loading import load_images
from ..data.lookalikes import cluster_features
from ..data.partitions import merge_groups
from ..data.splits import GROUP, split_off, strata, with_validation
from ..models.errors import InputError, as_input_error
from ..outputs.ownership import SPLIT_NAME, is_format_1
from ..training.resuming import TrainedOn, with_split_of

logger = logging.getLogger(__name__)

_ROW = "row_number"


class SplitRecord(NamedTuple):
    """The images that a run held out, by a hash of their content, and the group of each."""

    keys: np.ndarray
    groups: np.ndarray

    @classmethod
    def of(cls, validation: Dataset) -> Self:
        return cls(image_keys(validation), group_numbers(validation))

    @classmethod
    def load(cls, folder: Path) -> Self | None:
        """From a run's folder, or from one of its checkpoints."""
        if (trained_on := TrainedOn.load(folder)) is not None:
            return cls(trained_on.validation, np.arange(len(trained_on.validation)))
        with as_input_error(f"{folder / SPLIT_NAME} is damaged", SafetensorError):
            return cls(**load_file(folder / SPLIT_NAME)) if (folder / SPLIT_NAME).is_file() else None

    def save(self, folder: Path) -> None:
        (folder / SPLIT_NAME).write_bytes(save(self._asdict()))

    def taken_from(self, dataset: Dataset) -> Dataset | None:
        """None for other data than the run's."""
        keys, group_of = image_keys(dataset), dict(zip(self.keys.tolist(), self.groups.tolist(), strict=True))
        if not len(rows := np.flatnonzero(np.isin(keys, self.keys))):
            return None
        if gone := len(np.setdiff1d(self.keys, keys)):
            logger.warning(f"{gone:,} of the run's {len(self.keys):,} validation images are no longer in the data.")
        return with_groups(dataset.select(rows), [group_of[key] for key in keys[rows].tolist()])


def with_copies_grouped(dataset: Dataset) -> Dataset:
    """For a score's interval, in which copies count once."""
    return dataset if GROUP in dataset.features else with_groups(dataset, find_duplicates([dataset]).groups)


def _warn_of_shared_groups(splits: Mapping[str, Dataset]) -> None:
    groups = {name: set(split[GROUP][:]) for name, split in splits.items() if GROUP in split.features}
    for first, second in combinations(groups, 2):
        if shared := sorted(groups[first] & groups[second]):
            logger.warning(
                f"Groups leak across splits and inflate the score: {format_list(shared)} are in {first} and {second}."
            )


def split_settings(options: dict[str, Any]) -> tuple[float, int, bool]:
    """The arguments of `with_validation`, from those of `load_images`."""
    given = (load_images.__kwdefaults__ or {}) | options
    fraction = given["validation_share" if given["validation_fraction"] is None else "validation_fraction"]
    return fraction, given["split_seed"], given["hold_out_classes"]


class RunSplits(NamedTuple):
    splits: DatasetDict
    groups: np.ndarray  # for each row of the given `train`
    trained: np.ndarray  # whether that row is trained on
    is_regrouped: bool = False  # the validation split is not the one that `load_images` would make


def run_splits(
    given: DatasetDict, features: np.ndarray | None, options: dict[str, Any], checkpoint: Path | None, seconds: float
) -> RunSplits:
    """`features` are a backbone's for the rows of `train`, and `options` the arguments of `load_images`.

    The run has `seconds` left, of which looking for duplicates may take a little.
    """
    how = split_settings(options)
    _warn_of_shared_groups(given)
    duplicates, train = find_duplicates(list(given.values())), given["train"]
    copies = duplicates.groups
    groups = merge_groups(group_numbers(train), copies[: len(train)])
    if features is not None and GROUP not in train.features:
        groups = merge_groups(groups, cluster_features(features, strata(train)))

    numbered = {**given, "train": with_groups(train, groups).add_column(_ROW, np.arange(len(train)))}
    splits = with_validation(numbered, *how)
    if "validation" not in splits and how[0] and options.get("group_by"):
        raise InputError(f"group_by={options['group_by']!r} leaves too few groups to hold one out")
    plain = with_validation({**numbered, "train": numbered["train"].remove_columns(GROUP)}, *how)
    by_image = np.isin(np.arange(len(train)), plain["train"][_ROW][:])
    if is_format_1(checkpoint) or "validation" not in splits:  # as the first release split
        splits = split_off(numbered, ~by_image)
    if checkpoint is not None and "validation" not in given:
        splits = with_split_of(checkpoint, splits)
    elif checkpoint is not None and train.features == given["validation"].features:
        moved = with_split_of(checkpoint, given)
        if moved is not given:
            return RunSplits(moved, groups, by_image)

    starts = dict(zip(given, np.cumsum([0, *map(len, given.values())]).tolist(), strict=False))
    rows = {
        name: np.array(split[_ROW][:]) if _ROW in split.features else starts[name] + np.arange(len(split))
        for name, split in splits.items()
    }
    order = np.concatenate(list(rows.values()))
    warn_of_duplicates(list_duplicates(splits, Duplicates(copies[order], duplicates.pixel_hashes[order])))
    for name, split in splits.items():
        split = split.remove_columns([_ROW] if _ROW in split.features else [])
        splits[name] = split if GROUP in split.features else with_groups(split, copies[rows[name]])
    trained = np.isin(np.arange(len(train)), rows["train"])
    return RunSplits(splits, groups, trained, bool((trained != by_image).any()))
