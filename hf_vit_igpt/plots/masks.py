"""Segmentation masks as files and as overlays."""

from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from PIL import Image, ImageDraw
from torch import Tensor

from ..models.images import to_pil
from .text import Caption, shorten

_OPACITY = 0.55
_PIXELS_PER_BAND = 1 << 18
_LEGEND_LINE_HEIGHT = 20

_TAB20 = np.array(colormaps["tab20"].colors)  # type: ignore[attr-defined]
# The ten strong hues come before their pale versions.
_DISTINCT_COLORS = (np.concatenate([_TAB20[::2], _TAB20[1::2]]) * 255).astype(np.uint8)
# Class 1 is often the only tinted one, and blue shows on tissue, skin and wood where orange does not.
_DISTINCT_COLORS[[0, 1]] = _DISTINCT_COLORS[[1, 0]]


def class_colors(num_classes: int) -> np.ndarray:
    """(classes, 3) bytes. A class has the same colour however many there are."""
    others = np.random.default_rng(0).integers(32, 256, (num_classes, 3), dtype=np.uint8)
    return np.concatenate([_DISTINCT_COLORS, others])[:num_classes]


def mask_image(ids: np.ndarray, num_classes: int) -> Image.Image:
    """Pixel values are the class ids. A palette makes them visible; past 256 classes the file has 16 bits."""
    if num_classes > 256:
        return Image.fromarray(ids.astype(np.uint16))
    image = Image.fromarray(ids.astype(np.uint8))
    image.putpalette(class_colors(256).tobytes())
    return image


def tint_by_class(photo: Image.Image, ids: np.ndarray, num_classes: int, background: int | None = None) -> Image.Image:
    """The photo under each pixel's class colour. The class `background` stays as it is."""
    photo = photo.convert("RGB")
    tinted = Image.blend(photo, Image.fromarray(class_colors(num_classes)[ids]), _OPACITY)
    if background is not None:
        tinted.paste(photo, mask=Image.fromarray(ids == background))
    return tinted


def count_pixels(ids: np.ndarray, num_classes: int) -> np.ndarray:
    """Each class's area. Counting a whole scan at once would copy it as 8 bytes a pixel."""
    areas = np.zeros(num_classes, np.int64)
    for rows in _row_bands(ids):
        areas += np.bincount(ids[rows].ravel(), minlength=num_classes)
    return areas


def _row_bands(ids: np.ndarray) -> list[slice]:
    height, width = ids.shape
    num_rows = max(1, _PIXELS_PER_BAND // width)
    return [slice(top, top + num_rows) for top in range(0, height, num_rows)]


def draw_overlay(pixels: Tensor, ids: np.ndarray, names: Sequence[str], background: int | None = None) -> Image.Image:
    """The image, (channels, height, width), tinted by class and with a legend to its right."""
    height, width = ids.shape
    shown = np.flatnonzero(count_pixels(ids, len(names))).tolist()
    line_height = max(16, min(height, width) // 32)
    legend = _Legend(names, shown, background, line_height)
    legend_width = line_height + max(legend.widths)
    legend_height = line_height * (len(shown) + 1)

    canvas = Image.new("RGB", (width + legend_width, max(height, legend_height)), "white")
    for rows in _row_bands(ids):  # so that a large scan is never copied whole
        canvas.paste(tint_by_class(to_pil(pixels[:, rows]), ids[rows], len(names), background), (0, rows.start))
    corners = [(width + line_height // 2, line_height // 2 + row * line_height) for row in range(len(shown))]
    legend.draw(canvas, corners)
    return canvas


def draw_legend(names: Sequence[str], shown: Sequence[int], background: int | None, width: int) -> Image.Image:
    """The colours and names of the `shown` classes, in as many lines of `width` pixels as they need."""
    legend = _Legend(names, shown, background, _LEGEND_LINE_HEIGHT)
    corners = []
    left = 0
    top = 2
    for entry_width in legend.widths:
        if left + entry_width > width:
            left = 0
            top += _LEGEND_LINE_HEIGHT
        corners.append((left, top))
        left += entry_width + _LEGEND_LINE_HEIGHT
    canvas = Image.new("RGB", (width, top + _LEGEND_LINE_HEIGHT), "white")
    legend.draw(canvas, corners)
    return canvas


class _Legend:
    """A square of colour and a name for each shown class. The background's square is empty."""

    def __init__(self, names: Sequence[str], shown: Sequence[int], background: int | None, line_height: int) -> None:
        colors = class_colors(len(names))
        self.line_height = line_height
        self.side = 0.7 * line_height
        self.fills = [None if class_id == background else tuple(colors[class_id]) for class_id in shown]
        self.captions = [Caption(shorten(names[class_id], 40), self.side) for class_id in shown]
        self.widths = [line_height + int(caption.width) for caption in self.captions]

    def draw(self, canvas: Image.Image, corners: Sequence[tuple[int, int]]) -> None:
        pen = ImageDraw.Draw(canvas)
        for (left, top), fill, caption in zip(corners, self.fills, self.captions, strict=True):
            pen.rectangle((left, top, left + self.side, top + self.side), fill=fill, outline=fill or "grey")
            caption.draw(pen, left + self.line_height, top - 0.08 * self.line_height, "black")
