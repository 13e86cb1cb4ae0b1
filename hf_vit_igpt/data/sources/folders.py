"""A folder of images, as the datasets that its layout gives."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from datasets import Dataset, Image

from ...models.errors import InputError
from ...models.image_files import allow_heif
from ..columns import IMAGE_COLUMNS
from ..folders.choice import choose_reading
from ..folders.folder import Folder, LayoutError
from ..folders.reading import Reading
from ..folders.refusals import explain_refusal
from ..layouts.layout import Rows
from ..objects import Annotation, with_objects
from ..options import ReadOptions
from ..shapes import paint_mask
from .found import LoadedData

logger = logging.getLogger(__name__)


def _list_examples(rows: Rows) -> Iterator[dict[str, Any]]:
    """A clean image with several inputs gives an example for each."""
    for image, row in rows.items():
        if isinstance(row.get("degraded"), list):
            yield from (row | {"image": image, "degraded": file} for file in row["degraded"])
        else:
            yield row | {"image": image}


def _to_dataset(rows: Rows) -> Dataset:
    examples = list(_list_examples(rows))
    columns: dict[str, list[Any]] = {}
    for name in dict.fromkeys(["image", *(name for example in examples for name in example)]):
        cells = [example.get(name) for example in examples]
        if any(isinstance(cell, list) for cell in cells):
            cells = [[cell] if isinstance(cell, str) else cell for cell in cells]
        if any(cell is not None for cell in cells) and not isinstance(cells[0], Annotation):
            columns[name] = cells
    image_columns = [name for name in columns if name in IMAGE_COLUMNS]
    image_columns = [name for name in image_columns if any(isinstance(cell, Path | dict) for cell in columns[name])]
    for name in image_columns:
        columns[name] = [str(cell.absolute()) if isinstance(cell, Path) else cell for cell in columns[name]]
    dataset = Dataset.from_dict(columns)
    for name in image_columns:
        dataset = dataset.cast_column(name, Image())
    return dataset


def _paint_masks(reading: Reading, defects: list[str]) -> None:
    """Replaces each annotation in the column `mask` with its mask."""
    names = reading.match.label_map.names if reading.match.label_map else {}
    ids = {name: index for index, name in enumerate(names.values())}
    for rows in reading.splits.values():
        for image, row in list(rows.items()):
            if isinstance(row.get("mask"), Annotation):
                try:
                    row["mask"] = paint_mask(image, row["mask"], ids, reading.match.box_format.startswith("relative"))
                except InputError as error:
                    defects.append(str(error))
                    del rows[image]


def read_folder(source: object, root: Path, files: list[Path], options: ReadOptions) -> LoadedData:
    """`source` is what the user called the folder."""
    try:
        folder = Folder(root, files, options)
        if any(file.suffix.lower() in (".heic", ".heif") for file in folder.images):
            allow_heif()  # for `datasets`, which opens files itself
        reading = choose_reading(folder)
    except LayoutError as error:
        raise explain_refusal(error, source, root, files, options) from None
    match = reading.match
    for warning in dict.fromkeys([*folder.warnings, *match.warnings]):
        logger.warning(warning)

    defects = list(match.defects)
    _paint_masks(reading, defects)
    splits = {name: _to_dataset(rows) for name, rows in reading.splits.items() if rows}
    annotations: dict[str, list[Any]] = {
        name: [row.get("objects") for row in reading.splits[name].values()] for name in splits
    }
    annotated = {name: (splits[name], cells) for name, cells in annotations.items() if isinstance(cells[0], Annotation)}
    if annotated:
        splits |= with_objects(annotated, match.box_format, match.classes, defects, logger.warning)
    splits = {name: split for name, split in splits.items() if len(split)}
    return LoadedData(splits, reading.layout.name, match.why, match.label_map, folder, defects)
