"""Results as HTML. Users' words are escaped, and images are in the page itself."""

import json
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from jinja2 import Environment, FileSystemLoader
from PIL import Image

from ..plots.page import to_base64
from ..tasks.base.results import View

_SHOWN_SIDE = 1280
STYLE = Path(__file__).with_name("page.css")


class Card(NamedTuple):
    title: str
    view: View
    record: dict[str, Any] | None = None
    files: dict[str, Image.Image] = {}


def _png(image: Image.Image, side: int | None = None) -> str:
    if side and max(image.size) > side:
        (image := image.copy()).thumbnail((side, side))
    return f"data:image/png;base64,{to_base64(image)}"


@cache
def _macros() -> Any:
    templates = Environment(loader=FileSystemLoader(Path(__file__).parent), autoescape=True)
    templates.filters.update(
        png=_png,
        shown=partial(_png, side=_SHOWN_SIDE),
        json=lambda record: f"data:application/json,{quote(json.dumps(record))}",
    )
    return templates.get_template("views.html").module


def _inert(html: str) -> str:
    """Gradio reads HTML as a template of its own, in which these characters would start code."""
    return str(html).translate({ord(mark): f"&#{ord(mark)};" for mark in "${}`\\"})


def cards(shown: Sequence[Card]) -> str:
    return _inert(_macros().cards(shown))


def heading(name: str, task: str | None, classes: list[str], score: str | None) -> str:
    return _inert(_macros().heading(name, task, classes, score))
