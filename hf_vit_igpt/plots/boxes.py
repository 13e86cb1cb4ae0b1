"""Detected objects drawn on their photo."""

from collections.abc import Sequence
from typing import Any

from PIL import Image, ImageDraw

from .masks import class_colors
from .text import Caption, shorten

Color = tuple[int, int, int]

# From Okabe and Ito's palette, whose colours stay apart for colour-blind readers.
_KIND_COLORS: dict[str, Color] = {
    "correct": (0, 158, 115),
    "missed": (0, 114, 178),
    "spurious": (213, 94, 0),
    "misplaced": (240, 228, 66),
    "misclassified": (204, 121, 167),
    "ignored": (160, 160, 160),
}
_MAX_CAPTIONS = 30  # more would hide the photo
_LEGEND_FONT_SIZE = 14
_LEGEND_GAP = 8


def draw_boxes(photo: Image.Image, objects: Sequence[dict[str, Any]], names: Sequence[str]) -> Image.Image:
    """`objects` have a `label`, a `box` and perhaps a `score`, and come with the highest score first."""
    colors = dict(zip(names, class_colors(len(names)).tolist(), strict=True))
    return _draw(photo, [found | {"color": tuple(colors[found["label"]])} for found in objects], len(objects))


def draw_matched_boxes(photo: Image.Image, objects: Sequence[dict[str, Any]]) -> Image.Image:
    """As `draw_boxes`, in the colour of each object's `kind`. The errors lie on top, and get the captions first."""
    errors = [found for found in objects if found["kind"] != "correct"]
    correct = [found for found in objects if found["kind"] == "correct"]
    colored = [found | {"color": _KIND_COLORS[found["kind"]]} for found in errors + correct]
    num_captions = len(objects) if len(objects) <= _MAX_CAPTIONS else min(len(errors), _MAX_CAPTIONS)
    return _draw(photo, colored, num_captions)


def draw_match_legend() -> Image.Image:
    captions = {kind: Caption(kind, _LEGEND_FONT_SIZE) for kind in _KIND_COLORS}
    widths = [int(caption.width) + 2 * _LEGEND_GAP for caption in captions.values()]
    legend = Image.new("RGB", (sum(widths), 2 * _LEGEND_FONT_SIZE), "white")
    pen = ImageDraw.Draw(legend)
    left = 0
    for (kind, caption), width in zip(captions.items(), widths, strict=True):
        _draw_caption(pen, caption, left, _LEGEND_GAP / 2, _KIND_COLORS[kind])
        left += width
    return legend


def _draw(photo: Image.Image, objects: Sequence[dict[str, Any]], num_captions: int) -> Image.Image:
    canvas = photo.convert("RGB")
    pen = ImageDraw.Draw(canvas)
    line_width = max(1, round(max(photo.size) / 320))
    font_size = max(10, max(photo.size) // 52)
    for found in reversed(objects):
        pen.rectangle(found["box"], outline=found["color"], width=line_width)
    # Captions are drawn after all the outlines, and the first object's last, so that it lies on top.
    for found in reversed(objects[:num_captions]):
        text = shorten(found["label"], 24)
        if "score" in found:
            text += f" {found['score']:.2f}"
        caption = Caption(text, font_size)
        left = max(0, min(found["box"][0], photo.width - caption.width - 2))
        top = max(0, found["box"][1] - caption.height)
        _draw_caption(pen, caption, left, top, found["color"])
    return canvas


def _draw_caption(pen: ImageDraw.ImageDraw, caption: Caption, left: float, top: float, color: Color) -> None:
    pen.rectangle((left, top, left + caption.width + 2, top + caption.height), fill=color)
    red, green, _ = color
    is_light = red + 2 * green > 400
    caption.draw(pen, left + 1, top, "black" if is_light else "white")
