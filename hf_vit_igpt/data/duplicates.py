"""Duplicate groups by file name, split and label, for warnings and for `inspect`."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from datasets import Dataset

from .duplicate_search import Duplicates
from .labels import UNLABELLED, class_names
from .rows import image_names

logger = logging.getLogger(__name__)

Label = str | list[str] | None


@dataclass(frozen=True)
class DuplicateImage:
    split: str
    row: int
    name: str
    label: Label
    pixel_hash: int


@dataclass(frozen=True)
class DuplicateGroup:
    """Images that are copies of one another."""

    images: list[DuplicateImage]

    @property
    def is_exact(self) -> bool:
        return len({image.pixel_hash for image in self.images}) == 1

    @property
    def cross_splits(self) -> bool:
        return len({image.split for image in self.images}) > 1

    @property
    def differ_in_label(self) -> bool:
        return len({str(image.label) for image in self.images if image.label is not None}) > 1

    def to_dict(self) -> dict[str, Any]:
        return {
            "files": [image.name for image in self.images],
            "splits": [image.split for image in self.images],
            "labels": [image.label for image in self.images],
            "exact": self.is_exact,
        }


def _label_names(dataset: Dataset, rows: list[int]) -> list[Label]:
    names = class_names(dataset)
    if not names or not rows:
        return [None] * len(rows)
    labels: list[Label] = []
    for label in dataset["label"][rows]:
        if isinstance(label, list):
            labels.append(sorted(names[index] for index in label))
        elif label in (None, UNLABELLED):
            labels.append(None)
        else:
            labels.append(names[label])
    return labels


def list_duplicates(splits: Mapping[str, Dataset], duplicates: Duplicates) -> list[DuplicateGroup]:
    """The groups of two or more images. `duplicates` is the result of searching these splits, in this order."""
    has_copy = np.bincount(duplicates.groups)[duplicates.groups] > 1
    members: dict[int, list[DuplicateImage]] = defaultdict(list)
    start = 0
    for split, dataset in splits.items():
        rows = np.flatnonzero(has_copy[start : start + len(dataset)]).tolist()
        for row, name, label in zip(rows, image_names(dataset, rows), _label_names(dataset, rows), strict=True):
            pixel_hash = int(duplicates.pixel_hashes[start + row])
            image = DuplicateImage(split=split, row=row, name=name, label=label, pixel_hash=pixel_hash)
            members[duplicates.groups[start + row]].append(image)
        start += len(dataset)
    return [DuplicateGroup(images) for images in members.values()]


def warn_of_duplicates(groups: list[DuplicateGroup]) -> None:
    """Warn of copies in different splits, and of copies with different labels."""
    leaks = [(group.images[0], image) for group in groups for image in group.images]
    leaks = [(original, copy) for original, copy in leaks if copy.split != original.split]
    if leaks:
        original, copy = leaks[0]
        logger.warning(
            f"Duplicates leak across splits, which inflates the score: {len(leaks):,} held-out images have a copy in "
            f"another split, such as {copy.name} ({copy.split}) of {original.name} ({original.split})."
        )
    conflicts = [group for group in groups if group.differ_in_label]
    if conflicts:
        labelled = [image for image in conflicts[0].images if image.label is not None]
        first = labelled[0]
        second = next(image for image in labelled if image.label != first.label)
        logger.warning(
            f"Duplicates carry different labels in {len(conflicts):,} groups, such as {first.name} ({first.label}) "
            f"and {second.name} ({second.label})."
        )
