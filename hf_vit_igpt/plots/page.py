"""A report as one self-contained HTML file, in which all text is escaped."""

import base64
import io
from collections.abc import Iterable, Sequence
from importlib.resources import files
from typing import Any, NamedTuple

from jinja2 import Environment
from PIL import Image

from ..console import format_number
from ..models.images import over_white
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
    num_text_columns: int = 1  # the first columns of the table, which are aligned to the left

    @property
    def is_empty(self) -> bool:
        return not any((self.lines, self.code, self.table, self.plots, self.strips))


class Report(NamedTuple):
    """The tables and plots that explain a score: files by name, and sections for the page."""

    files: dict[str, Content]
    sections: list[Section]

    def about(self, subject: str) -> "Report":
        """With the subject, such as a split, in each section's title."""
        return Report(self.files, [each._replace(title=f"{each.title} ({subject})") for each in self.sections])


def join_reports(parts: Iterable[Report]) -> Report:
    joined = Report({}, [])
    for part in parts:
        joined.files.update(part.files)
        joined.sections.extend(part.sections)
    return joined


def format_cell(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return format_number(value)
    return f"{value:,}" if isinstance(value, int) else str(value)


def thumbnail(image: Image.Image, side: int = THUMBNAIL_SIDE) -> Image.Image:
    zoom = side / max(image.size)
    method = Image.Resampling.NEAREST if zoom > 2 else Image.Resampling.LANCZOS
    return over_white(image).resize([max(1, round(each * zoom)) for each in image.size], method)


def to_base64(image: Image.Image, kind: str = "png") -> str:
    file = io.BytesIO()
    image.save(file, kind, quality=85)
    return base64.b64encode(file.getvalue()).decode()


def _data_url(image: Image.Image, kind: str) -> str:
    return f"data:image/{kind};base64,{to_base64(over_white(image), kind)}"


def render_html(title: str, sections: Sequence[Section]) -> str:
    """Empty sections are left out."""
    source = files(__package__).joinpath("page.html").read_text("utf-8")
    template = Environment(autoescape=True).from_string(source)
    shown = [section for section in sections if not section.is_empty]
    return template.render(title=title, sections=shown, data_url=_data_url)
