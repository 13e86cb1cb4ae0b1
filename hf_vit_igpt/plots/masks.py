"""Segmentation masks as files and as overlays."""

from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from PIL import Image, ImageDraw

from .text import Caption, shorten

_TAB20 = np.array(colormaps["tab20"].colors)  # type: ignore[attr-defined]
_DISTINCT = (np.concatenate([_TAB20[::2], _TAB20[1::2]]) * 255).astype(np.uint8)  # the ten strong hues first


def class_colors(num_classes: int) -> np.ndarray:
    others = np.random.default_rng(0).integers(32, 256, (num_classes, 3), dtype=np.uint8)
    return np.concatenate([_DISTINCT, others])[:num_classes]


def mask_image(ids: np.ndarray, num_classes: int) -> Image.Image:
    """Pixel values are the class ids. A palette makes them visible; past 256 classes the file has 16 bits."""
    if num_classes > 256:
        return Image.fromarray(ids.astype(np.uint16))
    image = Image.fromarray(ids.astype(np.uint8))
    image.putpalette(class_colors(256).tobytes())
    return image


def overlay(photo: Image.Image, ids: np.ndarray, names: Sequence[str]) -> Image.Image:
    """The photo tinted by class, with a legend to its right."""
    colors, present = class_colors(len(names)), np.unique(ids)
    tinted = Image.blend(photo.convert("RGB"), Image.fromarray(colors[ids]), 0.55)
    line = max(16, photo.height // 24)
    captions = {index: Caption(shorten(names[index], 40), line * 0.7) for index in present}
    legend_width = 2 * line + int(max(caption.width for caption in captions.values()))
    sheet = Image.new("RGB", (photo.width + legend_width, max(photo.height, line * (len(present) + 1))), "white")
    sheet.paste(tinted)
    pen = ImageDraw.Draw(sheet)
    for row, index in enumerate(present):
        left, top = photo.width + line // 2, line // 2 + row * line
        pen.rectangle((left, top, left + line * 0.7, top + line * 0.7), fill=tuple(colors[index]))
        captions[index].draw(pen, left + line, top - line * 0.08, "black")
    return sheet
