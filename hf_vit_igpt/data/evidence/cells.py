"""The cells of a CSV, TSV, JSON or Parquet table, or of a text list. Values stay text, as typed."""

import ast
import csv
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from ...models.errors import InputError, as_input_error
from ..files import is_image, read_json, read_text
from ..labels import tidied
from .words import FILE, has_digit, words

DELIMITED, RECORDS, LISTS = (".csv", ".tsv"), (".jsonl", ".ndjson", ".json", ".parquet"), (".txt", ".lst", ".list")
FILE_COLUMNS = ("file_name", "filename", "image_file_name", "image", "path", "file")

_LIST_ITEM = r"""'(?:[^'\\]|\\['\\])*'|"(?:[^"\\]|\\["\\]|\\u[0-9a-f]{4})*"|[0-9][0-9.]*+|[Tt]rue|[Ff]alse"""
_LINES_SEEN = 50

NamesImage = Callable[[str], Any]
Row = tuple[int, list[Any]]  # with its line


class Cells(NamedTuple):
    header: list[str] | None
    rows: list[Row]


def key_of(column: str) -> str:
    return re.sub(r"[\s-]+", "_", column.lower())


def read_cells(file: Path, names_image: NamesImage) -> Cells:
    suffix = file.suffix.lower()
    if suffix in RECORDS:
        return _from_records(file)
    text = read_text(file)
    rows = list(_delimited(file, text, names_image) if suffix in DELIMITED else _listed(text, names_image))
    start = _first_data_row(rows, names_image)
    header = [tidied(str(name)) for name in rows[start - 1][1]] if start else None
    if header and suffix in LISTS and rows[start:] and len(rows[start][1]) == len(header) + 1:
        header.insert(0, "file_name")  # as R writes a table
    for line, cells in rows[start:] if header else ():
        if any(cells[len(header or ()) :]):
            raise InputError(f"{file}, line {line}: {len(cells)} cells under a header of {len(header or ())}")
    if header:
        _check_distinct(f"{file}, line {rows[start - 1][0]}", header)
    return Cells(header, [(line, [_value(_list_or_text(cell)) for cell in cells]) for line, cells in rows[start:]])


def _check_distinct(place: str, names: list[str]) -> None:
    seen: dict[str, str] = {}
    for name in filter(None, names):
        if key_of(name) in seen:
            both = " and ".join(map(repr, dict.fromkeys((seen[key_of(name)], name))))
            raise InputError(f"{place}: there are two columns named {both}; remove one")
        seen[key_of(name)] = name


def _first_data_row(rows: list[Row], names_image: NamesImage) -> int:
    """The header is the row before it, and any title lies above that."""
    for index, (_, cells) in enumerate(rows[:_LINES_SEEN]):
        if len(cells) > 1 and any(key_of(cell) in FILE_COLUMNS[:3] for cell in cells):
            return index + 1
    least = min(2, len(rows[-1][1])) if rows else 0  # a line that only counts the rows names no image
    full = ((index, cells) for index, (_, cells) in enumerate(rows) if len(cells) >= least)
    hits = ((index, at) for index, cells in full for at, cell in enumerate(cells) if names_image(cell))
    first, column = next(hits, (1, 0))
    before, numbers = (rows[first - 1][1], rows[first][1][1:]) if first and rows[first:] else ([], [])
    if 1 < len(before) == len(numbers) and all(cell.lstrip("-").isdecimal() for cell in numbers):
        return first  # a header with no word for the images
    above = [(index + 1, "".join(cells[column : column + 1])) for index, (_, cells) in enumerate(rows[:first])]
    headings = [
        (index, name)
        for index, name in above[:_LINES_SEEN]
        if not is_image(Path(name)) and (not has_digit(name) or len(set(words(name))) > 2) and "/" not in name
    ]
    named = [index for index, name in headings if FILE & set(words(name))]
    return (named or [index for index, _ in headings] or [0])[-1]


def _delimited(file: Path, text: str, names_image: NamesImage) -> Iterator[Row]:
    lines = ["\n" if re.match(r"sep=.$", line) else f"{line}\n" for line in text.split("\n")]  # Excel's own note
    start = [re.sub(r'"[^"]*"', "", line) for line in lines if line.strip()][:_LINES_SEEN]
    delimiter = max(",;\t|", key=lambda mark: (sum(mark in line for line in start), "".join(start[:1]).count(mark)))
    reader, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 1
    try:
        for cells in reader:
            inner = (part for cell in cells for later in cell.split("\n")[1:] for part in later.split(delimiter)[:9])
            if any(names_image(part.strip('" ')) for part in inner):
                raise csv.Error
            if "".join(cells).strip():
                yield line, [cell.strip() for cell in cells]
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{file}, line {line}: a quote is not closed, so the next rows would be lost") from error


def _listed(text: str, names_image: NamesImage) -> Iterator[Row]:
    for number, line in enumerate(map(str.strip, text.split("\n")), start=1):
        if not line or (line.startswith("#") and not names_image(line.split()[0])):
            continue
        # A name may hold spaces and commas, so it is the longest start of the line that names an image.
        ends = [len(line), *reversed([gap.start() for gap in re.finditer(r"[\s,;]+", line)][:12])]
        end = next((end for end in ends if names_image(line[:end]) and "\t" not in line[:end]), None)
        if end is None or names_image(line[:end].partition(" ")[2]):  # the image follows a number
            yield number, re.split(r"\s*[\t,;]\s*" if re.search("[\t,;]", line) else r"\s+", line)
            continue
        rest = line[end:]
        mark = "\t" if rest[:1] == "\t" else rest[0] if rest[:1] in (",", ";") else None
        if mark is None and not has_digit(rest):  # a class name of several words
            mark, rest = "\t", f"\t{rest}" * bool(rest)
        yield number, [line[:end], *(cell.strip() for cell in (rest.split(mark)[1:] if mark else rest.split()))]


def _list_or_text(cell: str) -> Any:
    """pandas writes a list as `['cat', 'dog']`, and a NumPy array the same without commas."""
    if not cell.startswith("[") or not re.fullmatch(rf"\[(?:\s*+(?:{_LIST_ITEM})\s*+,?)*+\s*\]", cell):
        return cell
    return [ast.literal_eval(item) if item[0] in "'\"" else item.lower() for item in re.findall(_LIST_ITEM, cell)]


def _is_by_column(content: dict[str, Any]) -> bool:
    """As pandas writes a table."""
    return bool(content) and all(isinstance(each, dict) and all(map(str.isdecimal, each)) for each in content.values())


def _records(file: Path) -> Iterator[tuple[int, Any]]:
    if file.suffix.lower() == ".parquet":
        with as_input_error(f"cannot read {file}", pa.ArrowInvalid, OSError):
            yield from enumerate(pq.read_table(file).to_pylist(), start=1)
    elif file.suffix.lower() != ".json":
        lines = enumerate(read_text(file).split("\n"), start=1)
        yield from ((number, read_json(file, line, number)) for number, line in lines if line.strip())
    elif isinstance(content := read_json(file), dict) and _is_by_column(content):
        indices = next(iter(content.values()))
        yield from enumerate(({name: cells.get(index) for name, cells in content.items()} for index in indices), 1)
    elif isinstance(content, dict):
        rows = ((name, row if isinstance(row, dict) else {"label": row}) for name, row in content.items())
        yield from enumerate(({"file_name": name, **row} for name, row in rows), start=1)
    else:
        yield from enumerate(content if isinstance(content, list) else (), start=1)


def _from_records(file: Path) -> Cells:
    header: dict[str, str] = {}
    rows = []
    for line, record in _records(file):
        if not isinstance(record, dict):
            raise InputError(f"{file}, line {line}: each line must be one JSON object")
        names = list(map(tidied, record))
        _check_distinct(f"{file}, line {line}", names)
        for name in names:
            header.setdefault(key_of(name), name)
        rows.append((line, dict(zip(map(key_of, names), record.values(), strict=True))))
    return Cells(list(header.values()), [(line, [_value(row.get(key)) for key in header]) for line, row in rows])


def _value(value: Any) -> Any:
    if isinstance(value, list):
        return [json.dumps(item) if isinstance(item, list) else _value(item) for item in value]
    if value is None or isinstance(value, str):
        return (value or "").strip() or None
    return None if value != value else json.dumps(value, default=str)  # NaN is how pandas says "nothing"
