"""A folder of images, as the splits that its layout gives."""

import logging
from pathlib import Path
from typing import Any

from datasets import Dataset, Image

from ...models.errors import InputError
from ...models.images import allow_heif
from ..columns import IMAGE_COLUMNS
from ..evidence.folder import Folder
from ..evidence.tables import is_sidecar
from ..evidence.twins import twins_in
from ..layouts import choose_and_read
from ..layouts.layout import IMAGES, LABELS, Rows, warn_of_left_out
from ..objects import with_objects
from .found import LoadedData

logger = logging.getLogger(__name__)

# Files that describe a dataset. One with any other extension, or none, may be an image that lacks its own.
_DESCRIBING = (".csv", ".tsv", ".json", ".jsonl", ".parquet", ".txt", ".xml", ".yaml", ".yml", ".md", ".names")


def _dataset(rows: Rows, skipped: str | None) -> Dataset:
    content: dict[str, list[Any]] = {"image": list(rows)}
    for name in dict.fromkeys(name for row in rows.values() for name in row if name not in (skipped, "image")):
        cells = [row.get(name) for row in rows.values()]
        has_lists = any(isinstance(cell, list) for cell in cells)
        if any(cell is not None for cell in cells):
            content[name] = [[cell] if has_lists and isinstance(cell, str) else cell for cell in cells]
    pictured = [name for name in content if name in IMAGE_COLUMNS and isinstance(content[name][0], Path | dict)]
    for name in pictured:
        content[name] = [str(cell.absolute()) if isinstance(cell, Path) else cell for cell in content[name]]
    dataset = Dataset.from_dict(content)
    for name in pictured:
        dataset = dataset.cast_column(name, Image())
    return dataset


def read_folder(folder: Folder) -> LoadedData:
    if any(file.suffix.lower() in (".heic", ".heif") for file in folder.images):
        allow_heif()  # for `datasets`, which opens files itself
    choice, reading = choose_and_read(folder)
    if not (splits := {name: rows for name, rows in reading.splits.items() if rows}):
        raise InputError(f"no image of {folder.root} is left in any split")
    strays = [file for file in folder.others if file.suffix.lower() not in _DESCRIBING and not is_sidecar(folder, file)]
    warn_of_left_out("Files without an image's extension", strays)
    if choice.target in (LABELS, IMAGES):
        used = {cell for rows in splits.values() for image, row in rows.items() for cell in (image, row.get("mask"))}
        warn_of_left_out("Masks", sorted(twins_in(folder).mask_files - used))
    datasets = {name: _dataset(rows, reading.box_format and "objects") for name, rows in splits.items()}
    if reading.box_format:
        annotated = {name: (datasets[name], [row["objects"] for row in rows.values()]) for name, rows in splits.items()}
        datasets = with_objects(annotated, reading.box_format, reading.classes)
    return LoadedData(datasets, choice.layout.name, choice.fit.why, reading.label_map, folder)
