"""Segmentation masks as files and as overlays."""

from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.font_manager import findfont
from PIL import Image, ImageDraw, ImageFont

_TAB20 = np.array(colormaps["tab20"].colors)  # type: ignore[attr-defined]
_DISTINCT = (np.concatenate([_TAB20[::2], _TAB20[1::2]]) * 255).astype(np.uint8)  # the ten strong hues first


def class_colors(num_classes: int) -> np.ndarray:
    others = np.random.default_rng(0).integers(32, 256, (num_classes, 3), dtype=np.uint8)
    return np.concatenate([_DISTINCT, others])[:num_classes]


def mask_picture(ids: np.ndarray, num_classes: int) -> Image.Image:
    """Pixel values are the class ids. A palette makes them visible; past 256 classes the file has 16 bits."""
    if num_classes > 256:
        return Image.fromarray(ids.astype(np.uint16))
    picture = Image.fromarray(ids.astype(np.uint8))
    picture.putpalette(class_colors(256).tobytes())
    return picture


def overlay(photo: Image.Image, ids: np.ndarray, names: Sequence[str]) -> Image.Image:
    """The photo tinted by class, with a legend to its right."""
    colors, present = class_colors(len(names)), np.unique(ids)
    tinted = Image.blend(photo.convert("RGB"), Image.fromarray(colors[ids]), 0.55)
    line = max(16, photo.height // 24)
    font = ImageFont.truetype(findfont("DejaVu Sans"), line * 0.7)
    legend_width = 2 * line + int(max(font.getlength(names[index]) for index in present))
    sheet = Image.new("RGB", (photo.width + legend_width, max(photo.height, line * (len(present) + 1))), "white")
    sheet.paste(tinted)
    pen = ImageDraw.Draw(sheet)
    for row, index in enumerate(present):
        left, top = photo.width + line // 2, line // 2 + row * line
        pen.rectangle((left, top, left + line * 0.7, top + line * 0.7), fill=tuple(colors[index]))
        pen.text((left + line, top - line * 0.08), names[index], "black", font)
    return sheet
