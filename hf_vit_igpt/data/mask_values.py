"""Which class each value or colour of a mask stands for.

A model's `mask_values` has an entry for each class: a value such as `85`, a range such as `128-255`, a colour such
as `#804080`, or `unused`. Without it, the values are the class ids.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..models.errors import InputError
from ..models.images import open_image, read_mask
from .label_maps import LabelMap, check_one_id_each, color_name

logger = logging.getLogger(__name__)

UNUSED = "unused"
BLACK_AND_WHITE = ["0-127", "128-255"]

_COLOR = 1 << 24  # added to a packed colour, to tell it from a value
_MAX_COLORS = 255
_JPEG_NOISE = 48  # the distance from its class's colour that a pixel may have
_MIN_GAP = 20  # between greys that were chosen to be seen, and are no ids


class _Pixels(NamedTuple):
    values: np.ndarray  # (height, width)
    palette: np.ndarray | None  # the packed colour of each value
    is_color: bool
    is_lossy: bool
    name: str

    @property
    def colors(self) -> np.ndarray:
        if self.palette is not None:
            return self.palette[self.values]
        return self.values if self.is_color else _COLOR + self.values * 0x010101


def _packed(colors: np.ndarray) -> np.ndarray:
    return _COLOR + colors[..., :3].astype(np.int64) @ (1 << 16, 1 << 8, 1)


def _unpacked(colors: Any) -> np.ndarray:
    return np.asarray(colors)[..., None] >> (16, 8, 0) & 255


def _key(value: int) -> str:
    return color_name(_unpacked(value)) if value >= _COLOR else str(value)


def _pixels(source: Any) -> _Pixels:
    name = str((source.get("path") if isinstance(source, dict) else None) or "a mask")
    if not isinstance(source, dict | Image.Image):
        return _Pixels(read_mask(source).numpy(), None, False, False, name)
    start = (source.get("bytes") or b"")[:2] if isinstance(source, dict) else b""
    image, is_lossy = open_image(source), start == b"\xff\xd8" or name.lower().endswith((".jpg", ".jpeg"))
    if image.mode in ("RGB", "RGBA", "LA"):
        colors = np.array(image.convert("RGBA"), np.int64)
        if colors[..., 3].min() < 255 and len(np.unique(_packed(colors))) == 1:  # drawn on a transparent layer
            return _Pixels(colors[..., 3], None, False, False, name)
        colors = colors[..., :3] * (colors[..., 3:] > 0)
        if np.ptp(colors, axis=-1).max() > (_JPEG_NOISE if is_lossy else 0):
            return _Pixels(_packed(colors), None, True, is_lossy, name)
        return _Pixels(colors[..., 1], None, False, is_lossy, name)
    palette = np.resize(image.getpalette() or 0, (256, 3)) if image.mode == "P" else None
    values = read_mask(image).numpy()
    return _Pixels(values, None if palette is None else _packed(palette), False, is_lossy, name)


def _solid(values: np.ndarray) -> np.ndarray:
    """The pixels that are like their four neighbours, and so lie on no soft edge."""
    middle = values[1:-1, 1:-1]
    sides = values[:-2, 1:-1], values[2:, 1:-1], values[1:-1, :-2], values[1:-1, 2:]
    return middle[np.logical_and.reduce([middle == side for side in sides])]


def _counts(values: np.ndarray) -> dict[int, int]:
    return dict(zip(*(each.tolist() for each in np.unique(values, return_counts=True)), strict=True))


@dataclass
class Survey:
    """What a dataset's masks hold."""

    values: Counter[int] = field(default_factory=Counter)
    solid_values: Counter[int] = field(default_factory=Counter)
    colors: Counter[int] = field(default_factory=Counter)
    solid_colors: Counter[int] = field(default_factory=Counter)
    indices: dict[int, set[int]] = field(default_factory=lambda: defaultdict(set))  # of each palette colour
    has_color: bool = False
    lossy: str | None = None  # the name of a JPEG mask

    def add(self, source: Any) -> None:
        mask = _pixels(source)
        self.has_color |= mask.is_color
        self.lossy = self.lossy or (mask.name if mask.is_lossy else None)
        values = mask.values & ~0x070707 if mask.is_color and mask.is_lossy else mask.values  # to bound their number
        for counts, of_values, of_colors in (
            (_counts(values), self.values, self.colors),
            (_counts(_solid(values)), self.solid_values, self.solid_colors),
        ):
            for value, count in counts.items():
                color = int(mask._replace(values=np.array(value)).colors)
                of_values[value] += count
                of_colors[color] += count
                if mask.palette is not None:
                    self.indices[color].add(value)

    @property
    def is_black_and_white(self) -> bool:
        values = self.values
        if self.has_color or not values or not 224 <= max(values) <= 255 or min(values) > 31:
            return False
        between = sum(count for value, count in values.items() if 31 < value < 224)
        solid = sum(count for value, count in self.solid_values.items() if 31 < value < 224)
        if self.lossy:
            return between < 0.25 * values.total() and solid <= 0.2 * between
        is_soft = sum(127 < value < 255 for value in values) > 1 and between < 0.5 * values.total()
        return values.keys() == {0, 255} or (is_soft and solid <= 0.05 * between)


def collect_mask_statistics(masks: Iterable[Any], skips_bad: bool = False) -> Survey:
    survey = Survey()
    for mask in masks:
        with suppress(*[InputError] * skips_bad):
            survey.add(mask)
    return survey


class MaskEncoding(NamedTuple):
    names: list[str]
    values: list[str] | None

    def meanings(self) -> dict[str, str] | None:
        """Each class's value, unless those are its ids."""
        return None if are_ids(self.values) else dict(zip(self.names, self.values or (), strict=True))


def _color_coding(survey: Survey, label_map: LabelMap | None) -> MaskEncoding:
    if label_map and (table := {key: name for key, name in label_map.names.items() if key.startswith("#")}):
        check_one_id_each(label_map.place, table, table)
        strays = [_key(color) for color in survey.solid_colors if _key(color) not in (*table, "#000000")]
        if strays and not survey.lossy:
            raise InputError(f"the masks hold colours that {label_map.place} does not name: {', '.join(strays[:10])}")
        return MaskEncoding(list(table.values()), list(table))
    if survey.lossy:
        raise InputError(
            f"{survey.lossy} is a JPEG file, whose colours are inexact; add a table of the classes' colours, such as "
            "class_dict.csv with the columns name, r, g and b"
        )
    # Colours that only soft edges have are no classes.
    has_soft_edges = len(survey.colors) > 2 * len(survey.solid_colors) > 0
    keys = list(map(_key, sorted(survey.solid_colors if has_soft_edges else survey.colors)))
    if len(keys) > _MAX_COLORS:
        raise InputError(f"the masks hold {len(keys):,} colours, so they are not one colour for each class")
    return MaskEncoding(keys, keys)


def coding_for(survey: Survey, label_map: LabelMap | None, ignored: int) -> MaskEncoding:
    named = label_map.names if label_map else {}
    found = sorted(survey.values.keys() - {ignored})
    is_renumbered = any(len(each) > 1 for each in survey.indices.values())  # each file has a palette of its own
    has_table = any(key.startswith("#") for key in named) and all(_key(color) in named for color in survey.colors)
    if survey.has_color or is_renumbered or has_table:
        return _color_coding(survey, label_map)
    if survey.is_black_and_white:
        names = [named.get("0", "background"), named.get("255") or named.get("1", "foreground")]
        return MaskEncoding(names, BLACK_AND_WHITE)
    if survey.lossy and not (named and all(str(value) in named for value in found)):
        raise InputError(f"{survey.lossy} is a JPEG file, which does not keep class ids; save the masks as PNG")
    levels = sorted(survey.values)
    are_greys = levels[1:] and min(np.diff(levels)) >= _MIN_GAP and levels[-1] <= 255 and not survey.indices
    are_counted = len(named) > len(levels) and "1" in named
    if are_greys and not are_counted:
        is_named = all(str(value) in named for value in found) and str(ignored) not in named
        keys = [str(level) for level in levels if level != ignored or (ignored == 255 and not is_named)]
        by_order = len(named) == len(keys) and not named.keys() >= set(keys)
        return MaskEncoding(list(named.values()) if by_order else [named.get(key, key) for key in keys], keys)
    if len(found) < 2:
        raise InputError(f"the masks hold only the class ids {found}, since {ignored} means unlabelled")
    named = label_map.from_zero(found[-1]).names if label_map else {}
    ids = {int(key): name for key, name in named.items() if key.isdecimal() and int(key) != ignored}
    if label_map and ids and (unnamed := [str(index) for index in found if index not in ids]):
        message = f"the masks hold ids that have no class name in {label_map.place}: {', '.join(unnamed[:10])}"
        if label_map.is_sure:
            raise InputError(message)
        logger.warning(f"The classes go by their ids, since {message}.")
        ids = {}
    check_one_id_each(label_map.place if label_map else "", ids, found)
    known, numbers = {*found, *ids}, range(max(*found, *ids) + 1)
    values = [str(index) if index in known else UNUSED for index in numbers]
    return MaskEncoding([ids.get(index, str(index)) for index in numbers], values if UNUSED in values else None)


def are_ids(values: Sequence[str] | None) -> bool:
    return all(value in (str(index), UNUSED) for index, value in enumerate(values or ()))


def class_ids(source: Any, values: Sequence[str] | None, ignored: int) -> Tensor:
    """(height, width). What lies on a soft edge between colours is unlabelled."""
    mask = _pixels(source)
    if values is None or are_ids(values):
        if mask.is_color:
            raise InputError(f"{mask.name} holds colours, but the model's masks hold class ids")
        return torch.from_numpy(mask.values)
    by_color = values[0].startswith("#")
    if mask.is_color and not by_color:
        raise InputError(f"{mask.name} holds colours, but the model's masks hold {', '.join(values[:8])}")
    present, places = np.unique(mask.colors if by_color else mask.values, return_inverse=True)
    if by_color:
        table = _unpacked([int(value[1:], 16) for value in values])
        distances = np.stack([np.abs(_unpacked(present) - color).max(-1) for color in table], -1)
        ids = np.where(distances.min(-1) <= _JPEG_NOISE * mask.is_lossy, distances.argmin(-1), -1)
    elif list(values) == BLACK_AND_WHITE and not mask.is_lossy and present.max() < 32:
        ids = np.where(present < 2, present, -1)  # the same two classes, as ids
    else:
        ids = np.full(len(present), -1)
        for index, value in enumerate(values):
            low, _, high = value.partition("-")
            ids[(present >= int(low)) & (present <= int(high or low)) if value != UNUSED else []] = index
    places = places.reshape(mask.values.shape)
    unknown = present[np.intersect1d(_solid(places) if by_color else places, np.flatnonzero(ids < 0))]
    if not mask.is_lossy and (strays := [each for each in unknown.tolist() if each not in (ignored, _COLOR)]):
        raise InputError(f"{mask.name} holds {_key(strays[0])}, which is none of the classes' {', '.join(values[:8])}")
    return torch.from_numpy(np.where(ids < 0, ignored, ids)[places])
