"""`metadata.csv` and `metadata.jsonl`: a row of columns for each image. Values stay text, as typed."""

import ast
import csv
import json
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..models.errors import InputError, NotFoundError
from .files import composed, read_text

logger = logging.getLogger(__name__)

METADATA_NAMES = ("metadata.csv", "metadata.jsonl")
_FILE_COLUMNS = ("file_name", "filename", "image_file_name", "image", "path", "file")
_LIST_ITEM = r"""'(?:[^'\\]|\\['\\])*'|"(?:[^"\\]|\\["\\]|\\u[0-9a-f]{4})*"|[0-9][0-9.]*+|[Tt]rue|[Ff]alse"""


def read_metadata(tables: list[Path], images: list[Path]) -> dict[Path, dict[str, Any]]:
    """The columns of each listed image, with its absolute path as `image`."""
    known = {composed(os.path.normpath(file)): file for file in images}
    rows: dict[Path, dict[str, Any]] = {}
    for table in tables:
        for line, row in _rows(table):
            spellings = {re.sub(r"[\s-]", "_", name): name for name in row}
            file_column = next((spellings[name] for name in _FILE_COLUMNS if name in spellings), None)
            if file_column is None:
                raise InputError(f"{table} needs a file_name column; line {line} has {', '.join(row)}")
            names = {"image": row.pop(file_column)}
            if "mask_file_name" in row:
                names["mask"] = row.pop("mask_file_name")
            files = {}
            for column, name in names.items():
                if name is None:
                    raise InputError(f"{table}, line {line}: the {column}'s file name is empty")
                file = known.get(composed(os.path.normpath(table.parent / str(name).replace("\\", "/"))))
                if file is None:
                    raise NotFoundError(f"{table}, line {line}: there is no image {name!r}")
                files[column] = file
            if files["image"] in rows:
                raise InputError(f"{table}, line {line}: {names['image']!r} is listed twice")
            rows[files["image"]] = row | {column: str(file.absolute()) for column, file in files.items()}
    if not rows:
        raise InputError(f"{tables[0]} has no rows; fill it in, or remove it")
    masks = {row.get("mask") for row in rows.values()}
    if unlisted := [file for file in images if file not in rows and str(file.absolute()) not in masks]:
        logger.warning(f"Images that no metadata row names were left out: {len(unlisted)}, such as {unlisted[0]}")
    return rows


def _rows(table: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    lines = read_text(table).split("\n")
    for line, row in _csv_rows(table, lines) if table.suffix.lower() == ".csv" else _json_rows(table, lines):
        yield line, {key.strip().lower(): _as_text(value) for key, value in row.items() if key.strip()}


def _csv_rows(table: Path, lines: list[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    lines = ["" if re.match(r"sep=.$", line) else line for line in lines]  # Excel's note of the delimiter
    delimiter = max(",;\t", key=next(filter(str.strip, lines), "").count)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    filled = (cells for cells in reader if "".join(cells).strip())
    header = next(filled, [])
    if twice := [name for name in filter(str.strip, header) if header.count(name) > 1]:
        raise InputError(f"{table} has two columns named {twice[0]!r}")
    for cells in filled:
        if "".join(cells[len(header) :]).strip():
            raise InputError(f"{table}, line {reader.line_num}: {len(cells)} cells under a header of {len(header)}")
        yield reader.line_num, {key: _list_or_text(cell) for key, cell in zip(header, cells, strict=False)}


def _list_or_text(cell: str) -> Any:
    """pandas writes a list as `['cat', 'dog']`, and a NumPy array the same without commas."""
    if not re.fullmatch(rf"\[(?:\s*+(?:{_LIST_ITEM})\s*+,?)*+\s*\]", cell.strip()):
        return cell
    items = re.findall(_LIST_ITEM, cell)
    return [ast.literal_eval(item) if item[0] in "'\"" else item.lower() for item in items]


def _json_rows(table: Path, lines: list[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(lines, start=1):
        if line.strip():
            try:
                row = json.loads(line)
            except json.JSONDecodeError:
                row = None
            if not isinstance(row, dict):
                raise InputError(f"{table}, line {number}: each line must be one JSON object")
            yield number, row


def _as_text(value: Any) -> Any:
    if isinstance(value, list):
        return [item.strip() if isinstance(item, str) else json.dumps(item) for item in value]
    if value is None or isinstance(value, str):
        return (value or "").strip() or None
    return json.dumps(value)
