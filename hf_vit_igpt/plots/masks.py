"""Segmentation masks as files and as overlays."""

from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from PIL import Image, ImageDraw

from .text import Caption, shorten

_TAB20 = np.array(colormaps["tab20"].colors)  # type: ignore[attr-defined]
# The ten strong hues come before their pale versions.
_DISTINCT_COLORS = (np.concatenate([_TAB20[::2], _TAB20[1::2]]) * 255).astype(np.uint8)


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


def tint_by_class(photo: Image.Image, ids: np.ndarray, num_classes: int) -> Image.Image:
    return Image.blend(photo.convert("RGB"), Image.fromarray(class_colors(num_classes)[ids]), 0.55)


def draw_overlay(photo: Image.Image, ids: np.ndarray, names: Sequence[str]) -> Image.Image:
    """The photo tinted by class, with a legend to its right."""
    colors = class_colors(len(names))
    line_height = max(16, photo.height // 24)
    font_size = 0.7 * line_height
    captions = {class_id: Caption(shorten(names[class_id], 40), font_size) for class_id in np.unique(ids)}
    legend_width = 2 * line_height + int(max(caption.width for caption in captions.values()))
    legend_height = line_height * (len(captions) + 1)

    canvas = Image.new("RGB", (photo.width + legend_width, max(photo.height, legend_height)), "white")
    canvas.paste(tint_by_class(photo, ids, len(names)))
    pen = ImageDraw.Draw(canvas)
    left = photo.width + line_height // 2
    for row, (class_id, caption) in enumerate(captions.items()):
        top = line_height // 2 + row * line_height
        pen.rectangle((left, top, left + font_size, top + font_size), fill=tuple(colors[class_id]))
        caption.draw(pen, left + line_height, top - 0.08 * line_height, "black")
    return canvas
