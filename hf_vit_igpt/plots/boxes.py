"""Detected objects drawn on their photo."""

from collections.abc import Sequence
from typing import Any

from PIL import Image, ImageDraw

from .masks import class_colors
from .text import Caption, shorten


def draw_boxes(photo: Image.Image, objects: Sequence[dict[str, Any]], names: Sequence[str]) -> Image.Image:
    """`objects` have a `label`, a `box` and perhaps a `score`, and come with the highest score first."""
    colors = dict(zip(names, class_colors(len(names)).tolist(), strict=True))
    canvas = photo.convert("RGB")
    pen = ImageDraw.Draw(canvas)
    line_width = max(1, round(max(photo.size) / 320))
    font_size = max(10, max(photo.size) // 52)
    for found in objects:
        pen.rectangle(found["box"], outline=tuple(colors[found["label"]]), width=line_width)
    # Captions are drawn after all the outlines, and the one with the highest score last, so that it lies on top.
    for found in reversed(objects):
        text = shorten(found["label"], 24)
        if "score" in found:
            text += f" {found['score']:.2f}"
        caption = Caption(text, font_size)
        width = caption.width + 2
        left = max(0, min(found["box"][0], photo.width - width))
        top = max(0, found["box"][1] - caption.height)
        red, green, blue = colors[found["label"]]
        pen.rectangle((left, top, left + width, top + caption.height), fill=(red, green, blue))
        is_light = red + 2 * green > 400
        caption.draw(pen, left + 1, top, "black" if is_light else "white")
    return canvas
