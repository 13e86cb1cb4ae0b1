"""Detected objects drawn on their photo."""

from collections.abc import Sequence
from typing import Any

from matplotlib.font_manager import findfont
from PIL import Image, ImageDraw, ImageFont

from .figure import shortened
from .masks import class_colors


def draw_boxes(photo: Image.Image, objects: Sequence[dict[str, Any]], names: Sequence[str]) -> Image.Image:
    """`objects` have a `label`, a `score` and a `box`, the surest first."""
    sheet, colors = photo.convert("RGB"), dict(zip(names, class_colors(len(names)).tolist(), strict=True))
    pen, stroke = ImageDraw.Draw(sheet), max(1, round(max(photo.size) / 320))
    font = ImageFont.truetype(findfont("DejaVu Sans"), max(10, max(photo.size) // 52))
    for found in objects:
        pen.rectangle(found["box"], outline=tuple(colors[found["label"]]), width=stroke)
    for found in reversed(objects):  # captions cover outlines, and the surest lies on top
        caption, color = f"{shortened(found['label'], 24)} {found['score']:.2f}", colors[found["label"]]
        *_, width, height = pen.textbbox((2, 2), caption, font)
        left, top = max(0, min(found["box"][0], photo.width - width)), max(0, found["box"][1] - height)
        pen.rectangle((left, top, left + width + 1, top + height), fill=tuple(color))
        pen.text((left + 1, top), caption, "black" if color[0] + 2 * color[1] > 400 else "white", font)
    return sheet
