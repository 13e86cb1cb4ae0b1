"""The part of a report that lists images, such as a model's mistakes, and leads to their files."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from datasets import Dataset
from PIL import Image

from ...data.origins import image_origins
from ...data.rows import download_if_remote, without_decoding
from ...models.images import read_image, to_pil
from ...outputs.tables import format_csv
from ...plots.comparisons import PANEL_SIDE
from ...plots.page import Report, Section, Tile, format_cell, thumbnail

MAX_TILES = 24
_MAX_ROWS_ON_PAGE = 1000


def read_row_image(dataset: Dataset, row: int) -> Image.Image:
    """At no more than the size at which a report shows an image, since it holds dozens at once."""
    record = without_decoding(dataset.select_columns("image"))[row]["image"]
    image = to_pil(read_image(download_if_remote(record), min_side=PANEL_SIDE))
    image.thumbnail((PANEL_SIDE, PANEL_SIDE), Image.Resampling.LANCZOS)
    return image


def report_images(
    title: str,
    summary: str,
    dataset: Dataset,
    rows: Sequence[int],
    details: Sequence[Mapping[str, Any]],
    table_name: str = "mistakes.csv",
    draw: Callable[[int], Image.Image] | None = None,
    shown_rows: Sequence[int] | None = None,
    caption: Callable[[int], str] | None = None,
) -> Report:
    """A CSV file with every one of `rows`, and a section with thumbnails of the first few and a table.

    Args:
        title: Of the section.
        summary: Its first sentences.
        dataset: Has the rows.
        rows: The most important come first.
        details: For each of `rows`, its columns beside the split and the file.
        table_name: Of the CSV file.
        draw: Gives a row's thumbnail, in its final size. By default it is the image itself.
        shown_rows: Those of `rows` that get a thumbnail, if not simply the first.
        caption: Gives the text under a row's thumbnail and its file. By default it is all of the row's details.
    """
    origins = image_origins(dataset, rows)
    records = [{"split": each.split, "file": each.file, **own} for each, own in zip(origins, details, strict=True)]
    columns = list(records[0]) if records else ["split", "file"]
    files = {table_name: format_csv(records, columns)}
    if not records:
        return Report({**files}, [Section(title, [summary])])

    position_of_row = {row: position for position, row in enumerate(rows)}
    tiles = []
    for row in (rows if shown_rows is None else shown_rows)[:MAX_TILES]:
        position = position_of_row[row]
        lines = [f"{name}: {format_cell(value)}" for name, value in details[position].items()]
        if caption is not None:
            lines = [caption(row)]
        image = thumbnail(read_row_image(dataset, row)) if draw is None else draw(row)
        tiles.append(Tile(image, "\n".join([str(origins[position]), *lines])))

    listed = records[:_MAX_ROWS_ON_PAGE]
    table = [columns, *([format_cell(record[name]) for name in columns] for record in listed)]
    extent = f"{table_name} lists all {len(records):,}."
    if len(listed) < len(records):
        extent += f" The table here has the first {len(listed):,}."
    if 0 < len(tiles) < len(records):
        extent += f" The thumbnails show {len(tiles):,} of them."
    section = Section(title, [f"{summary} {extent}"], table=table, strips=[("", tiles)], num_text_columns=2)
    return Report({**files}, [section])
