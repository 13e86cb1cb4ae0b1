"""Exact and near copies, found by their hashes without comparing every pair."""

import logging
from collections.abc import Iterator, Mapping
from itertools import chain, combinations
from typing import Any, NamedTuple

import numpy as np
from datasets import Dataset
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from .labels import UNLABELLED, class_names
from .rows import image_names

logger = logging.getLogger(__name__)

# How many bits of each hash may differ. The coarse one finds candidates, and the fine one confirms them.
COARSE_BITS, FINE_BITS = 6, (40, 14)
_BLOCKS = np.array_split(np.random.default_rng(0).permutation(64), COARSE_BITS + 3)
_MAX_NEIGHBOURS = 32  # among hashes that share their blocks; more would be joined through these


def _same_key(keys: np.ndarray, reach: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    order = keys.argsort(kind="stable")
    keys, places = keys[order], np.arange(len(keys))
    for step in range(1, reach + 1):
        places = places[places + step < len(keys)]
        if not len(places := places[keys[places] == keys[places + step]]):
            return
        yield order[places], order[places + step]


def _near_pairs(hashes: np.ndarray, kind: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Hashes that differ in few bits agree in three whole blocks, so sorting by each three brings them together."""
    _, firsts = np.unique(hashes["exact"], return_index=True)
    rows = firsts[hashes["coarse"][firsts, kind] != 0]
    coarse, fine = hashes["coarse"][rows, kind], hashes["fine"][rows, kind]
    for blocks in combinations(_BLOCKS, 3):
        mask = np.uint64(sum(1 << int(bit) for bit in np.concatenate(blocks)))
        for one, other in _same_key(coarse & mask, _MAX_NEIGHBOURS):
            is_near = np.bitwise_count(coarse[one] ^ coarse[other]) <= COARSE_BITS
            one, other = one[is_near], other[is_near]
            is_near = np.bitwise_count(fine[one] ^ fine[other]).sum(1) <= FINE_BITS[kind]
            yield rows[one[is_near]], rows[other[is_near]]


def joined(groups: np.ndarray, one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Each row's group, once those of the rows `one` and `other` are joined pair by pair."""
    if not (differ := groups[one] != groups[other]).any():
        return groups
    links = coo_array((np.ones(differ.sum(), bool), (groups[one[differ]], groups[other[differ]])), (len(groups),) * 2)
    return connected_components(links, directed=False)[1][groups]


def duplicate_groups(hashes: np.ndarray) -> np.ndarray:
    """A number for each image, which its copies share."""
    groups = np.arange(len(hashes))
    for one, other in _same_key(hashes["exact"], 1):
        is_read = hashes["exact"][one] != 0
        groups = joined(groups, one[is_read], other[is_read])
    for one, other in chain(_near_pairs(hashes, 0), _near_pairs(hashes, 1)):
        groups = joined(groups, one, other)
    return groups


class Copy(NamedTuple):
    split: str
    row: int
    name: str
    label: Any


class DuplicateGroup(NamedTuple):
    """Images that show the same."""

    images: list[Copy]
    is_exact: bool

    @property
    def cross_splits(self) -> bool:
        return len({copy.split for copy in self.images}) > 1

    @property
    def differ_in_label(self) -> bool:
        return len({str(copy.label) for copy in self.images if copy.label is not None}) > 1

    def to_dict(self) -> dict[str, Any]:
        splits, _, files, labels = map(list, zip(*self.images, strict=True))
        return {"files": files, "splits": splits, "labels": labels, "exact": self.is_exact}


def _labels(dataset: Dataset, rows: list[int]) -> list[Any]:
    def name(label: Any) -> Any:
        return (
            sorted(map(name, label))
            if isinstance(label, list)
            else None
            if label in (None, UNLABELLED)
            else names[label]
        )

    names = class_names(dataset) or []
    return list(map(name, dataset["label"][rows])) if names and rows else [None] * len(rows)


def list_duplicates(splits: Mapping[str, Dataset], hashes: np.ndarray, groups: np.ndarray) -> list[DuplicateGroup]:
    shared, start = np.bincount(groups)[groups] > 1, 0
    found: dict[int, list[tuple[Copy, int]]] = {}
    for split, dataset in splits.items():
        rows = np.flatnonzero(shared[start : start + len(dataset)]).tolist()
        for row, name, label in zip(rows, image_names(dataset, rows), _labels(dataset, rows), strict=True):
            found.setdefault(groups[start + row], []).append(
                (Copy(split, row, name, label), hashes["exact"][start + row])
            )
        start += len(dataset)
    return [
        DuplicateGroup([copy for copy, _ in each], len({exact for _, exact in each}) == 1) for each in found.values()
    ]


def warn_of_duplicates(copies: list[DuplicateGroup]) -> None:
    if leaks := [each for each in copies if each.cross_splits]:
        first = leaks[0].images[0]
        second = next(copy for copy in leaks[0].images if copy.split != first.split)
        count = sum(copy.split != each.images[0].split for each in leaks for copy in each.images)
        logger.warning(
            f"Duplicates leak across splits, which flatters the score: {count:,} held-out images have a copy in "
            f"another split, such as {second.name} ({second.split}) of {first.name} ({first.split})."
        )
    if conflicts := [each for each in copies if each.differ_in_label]:
        named = {str(copy.label): copy.name for copy in reversed(conflicts[0].images) if copy.label is not None}
        examples = " and ".join(f"{name} ({label})" for label, name in list(named.items())[:2])
        logger.warning(f"Duplicates carry different labels in {len(conflicts):,} groups, such as {examples}.")
