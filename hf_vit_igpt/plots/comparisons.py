"""The truth beside the prediction, for the images on which a model does worst."""

from collections.abc import Sequence
from typing import NamedTuple

from PIL import Image, ImageDraw

from .page import Section, Tile
from .text import Caption, shorten

NUM_WORST_IMAGES = 8
PANEL_SIDE = 540  # two panels fill the width of a report's page

_GAP = 8
_FONT_SIZE = 14
_LINE_HEIGHT = 22
_MAX_NAME_LENGTH = 100


class Comparison(NamedTuple):
    """`truth` and `prediction` are drawings of one image, at its `panel_size`."""

    name: str  # the image's path
    remark: str  # its score, or what went wrong
    truth: Image.Image
    prediction: Image.Image


def panel_size(size: tuple[int, int]) -> tuple[int, int]:
    """The (width, height) at which an image is shown. Resize first and then draw, so that lines and text stay sharp."""
    zoom = PANEL_SIDE / max(size)
    return max(1, round(size[0] * zoom)), max(1, round(size[1] * zoom))


def comparison_section(
    comparisons: Sequence[Comparison], lines: Sequence[str] = (), legend: Image.Image | None = None
) -> Section:
    """The comparisons as a section of a report's page."""
    strips = []
    for comparison in comparisons:
        panels = [Tile(comparison.truth, "truth"), Tile(comparison.prediction, "prediction")]
        strips.append((f"{comparison.name}: {comparison.remark}", panels))
    return Section("The worst images", lines, plots=[legend] if legend else [], strips=strips)


def comparison_sheet(comparisons: Sequence[Comparison], legend: Image.Image | None = None) -> Image.Image:
    """The comparisons as one image, with a row for each."""
    rows = [_draw_row(comparison) for comparison in comparisons]
    if legend is not None:
        rows.insert(0, legend)
    height = _GAP + sum(row.height + _GAP for row in rows)
    sheet = Image.new("RGB", (2 * PANEL_SIDE + 3 * _GAP, height), "white")
    top = _GAP
    for row in rows:
        sheet.paste(row, (_GAP, top))
        top += row.height + _GAP
    return sheet


def _draw_row(comparison: Comparison) -> Image.Image:
    panels_top = 2 * _LINE_HEIGHT
    row = Image.new("RGB", (2 * PANEL_SIDE + _GAP, panels_top + comparison.truth.height), "white")
    pen = ImageDraw.Draw(row)
    name = comparison.name
    if len(name) > _MAX_NAME_LENGTH:  # the end of a path says the most
        name = "…" + name[1 - _MAX_NAME_LENGTH :]
    Caption(shorten(name, _MAX_NAME_LENGTH), _FONT_SIZE).draw(pen, 0, 0, "black")
    prediction_title = shorten(f"prediction: {comparison.remark}", 72)
    panels = [(0, "truth", comparison.truth), (PANEL_SIDE + _GAP, prediction_title, comparison.prediction)]
    for left, title, panel in panels:
        Caption(title, _FONT_SIZE).draw(pen, left, _LINE_HEIGHT, "dimgrey")
        row.paste(panel, (left, panels_top))
    return row
