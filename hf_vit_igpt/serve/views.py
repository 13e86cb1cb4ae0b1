"""The page's parts as HTML. Users' text is escaped."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader
from PIL import Image

from ..models.images import over_white
from ..plots.page import to_base64
from ..tasks.base.results import View

STYLE = Path(__file__).with_name("page.css")
_MAX_SHOWN_SIDE = 1280
_MAX_PNG_SIDE = 512  # a larger image is shown as JPEG, which is a tenth of the size


@dataclass(frozen=True, kw_only=True)
class Download:
    name: str
    url: str


@dataclass(frozen=True, kw_only=True)
class Card:
    """One result on the page."""

    title: str
    view: View
    numbers: Mapping[str, float] = field(default_factory=dict)
    downloads: Sequence[Download] = ()


def problem_card(title: str, problem: object) -> Card:
    return Card(title=title, view=View(warning=str(problem)))


def image_url(image: Image.Image) -> str:
    """A data URL of the image, at no more than a screen's size."""
    if max(image.size) <= _MAX_PNG_SIDE:
        return f"data:image/png;base64,{to_base64(image)}"
    shown = over_white(image)
    shown.thumbnail((_MAX_SHOWN_SIDE, _MAX_SHOWN_SIDE))
    return f"data:image/jpeg;base64,{to_base64(shown, 'jpeg')}"


def render_heading(name: str, purpose: str | None, classes: Sequence[str], score: str | None) -> str:
    return _escape_for_gradio(_macros().heading(name, purpose, classes, score))


def render_picker(label: str, accepted: str, paints: bool) -> str:
    return _escape_for_gradio(_macros().picker(label, accepted, paints))


def render_cards(cards: Sequence[Card], table: Download | None = None) -> str:
    return _escape_for_gradio(_macros().cards(cards, table))


@cache
def _macros() -> Any:
    templates = Environment(loader=FileSystemLoader(Path(__file__).parent), autoescape=True)
    templates.filters["image_url"] = image_url
    return templates.get_template("views.html").module


def _escape_for_gradio(html: str) -> str:
    """Gradio reads HTML as a template of its own, in which these characters would start code."""
    return str(html).translate({ord(character): f"&#{ord(character)};" for character in "${}`\\"})
