"""A report as one HTML file that needs no other. All text in it stays text."""

import base64
import io
from collections.abc import Sequence
from importlib.resources import files
from typing import Any, NamedTuple

from jinja2 import Environment
from PIL import Image

from ..outputs.files import Content

THUMBNAIL_SIDE = 160


class Tile(NamedTuple):
    image: Image.Image
    caption: str = ""


class Section(NamedTuple):
    title: str
    lines: Sequence[str] = ()
    code: str = ""
    table: Sequence[Sequence[Any]] = ()  # the header first
    plots: Sequence[Image.Image] = ()
    strips: Sequence[tuple[str, Sequence[Tile]]] = ()  # rows of thumbnails, each with its heading


class Report(NamedTuple):
    """What explains a score: files by name, and sections for the page."""

    files: dict[str, Content]
    sections: list[Section]


def thumbnail(image: Image.Image, side: int = THUMBNAIL_SIDE) -> Image.Image:
    zoom = side / max(image.size)
    method = Image.Resampling.NEAREST if zoom > 2 else Image.Resampling.LANCZOS
    return image.convert("RGB").resize([max(1, round(each * zoom)) for each in image.size], method)


def to_base64(image: Image.Image, kind: str = "png") -> str:
    image.save(file := io.BytesIO(), kind, quality=85)
    return base64.b64encode(file.getvalue()).decode()


def _address(image: Image.Image, kind: str) -> str:
    return f"data:image/{kind};base64,{to_base64(image.convert('RGB'), kind)}"


def page(title: str, sections: Sequence[Section]) -> str:
    """Sections that hold nothing are left out."""
    template = Environment(autoescape=True).from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    return template.render(title=title, sections=[each for each in sections if any(each[1:])], address=_address)
