"""`metadata.csv` and `metadata.jsonl`: a row of columns for each picture. Values stay text, as typed."""

import ast
import csv
import json
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

logger = logging.getLogger(__name__)

METADATA_NAMES = ("metadata.csv", "metadata.jsonl")
_FILE_COLUMNS = ("file_name", "filename", "image_file_name", "image", "path", "file")
_WRITTEN_LIST = re.compile(r"\[.*\]")


def read_metadata(tables: list[Path], pictures: list[Path]) -> dict[Path, dict[str, Any]]:
    """The columns of each listed picture, with its absolute path as `image`."""
    known = {os.path.normpath(file): file for file in pictures}
    rows: dict[Path, dict[str, Any]] = {}
    for table in tables:
        for line, row in _rows(table):
            file_column = next((name for name in _FILE_COLUMNS if name in row), None)
            if file_column is None:
                raise ValueError(f"{table} needs a file_name column; line {line} has {', '.join(row)}")
            names = {"image": row.pop(file_column)}
            if "mask_file_name" in row:
                names["mask"] = row.pop("mask_file_name")
            files = {}
            for column, name in names.items():
                file = known.get(os.path.normpath(table.parent / str(name).replace("\\", "/")))
                if file is None:
                    raise FileNotFoundError(f"{table}, line {line}: there is no image {name!r}")
                files[column] = file
            if files["image"] in rows:
                raise ValueError(f"{table}, line {line}: {names['image']!r} is listed twice")
            rows[files["image"]] = row | {column: str(file.absolute()) for column, file in files.items()}
    masks = {row.get("mask") for row in rows.values()}
    if unlisted := [file for file in pictures if file not in rows and str(file.absolute()) not in masks]:
        logger.warning(f"Images that no metadata row names were left out: {len(unlisted)}, such as {unlisted[0]}")
    return rows


def _rows(table: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    try:
        lines = table.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError as error:
        raise ValueError(f"{table} is not UTF-8 text; save it as UTF-8") from error
    for line, row in _csv_rows(table, lines) if table.suffix.lower() == ".csv" else _json_rows(table, lines):
        yield line, {key.strip().lower(): _as_text(value) for key, value in row.items() if key.strip()}


def _csv_rows(table: Path, lines: list[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    delimiter = max(",;\t", key=next(filter(str.strip, lines), "").count)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    filled = (cells for cells in reader if "".join(cells).strip())
    header = next(filled, [])
    for cells in filled:
        if "".join(cells[len(header) :]).strip():
            raise ValueError(f"{table}, line {reader.line_num}: {len(cells)} cells under a header of {len(header)}")
        yield reader.line_num, {key: _list_or_text(cell) for key, cell in zip(header, cells, strict=False)}


def _list_or_text(cell: str) -> Any:
    """pandas writes a list of labels as `['cat', 'dog']`."""
    try:
        return ast.literal_eval(cell.strip()) if _WRITTEN_LIST.fullmatch(cell.strip()) else cell
    except (ValueError, SyntaxError):
        return cell


def _json_rows(table: Path, lines: list[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(lines, start=1):
        if line.strip():
            try:
                row = json.loads(line)
            except json.JSONDecodeError:
                row = None
            if not isinstance(row, dict):
                raise ValueError(f"{table}, line {number}: each line must be one JSON object")
            yield number, row


def _as_text(value: Any) -> Any:
    if isinstance(value, list):
        return [item.strip() if isinstance(item, str) else json.dumps(item) for item in value]
    if value is None or isinstance(value, str):
        return (value or "").strip() or None
    return json.dumps(value)
