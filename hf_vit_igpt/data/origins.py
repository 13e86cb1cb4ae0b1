"""Where each image is in the user's data, so that a report can lead to its file."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
from datasets import Dataset, DatasetDict

from .rows import without_decoding
from .sources.found import LoadedData

ORIGIN = "origin"  # a column, which stays with a row through any later split


@dataclass(frozen=True, kw_only=True)
class Origin:
    split: str | None  # of the data as it was given, and not of a run that holds some training images out
    file: str  # the path from the data's folder, or else the row of that split
    path: str | None  # as the image was opened

    def __str__(self) -> str:
        return self.file if self.split is None else f"{self.split}: {self.file}"


def _paths(dataset: Dataset) -> list[str | None]:
    batches = without_decoding(dataset.select_columns("image")).iter(256)
    return [image.get("path") if isinstance(image, dict) else None for batch in batches for image in batch["image"]]


def _with_origin(dataset: Dataset, split: str, root: Path | None) -> Dataset:
    files: list[str | None] = [None] * len(dataset)
    if root is not None:
        paths = [Path(path or "") for path in _paths(dataset)]
        files = [(path.relative_to(root) if path.is_relative_to(root) else path).as_posix() for path in paths]
    fields = [pa.repeat(split, len(dataset)), pa.array(np.arange(len(dataset))), pa.array(files, pa.string())]
    if ORIGIN in dataset.features:
        dataset = dataset.remove_columns(ORIGIN)
    return dataset.add_column(ORIGIN, pa.StructArray.from_arrays(fields, ["split", "row", "file"]))


def with_origins(data: LoadedData) -> DatasetDict:
    """The data's splits. Those that are stored get the column that `image_origins` reads."""
    root = data.folder.root.absolute() if data.folder else None
    splits = DatasetDict(data.splits)
    for name, split in data.splits.items():
        if isinstance(split, Dataset):
            splits[name] = _with_origin(split, name, root)
    return splits


def image_origins(dataset: Dataset, rows: Sequence[int]) -> list[Origin]:
    if not len(rows):
        return []
    selected = dataset.select(list(rows))
    if isinstance(dataset.features.get(ORIGIN), dict):
        recorded = selected[ORIGIN][:]
    else:
        recorded = [{"split": None, "row": row, "file": None} for row in rows]
    origins = []
    for record, path in zip(recorded, _paths(selected), strict=True):
        row_name = f"row {record['row']}" if path is None else f"{path} (row {record['row']})"
        origins.append(Origin(split=record["split"], file=record["file"] or row_name, path=path))
    return origins
