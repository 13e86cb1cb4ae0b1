"""Exact and near copies among images. Fingerprints suggest pairs, and comparing their pixels confirms them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import PIL
from datasets import Dataset
from PIL import Image
from scipy.cluster.hierarchy import DisjointSet
from tqdm.auto import tqdm

from ..models import image_files, images
from . import fingerprints as fingerprinting
from . import neighbors, pixel_comparison
from .array_cache import ArrayCache
from .fingerprints import DESCRIPTOR_NORM, make_thread_pool, read_fingerprints, read_pixels, to_8_bits
from .image_keys import image_keys
from .neighbors import find_neighbors
from .partitions import renumber_groups
from .pixel_comparison import COMPARED_SIDE, is_copy
from .rows import without_decoding

# The cosine that an image's nearest, second and third neighbours need for their pixels to be compared. A copy is
# the nearest, unless others are almost the same too. An image is therefore compared with only a few others.
_MIN_SIMILARITIES = np.array([0.7, 0.9, 0.9])
_PAIRS_PER_BATCH = 16
_IMAGES_KEPT_DECODED = 512
_RESULT = np.dtype([("group", np.int64), ("pixel_hash", np.int64)])


@dataclass(frozen=True)
class Duplicates:
    """Each array has one entry for each row of the searched datasets, one after another."""

    keys: np.ndarray
    groups: np.ndarray  # a number that an image shares with its copies
    pixel_hashes: np.ndarray  # equal for exact copies

    def groups_by_split(self, splits: Mapping[str, Dataset]) -> dict[str, np.ndarray]:
        """`splits` are the searched datasets, in the same order."""
        ends = np.cumsum([len(dataset) for dataset in splits.values()])
        return dict(zip(splits, np.split(self.groups, ends[:-1]), strict=True))

    def groups_of(self, keys: np.ndarray) -> np.ndarray:
        """The groups of searched images, from their keys."""
        order = self.keys.argsort()
        return self.groups[order[np.searchsorted(self.keys, keys, sorter=order)]]


def find_duplicates(datasets: Sequence[Dataset], fingerprints: np.ndarray | None = None) -> Duplicates:
    """Group the images that are copies of one another, within the datasets and across them.

    The result does not depend on the images' names or order. Pass `fingerprints` if they were already read.
    """
    row_keys = np.concatenate([image_keys(dataset) for dataset in datasets])
    keys, first_rows, key_of_row = np.unique(row_keys, return_index=True, return_inverse=True)
    cache = ArrayCache("duplicates", _search_version())
    result = cache.load(keys)
    if result is None:
        if fingerprints is None:
            fingerprints = read_fingerprints(datasets)
        fingerprints = fingerprints[first_rows]
        result = np.zeros(len(keys), _RESULT)
        result["group"] = _group_copies(fingerprints, _make_loader(datasets, first_rows))
        result["pixel_hash"] = fingerprints["pixel_hash"]
        if fingerprints["is_readable"].all():  # a file that cannot be read now may be readable next time
            cache.save(keys, result)
    result = result[key_of_row]
    return Duplicates(keys=row_keys, groups=renumber_groups(result["group"]), pixel_hashes=result["pixel_hash"])


def _search_version() -> str:
    """The search's source code and the decoder's version. The cache gives no result of any other."""
    modules = (image_files, images, fingerprinting, neighbors, pixel_comparison)
    files = [__file__, *(str(module.__file__) for module in modules)]
    return PIL.__version__ + "".join(Path(file).read_text(encoding="utf-8") for file in files)


def _make_loader(datasets: Sequence[Dataset], rows: np.ndarray) -> Callable[[int], Image.Image]:
    """A function from an index into `rows` to that image, at the size at which pixels are compared."""
    columns = [without_decoding(dataset.select_columns("image")) for dataset in datasets]
    starts = np.cumsum([0, *map(len, datasets)])

    @lru_cache(_IMAGES_KEPT_DECODED)
    def load(index: int) -> Image.Image:
        number = np.searchsorted(starts, rows[index], side="right") - 1
        record = columns[number][int(rows[index] - starts[number])]["image"]
        image = to_8_bits(read_pixels(record, min_side=2 * COMPARED_SIDE))
        size = (min(image.width, COMPARED_SIDE), min(image.height, COMPARED_SIDE))
        return image.resize(size, Image.Resampling.BILINEAR)

    return load


def _group_copies(fingerprints: np.ndarray, load: Callable[[int], Image.Image]) -> np.ndarray:
    """For each image, the index of one that stands for all its copies."""
    copies = DisjointSet(range(len(fingerprints)))
    _, firsts, inverse = np.unique(fingerprints["pixel_hash"], return_index=True, return_inverse=True)
    first_exact_copy = firsts[inverse]
    is_repeat = fingerprints["is_readable"] & (first_exact_copy != np.arange(len(fingerprints)))
    for index in np.flatnonzero(is_repeat).tolist():
        copies.merge(index, int(first_exact_copy[index]))

    # An image whose neighbours all were copies may have more, as a video's frames do. It is searched again, for
    # neighbours outside its group. Every such round at least halves the number of groups that are still searched.
    searched = np.flatnonzero(fingerprints["descriptor"].any(axis=1) & ~is_repeat)
    while len(searched):
        groups = np.array([copies[index] for index in searched.tolist()])
        nearest, products = find_neighbors(fingerprints["descriptor"][searched], groups, len(_MIN_SIMILARITIES))
        is_suspect = products >= _MIN_SIMILARITIES * DESCRIPTOR_NORM**2  # (searched, neighbours)
        pairs = np.stack([searched[is_suspect.nonzero()[0]], searched[nearest[is_suspect]]], axis=1)
        _merge_confirmed_pairs(pairs, load, copies)

        groups = np.array([copies[index] for index in searched.tolist()])
        is_refuted = is_suspect & (groups[nearest] != groups[:, None])
        searched = searched[is_suspect.any(axis=1) & ~is_refuted.any(axis=1)]
    return np.array([copies[index] for index in range(len(fingerprints))])


def _merge_confirmed_pairs(pairs: np.ndarray, load: Callable[[int], Image.Image], copies: DisjointSet) -> None:
    def compare(pair: list[int]) -> bool:
        return is_copy(load(pair[0]), load(pair[1]))

    pairs = np.unique(np.sort(pairs, axis=1), axis=0)
    progress = tqdm(desc="Comparing similar images", total=len(pairs), unit="pair", leave=False, delay=2, disable=None)
    with make_thread_pool() as pool, progress:
        for start in range(0, len(pairs), _PAIRS_PER_BATCH):
            batch = pairs[start : start + _PAIRS_PER_BATCH].tolist()
            undecided = [pair for pair in batch if not copies.connected(*pair)]
            for pair, is_confirmed in zip(undecided, pool.map(compare, undecided), strict=True):
                if is_confirmed:
                    copies.merge(*pair)
            progress.update(len(batch))
