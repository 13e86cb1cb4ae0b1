"""Decoding a mask, and turning its values or colours into class ids.

A model's `mask_values` has an entry for each class: a value such as `85`, a range such as `128-255`, a colour such
as `#804080`, or `unused`. Without it, the values are the class ids.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from scipy import ndimage
from torch import Tensor

from ..models.errors import InputError
from ..models.images import open_image, read_mask

UNLABELLED_ID = 255
UNUSED = "unused"
BLACK_AND_WHITE = ["0-127", "128-255"]

_JPEG_NOISE = 48  # the distance from its class's colour that a pixel may have
_MAX_PLAIN_VALUES = 64  # a mask with more has soft edges
_MAX_COUNTED_COLORS = 4096
_CHANNEL_WEIGHTS = (1 << 16, 1 << 8, 1)


@dataclass
class MaskSummary:
    """The distinct values of one mask. A colour is packed as 0xRRGGBB."""

    name: str
    shape: tuple[int, ...]  # (height, width)
    is_color: bool
    is_lossy: bool
    has_palette: bool
    values: np.ndarray  # greys, a palette's indices, or colours
    colors: np.ndarray  # of each value
    counts: np.ndarray  # its pixels
    solid_counts: np.ndarray  # those of them that are like their four neighbours, and so lie on no soft edge

    def describe(self, index: int) -> str:
        return format_color(self.colors[index]) if self.is_color else str(self.values[index])


def format_color(color: int) -> str:
    return f"#{color:06x}"


def unpack_colors(colors: Any) -> np.ndarray:
    """(...) to (..., 3)."""
    return np.asarray(colors, np.int64)[..., None] >> (16, 8, 0) & 255


def _pack_colors(image: Image.Image) -> np.ndarray:
    return np.frombuffer(image.tobytes("raw", "BGRX"), "<u4").reshape(image.height, image.width)


def _encode_runs(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The distinct values, and for each run of equal pixels its value's index and its length.

    A mask has far fewer runs than pixels, so this is many times faster than sorting the pixels.
    """
    flat = pixels.ravel()
    starts = np.append(0, np.flatnonzero(flat[1:] != flat[:-1]) + 1)
    values, indices = np.unique(flat[starts], return_inverse=True)
    return values.astype(np.int64), indices, np.diff(starts, append=len(flat))


def _count_solid(pixels: np.ndarray, values: np.ndarray) -> np.ndarray:
    middle = pixels[1:-1, 1:-1]
    is_solid = (middle == pixels[:-2, 1:-1]) & (middle == pixels[2:, 1:-1])
    is_solid &= (middle == pixels[1:-1, :-2]) & (middle == pixels[1:-1, 2:])
    if not is_solid.any():
        return np.zeros(len(values), np.int64)
    solid_values, indices, lengths = _encode_runs(middle[is_solid])
    return np.bincount(np.searchsorted(values, solid_values)[indices], lengths, len(values)).astype(np.int64)


def name_mask(source: Any) -> str:
    return str(source["path"]) if isinstance(source, dict) and source.get("path") else "a mask"


def _is_jpeg(source: Any) -> bool:
    if isinstance(source, dict) and source.get("bytes"):
        return source["bytes"].startswith(b"\xff\xd8")
    return name_mask(source).lower().endswith((".jpg", ".jpeg"))


class DecodedMask:
    def __init__(self, source: Any) -> None:
        self._source = {"path": str(source), "bytes": None} if isinstance(source, Path) else source
        self._image = _open_plain(self._source)
        is_lossy = _is_jpeg(self._source)
        values, counts = self._count_values()
        is_grey = np.ptp(unpack_colors(values), axis=-1).max() <= (_JPEG_NOISE if is_lossy else 0)
        if is_grey and self._image is not None and self._image.mode == "RGB":
            self._image = self._image.getchannel("G")
            values, counts = self._count_values()

        mode = None if self._image is None else self._image.mode
        colors = values if mode == "RGB" else values * 0x010101
        if self._image is not None and mode == "P":
            colors = np.resize(self._image.getpalette() or 0, (256, 3))[values] @ _CHANNEL_WEIGHTS
        self.summary = MaskSummary(
            name=name_mask(self._source),
            shape=self.read_pixels().shape if self._image is None else self._image.size[::-1],
            is_color=mode == "RGB",
            is_lossy=is_lossy,
            has_palette=mode == "P",
            values=values,
            colors=colors,
            counts=counts,
            solid_counts=counts,
        )

    def read_pixels(self) -> np.ndarray:
        """(height, width)."""
        if self._image is None:
            return read_mask(self._source).numpy()
        return _pack_colors(self._image) if self._image.mode == "RGB" else np.asarray(self._image)

    def _count_values(self) -> tuple[np.ndarray, np.ndarray]:
        """Pillow counts a few colours in a fraction of the time that it takes to copy the pixels into an array."""
        found = None if self._image is None else self._image.getcolors(_MAX_COUNTED_COLORS)
        if not found:
            return np.unique(self.read_pixels().astype(np.int64), return_counts=True)
        counts = np.array([count for count, _ in found])
        values = np.array([value for _, value in found])
        if values.ndim == 2:  # (colours, 3)
            values = values @ _CHANNEL_WEIGHTS
        order = values.argsort()
        return values[order], counts[order]

    def find_soft_edges(self, solid_colors: Collection[int] = ()) -> MaskSummary:
        """Corrects `solid_counts`. That takes time, so it is skipped if all the colours are known to be solid."""
        colors = self.summary.colors
        if len(colors) > _MAX_PLAIN_VALUES or not all(color in solid_colors for color in colors.tolist()):
            self.summary.solid_counts = _count_solid(self.read_pixels(), self.summary.values)
        return self.summary

    def replace_values(self, new_values: np.ndarray) -> np.ndarray:
        """(height, width), with one new value for each of the summary's."""
        _, indices, lengths = _encode_runs(self.read_pixels())
        return np.repeat(new_values[indices], lengths).reshape(self.summary.shape)


def _open_plain(source: Any) -> Image.Image | None:
    """In the mode RGB, L or P. None for an array, or for ids of more than 8 bits."""
    if not isinstance(source, dict | Image.Image):
        return None
    image = open_image(source)
    if image.mode not in ("RGBA", "LA"):
        return image if image.mode in ("RGB", "L", "P") else None
    alpha = image.getchannel("A")
    opaque = image.convert("RGB")
    if alpha.getextrema()[0] == 255:
        return opaque
    if opaque.getcolors(1):  # one colour, drawn on a transparent layer
        return alpha
    return Image.composite(opaque, Image.new("RGB", image.size), alpha.point(lambda value: 255 if value else 0))


def are_ids(values: Sequence[str] | None) -> bool:
    return all(value in (str(index), UNUSED) for index, value in enumerate(values or ()))


def _look_up(mask: MaskSummary, values: Sequence[str]) -> np.ndarray:
    """The class of each of the mask's values, or -1."""
    if values[0].startswith("#"):
        table = unpack_colors([int(value[1:], 16) for value in values])  # (classes, 3)
        distances = np.stack([np.abs(unpack_colors(mask.colors) - color).max(-1) for color in table], -1)
        tolerance = _JPEG_NOISE if mask.is_lossy else 0
        return np.where(distances.min(-1) <= tolerance, distances.argmin(-1), -1)
    if list(values) == BLACK_AND_WHITE and not mask.is_lossy and mask.values.max() < 32:
        return np.where(mask.values < 2, mask.values, -1)  # the same two classes, as ids
    ids = np.full(len(mask.values), -1)
    for index, value in enumerate(values):
        if value != UNUSED:
            low, _, high = value.partition("-")
            ids[(mask.values >= int(low)) & (mask.values <= int(high or low))] = index
    return ids


def identify_classes(mask: MaskSummary, values: Sequence[str] | None, num_classes: int, ignored: int) -> np.ndarray:
    """The class id of each of the mask's values. What lies only on soft edges between classes is unlabelled."""
    by_color = bool(values and values[0].startswith("#"))
    if mask.is_color and not by_color:
        raise InputError(f"{mask.name} holds colours, but the classes are told by numbers")
    if values is None or are_ids(values):
        strays = mask.values[(mask.values != ignored) & ((mask.values < 0) | (mask.values >= num_classes))]
        if len(strays):
            raise InputError(f"{mask.name} holds the id {strays[0]}, but there are {num_classes} classes")
        return mask.values
    ids = _look_up(mask, values)
    is_unlabelled = mask.colors == 0 if by_color else mask.values == ignored
    is_stray = (ids < 0) & ~is_unlabelled & (mask.solid_counts > 0)
    if is_stray.any() and not mask.is_lossy:
        stray = mask.describe(int(is_stray.argmax()))
        raise InputError(f"{mask.name} holds {stray}, which is none of the classes' {', '.join(values[:8])}")
    return np.where(ids < 0, ignored, ids)


def read_class_ids(source: Any, values: Sequence[str] | None, num_classes: int, ignored: int = UNLABELLED_ID) -> Tensor:
    """(height, width)."""
    mask = DecodedMask(source)
    try:
        ids = identify_classes(mask.summary, values, num_classes, ignored)
    except InputError:  # unless the unknown values are blends
        ids = identify_classes(mask.find_soft_edges(), values, num_classes, ignored)
    return torch.from_numpy(mask.replace_values(ids))


def check_mask_size(name: str, shape: Sequence[int], image_shape: Sequence[int]) -> None:
    if tuple(shape) != tuple(image_shape):
        message = f"{name} has the size {tuple(shape)}, but its image has {tuple(image_shape)}"
        if tuple(shape)[::-1] == tuple(image_shape):
            message += ": it was drawn before the image's EXIF rotation, so turn it as the image is shown"
        raise InputError(message)


def read_region(file: Path) -> np.ndarray:
    """(height, width) of booleans: the pixels of a black-and-white mask that are not black."""
    mask = DecodedMask(file)
    return mask.read_pixels() > (127 if mask.summary.is_lossy else 0)


def _sample(files: Sequence[Path], count: int) -> Iterator[DecodedMask]:
    for file in files[:: 1 + len(files) // count]:
        with suppress(InputError):  # a bad file is reported where it is used
            yield DecodedMask(file)


def look_like_masks(files: Sequence[Path]) -> bool:
    """Whether each of a few has few values or flat regions. This only picks the commands that a refusal shows."""
    summaries = [mask.find_soft_edges() for mask in _sample(files, 8)]
    are_flat = [
        len(each.values) <= _MAX_PLAIN_VALUES or 2 * each.solid_counts.sum() > each.counts.sum() for each in summaries
    ]
    return bool(are_flat) and all(are_flat)


def count_instances(files: Sequence[Path]) -> set[int]:
    """The numbers of objects in a sample of masks, if each counts from 1 without a gap. Masks of classes skip ids."""
    counts = set()
    for mask in _sample(files, 40):
        ids = sorted(set(mask.summary.values.tolist()) - {0})
        if ids != list(range(1, len(ids) + 1)):
            return set()
        counts.add(len(ids))
    return counts - {0}


def find_instance_boxes(file: Path) -> tuple[list[list[int]], tuple[int, int]]:
    """The xyxy box of each value but 0, and the mask's width and height. In black and white, each region is one."""
    mask = DecodedMask(file)
    values = mask.summary.values
    if mask.summary.is_lossy or set(values.tolist()) <= {0, 255}:
        objects, _ = ndimage.label(mask.read_pixels() > 127, np.ones((3, 3)))
    else:
        is_object = (values != 0) & (values != UNLABELLED_ID)
        objects = mask.replace_values(is_object * np.arange(1, len(values) + 1))
    regions = filter(None, ndimage.find_objects(objects))
    height, width = objects.shape
    return [[columns.start, rows.start, columns.stop, rows.stop] for rows, columns in regions], (width, height)
