"""Which class each value or colour in a dataset's masks stands for."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from datasets import Dataset, IterableDataset
from tqdm.auto import tqdm

from ..models.errors import InputError
from .label_maps import LabelMap, check_one_id_each
from .masks import (
    BLACK_AND_WHITE,
    UNLABELLED_ID,
    UNUSED,
    DecodedMask,
    MaskSummary,
    are_ids,
    check_mask_size,
    format_color,
    identify_classes,
    unpack_colors,
)
from .objects import upright_size
from .rows import TEACHER, download_if_remote, without_decoding

logger = logging.getLogger(__name__)

_MAX_COLORS = 255
_MIN_GAP = 20  # between greys that were chosen to be seen, and are no ids
_MAX_DARK, _MIN_LIGHT = 31, 224
_MAX_STRAY_FRACTION = 0.001
_MASKS_OF_A_STREAM = 1000  # an id that only later masks hold is refused when it comes
_VOID_NAMES = ("void", "ignore", "ignored", "__ignore__", "unlabelled", "unlabeled")


@dataclass(frozen=True)
class MaskEncoding:
    names: list[str]
    values: list[str] | None  # as the config's `mask_values`

    def meanings(self) -> dict[str, str] | None:
        """Each class's value, unless those are its ids."""
        return None if are_ids(self.values) else dict(zip(self.names, self.values or (), strict=True))


def iterate_masks(dataset: Dataset | IterableDataset) -> Iterator[Any]:
    rows = without_decoding(dataset.select_columns("mask"))
    if isinstance(rows, IterableDataset):
        rows = rows.shuffle(0).take(_MASKS_OF_A_STREAM)
    for row in rows:
        if row["mask"] is not None or TEACHER not in dataset.features:  # a teacher's probabilities stand in for it
            yield download_if_remote(row["mask"])


def _summarize_each(masks: Iterable[Any], total: int | None) -> Iterator[MaskSummary | InputError]:
    solid_colors: set[int] = set()
    for mask in tqdm(masks, "Reading the masks", total, unit="mask", leave=False, delay=2):
        try:
            summary = DecodedMask(mask).find_soft_edges(solid_colors)
        except InputError as error:
            yield error
        else:
            solid_colors.update(summary.colors[summary.solid_counts > 0].tolist())
            yield summary


def summarize_masks(masks: Iterable[Any], total: int | None = None) -> Iterator[MaskSummary]:
    for summary in _summarize_each(masks, total):
        if isinstance(summary, InputError):
            raise summary
        yield summary


@dataclass
class _Histogram:
    """Pixels by value, or by colour."""

    counts: Counter[int] = field(default_factory=Counter)
    solid_counts: Counter[int] = field(default_factory=Counter)

    def add(self, keys: np.ndarray, mask: MaskSummary) -> None:
        for key, count, solid in zip(keys.tolist(), mask.counts.tolist(), mask.solid_counts.tolist(), strict=True):
            self.counts[key] += count
            self.solid_counts[key] += solid

    def without_blends(self) -> list[int]:
        """Resizing and antialiasing blend two classes along their edge. A blend is nowhere solid, and either is one of
        many or is rare and lies between the solid values. A class of thin lines is neither."""
        solid = sorted(+self.solid_counts)
        thin = self.counts.keys() - solid
        if len(solid) < 2:
            return sorted(self.counts)
        if len(thin) > len(solid):
            return solid
        low, high = np.quantile(unpack_colors(solid), (0, 1), axis=0)
        is_rare = {key: self.counts[key] < _MAX_STRAY_FRACTION * self.counts.total() for key in thin}
        is_between = {key: ((low <= unpack_colors(key)) & (unpack_colors(key) <= high)).all() for key in thin}
        return sorted([*solid, *(key for key in thin if not (is_rare[key] and is_between[key]))])


class MaskStatistics:
    def __init__(self, masks: Iterable[MaskSummary]) -> None:
        self.values = _Histogram()
        self.colors = _Histogram()
        self.palette_indices: dict[int, set[int]] = defaultdict(set)  # of each colour
        self.has_color = False
        self.lossy_name: str | None = None  # of a JPEG mask
        for mask in masks:
            self.has_color |= mask.is_color
            self.lossy_name = self.lossy_name or (mask.name if mask.is_lossy else None)
            if mask.is_color and mask.is_lossy:
                continue  # its colours are countless, and only a table of them can be used
            self.values.add(mask.values, mask)
            self.colors.add(mask.colors, mask)
            if mask.has_palette:
                for color, value in zip(mask.colors.tolist(), mask.values.tolist(), strict=True):
                    self.palette_indices[color].add(value)

    @property
    def is_black_and_white(self) -> bool:
        counts = self.values.counts
        if self.has_color or not counts or not _MIN_LIGHT <= max(counts) <= 255 or min(counts) > _MAX_DARK:
            return False
        greys = [value for value in counts if _MAX_DARK < value < _MIN_LIGHT]
        num_grey = sum(counts[value] for value in greys)
        num_solid_grey = sum(self.values.solid_counts[value] for value in greys)
        if self.lossy_name:
            return num_grey < 0.25 * counts.total() and num_solid_grey <= 0.2 * num_grey
        is_soft = sum(127 < value < 255 for value in counts) > 1 and num_grey < 0.5 * counts.total()
        has_blends = bool(greys) and self.values.without_blends() == [0, 255]
        return counts.keys() == {0, 255} or has_blends or (is_soft and num_solid_grey <= 0.05 * num_grey)


def _encode_colors(statistics: MaskStatistics, label_map: LabelMap | None) -> MaskEncoding:
    if label_map and (table := {key: name for key, name in label_map.names.items() if key.startswith("#")}):
        check_one_id_each(label_map.place, table, table)
        return MaskEncoding(list(table.values()), list(table))
    if statistics.lossy_name:
        raise InputError(
            f"{statistics.lossy_name} is a JPEG file, whose colours are inexact; add a table of the classes' colours, "
            "such as class_dict.csv with the columns name, r, g and b"
        )
    keys = [format_color(color) for color in statistics.colors.without_blends()]
    if len(keys) > _MAX_COLORS:
        raise InputError(f"the masks hold {len(keys):,} colours, so they are not one colour for each class")
    return MaskEncoding(keys, keys)


def _encode_greys(levels: list[int], named: dict[str, str], ignored: int) -> MaskEncoding:
    """A few greys far apart. White is a class, unless the label map names all the others and not it."""
    keys = [str(level) for level in levels]
    others = [key for key in keys if key != str(ignored)]
    if ignored != UNLABELLED_ID or (named.keys() >= set(others) and str(ignored) not in named):
        keys = others
    is_named_in_order = len(named) == len(keys) and not named.keys() >= set(keys)
    return MaskEncoding(list(named.values()) if is_named_in_order else [named.get(key, key) for key in keys], keys)


def _encode_ids(found: list[int], label_map: LabelMap | None, ignored: int) -> MaskEncoding:
    names = {}
    if label_map is not None:
        named = label_map.with_background(max(found, default=0)).names
        names = {
            int(key): name
            for key, name in named.items()
            if key.isdecimal() and (int(key) != ignored or name.lower() not in _VOID_NAMES)
        }
        unnamed = [index for index in found if index not in names]
        if names and unnamed and not label_map.is_sure:
            logger.warning(f"The classes go by their ids, since {label_map.place} has no name for {unnamed[0]}.")
            names = {}
        check_one_id_each(label_map.place, names, found)
    names = dict(sorted(names.items())) or {index: str(index) for index in found}
    if len(names) < 2:
        raise InputError(f"the masks hold only the class ids {found}, since {ignored} means unlabelled")
    if ignored in names and len(names) <= ignored:  # its class takes the next free id
        return MaskEncoding(list(names.values()), [str(index) for index in names])
    ids = range(max(names) + 1)
    values = [str(index) if index in names else UNUSED for index in ids]
    return MaskEncoding([names.get(index, str(index)) for index in ids], values if UNUSED in values else None)


def choose_mask_encoding(
    masks: Iterable[MaskSummary], label_map: LabelMap | None, ignored: int = UNLABELLED_ID
) -> MaskEncoding:
    named = label_map.names if label_map else {}
    if any("-" in key[1:] for key in named):  # ranges of values
        return MaskEncoding(list(named.values()), list(named))
    statistics = MaskStatistics(masks)
    is_renumbered = any(len(each) > 1 for each in statistics.palette_indices.values())  # each file has its own palette
    are_colors_named = bool(named) and all(format_color(color) in named for color in statistics.colors.counts)
    if statistics.has_color or is_renumbered or are_colors_named:
        return _encode_colors(statistics, label_map)
    if statistics.is_black_and_white and sum(key.isdecimal() for key in named) <= 2:
        names = [named.get("0", "background"), named.get("255") or named.get("1", "foreground")]
        return MaskEncoding(names, BLACK_AND_WHITE)
    found = sorted(statistics.values.counts.keys() - {ignored})
    if statistics.lossy_name and not all(str(value) in named for value in found):
        raise InputError(
            f"{statistics.lossy_name} is a JPEG file, which does not keep class ids; save the masks as PNG"
        )
    levels = statistics.values.without_blends()
    are_greys = len(levels) > 1 and min(np.diff(levels)) >= _MIN_GAP and found[-1] > _MAX_DARK and levels[-1] <= 255
    are_counted = len(named) > len(levels) and "1" in named
    if are_greys and not statistics.palette_indices and not are_counted:
        return _encode_greys(levels, named, ignored)
    return _encode_ids(found, label_map, ignored)


def find_mask_encoding(
    splits: Mapping[str, Any], label_map: LabelMap | None, ignored: int = UNLABELLED_ID
) -> MaskEncoding:
    """Raises for the first mask that does not follow it."""
    masks: list[MaskSummary] = []
    for split in splits.values():
        if "mask" in split.features:
            masks += summarize_masks(iterate_masks(split), len(split) if isinstance(split, Dataset) else None)
    encoding = choose_mask_encoding(masks, label_map, ignored)
    for mask in masks:
        try:
            identify_classes(mask, encoding.values, len(encoding.names), ignored)
        except InputError as error:
            raise InputError(f"{error}{f' in {label_map.place}' if label_map else ''}") from error
    return encoding


@dataclass
class MaskCheck:
    encoding: MaskEncoding | None = None
    encoding_error: str | None = None
    class_counts: Counter[int] = field(default_factory=Counter)  # in how many masks each class occurs
    defects: dict[tuple[str, int], str] = field(default_factory=dict)  # by split and row


def check_masks(splits: Mapping[str, Dataset], label_map: LabelMap | None) -> MaskCheck:
    """Every mask that cannot be read, has another size than its image, or holds a value of no class."""
    check = MaskCheck()
    masks: dict[tuple[str, int], MaskSummary] = {}
    for name, split in splits.items():
        if "mask" not in split.features:
            continue
        images = without_decoding(split.select_columns("image"))
        for row, (mask, cells) in enumerate(
            zip(_summarize_each(iterate_masks(split), len(split)), images, strict=True)
        ):
            try:
                if isinstance(mask, InputError):
                    raise mask
                if size := upright_size(download_if_remote(cells["image"])):
                    check_mask_size(mask.name, mask.shape, size[::-1])
                masks[name, row] = mask
            except InputError as error:
                check.defects[name, row] = str(error)
    try:
        check.encoding = choose_mask_encoding(masks.values(), label_map)
    except InputError as error:
        check.encoding_error = str(error) if masks else None
        return check
    for place, mask in masks.items():
        try:
            ids = identify_classes(mask, check.encoding.values, len(check.encoding.names), UNLABELLED_ID)
            check.class_counts.update(set(ids.tolist()))
        except InputError as error:
            check.defects[place] = str(error)
    return check
