"""Detected objects drawn on their photo."""

from collections.abc import Sequence
from typing import Any

from PIL import Image, ImageDraw

from .masks import class_colors
from .text import Caption, shorten


def draw_boxes(photo: Image.Image, objects: Sequence[dict[str, Any]], names: Sequence[str]) -> Image.Image:
    """`objects` have a `label`, a `box` and perhaps a `score`, the surest first."""
    sheet, colors = photo.convert("RGB"), dict(zip(names, class_colors(len(names)).tolist(), strict=True))
    pen, stroke = ImageDraw.Draw(sheet), max(1, round(max(photo.size) / 320))
    for found in objects:
        pen.rectangle(found["box"], outline=tuple(colors[found["label"]]), width=stroke)
    for found in reversed(objects):  # captions cover outlines, and the surest lies on top
        score = f" {found['score']:.2f}" if "score" in found else ""
        caption = Caption(shorten(found["label"], 24) + score, max(10, max(photo.size) // 52))
        color, width, height = colors[found["label"]], caption.width + 2, caption.height
        left, top = max(0, min(found["box"][0], photo.width - width)), max(0, found["box"][1] - height)
        pen.rectangle((left, top, left + width, top + height), fill=tuple(color))
        caption.draw(pen, left + 1, top, "black" if color[0] + 2 * color[1] > 400 else "white")
    return sheet
