"""The cells of a CSV, TSV, JSON or Parquet table, or of a text list. Values stay text, as they were typed."""

import ast
import csv
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ...models.errors import InputError, as_input_error
from ..files import IMAGE_SUFFIXES, is_image, read_json, read_text
from ..labels import tidy_name
from .names import column_key, has_digit
from .split_names import subset_named

DELIMITED, RECORDS, LISTS = (".csv", ".tsv"), (".jsonl", ".ndjson", ".json", ".parquet"), (".txt", ".lst", ".list")
FILE_COLUMNS = ("file_name", "filename", "image_file_name", "image", "image_id", "path", "file")

_LIST_ITEM = r"""'(?:[^'\\]|\\['\\])*'|"(?:[^"\\]|\\["\\]|\\u[0-9a-f]{4})*"|[0-9][0-9.]*+|[Tt]rue|[Ff]alse"""
_UP_TO_EXTENSION = re.compile(rf"(.*?\.(?:{'|'.join(suffix[1:] for suffix in IMAGE_SUFFIXES)}))(?:\s+(.*))?", re.I)
_LINES_SEEN = 50  # to find the separator and the header

NamesImage = Callable[[str], object]
Row = tuple[int, list[Any]]  # a line number, and the cells there


@dataclass
class Cells:
    header: list[str] | None
    rows: list[Row]


def read_cells(file: Path, names_image: NamesImage) -> Cells:
    if file.suffix.lower() in RECORDS:
        return _read_records(file)
    text = read_text(file)
    is_list = file.suffix.lower() in LISTS and not re.search(r"\S[\t,;]", text.rstrip().rpartition("\n")[2])
    rows = list(_split_list(text, names_image) if is_list else _split_delimited(file, text))
    if not rows:
        raise InputError(f"{file} is empty")
    start = _find_first_data_row(rows, names_image)
    header = [tidy_name(name) for name in rows[start - 1][1]] if start else None
    if header:
        if is_list and rows[start:] and len(rows[start][1]) == len(header) + 1:
            header.insert(0, "file_name")  # CelebA's lists, like R's tables, have no heading for the first column
        _check_distinct(f"{file}, line {rows[start - 1][0]}", header)
        for line, cells in rows[start:]:
            if any(cells[len(header) :]):
                raise InputError(f"{file}, line {line}: {len(cells)} cells under a header of {len(header)}")
    if rows[1:] and len(rows[-1][1]) < len(rows[-2][1]) and not text.endswith("\n") and not is_list:
        raise InputError(f"{file}, line {rows[-1][0]}: the table is cut short")
    return Cells(header, [(line, [_to_cell(_parse_list(cell)) for cell in cells]) for line, cells in rows[start:]])


def _check_distinct(place: str, names: list[str]) -> None:
    seen: dict[str, str] = {}
    for name in filter(None, names):
        if column_key(name) in seen:
            raise InputError(f"{place}: there are two columns named {seen[column_key(name)]!r} and {name!r}")
        seen[column_key(name)] = name


def _find_first_data_row(rows: list[Row], names_image: NamesImage) -> int:
    """The header is the row before it, and any title lies above that."""
    for index, (_, cells) in enumerate(rows[:_LINES_SEEN]):
        if any(column_key(cell) in FILE_COLUMNS for cell in cells) and len(cells) >= min(2, len(rows[-1][1])):
            return index + 1
    width = min(2, len(rows[-1][1]))  # a line that only counts the rows names no image
    for index, (_, cells) in enumerate(rows):
        columns = [column for column, cell in enumerate(cells) if names_image(cell)]
        if not columns or len(cells) < width:
            continue
        # The rows above may be about images that are not there. A heading is not such a name.
        for above in reversed(range(min(index, _LINES_SEEN))):
            heading = "".join(rows[above][1][columns[0] : columns[0] + 1])
            is_name = is_image(Path(heading)) or "/" in heading or has_digit(heading)
            if not is_name or len(rows[above][1]) == len(cells) - 1 > 1:
                return above + 1
        return 0
    return 1


def _split_delimited(file: Path, text: str) -> Iterator[Row]:
    # Excel writes the separator in a line of its own, and lists have comments.
    comment = r"sep=.$|#\s" if file.suffix.lower() in LISTS else r"sep=.$"
    lines = ["\n" if re.match(comment, line) else f"{line}\n" for line in text.split("\n")]
    unquoted = [re.sub(r'"[^"]*"', "", line) for line in lines if line.strip()][:_LINES_SEEN]
    delimiter = max(
        ",;\t|", key=lambda mark: (sum(mark in line for line in unquoted), "".join(unquoted[:1]).count(mark))
    )
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield line, [cell.strip() for cell in cells]
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{file}, line {line}: a quote is not closed, so the next rows would be lost") from error


def _split_list(text: str, names_image: NamesImage) -> Iterator[Row]:
    """Lines of words. The image's name may hold spaces, and so may a class name after it."""
    for number, line in enumerate(map(str.strip, text.split("\n")), start=1):
        if not line or (line.startswith("#") and not names_image(line.split()[0])):
            continue
        *numbers, last_word = line.split()
        if all(map(str.isdecimal, numbers)) and "/" in last_word and is_image(Path(last_word)):  # ids, then a path
            yield number, [*numbers, last_word]
            continue
        match = _UP_TO_EXTENSION.fullmatch(line)
        first_word = line.split()[0]
        starts = [match[1] if match else line, first_word, re.sub(r"( +-?\d+)+$", "", line)]
        name = next(filter(names_image, starts), first_word)
        rest = line.removeprefix(name).split()
        are_cells = all(re.fullmatch(r"[-\d.]+", word) or is_image(Path(word)) for word in rest)
        if names_image(name) and not are_cells:
            rest = [" ".join(rest)]
        yield number, [name, *rest]


def _parse_list(cell: str) -> Any:
    """pandas writes a list as `['cat', 'dog']`, and a NumPy array the same without commas."""
    if not cell.startswith("[") or not re.fullmatch(rf"\[(?:\s*+(?:{_LIST_ITEM})\s*+,?)*+\s*\]", cell):
        return cell
    return [ast.literal_eval(item) if item[0] in "'\"" else item.lower() for item in re.findall(_LIST_ITEM, cell)]


def _lists_splits(content: Any) -> bool:
    """As in {"train": ["a.jpg"], "test": ["b.jpg"]}."""
    return isinstance(content, dict) and all(subset_named(key) and isinstance(content[key], list) for key in content)


def _load_records(file: Path) -> list[tuple[int, Any]]:
    if file.suffix.lower() == ".parquet":
        with as_input_error(f"cannot read {file}", pa.ArrowInvalid, OSError):
            return list(enumerate(pq.read_table(file).to_pylist(), start=1))
    if file.suffix.lower() != ".json":
        lines = [(number, line) for number, line in enumerate(read_text(file).split("\n"), start=1) if line.strip()]
        if not lines:
            raise InputError(f"{file} is empty")
        return [(number, read_json(file, line, number)) for number, line in lines]
    content = read_json(file)
    if _lists_splits(content):
        content = [{"file_name": name, "split": split} for split, names in content.items() for name in names]
    elif isinstance(content, dict):  # from each image's name to its label or its record
        records = {name: value if isinstance(value, dict) else {"label": value} for name, value in content.items()}
        content = [{"file_name": name, **record} for name, record in records.items()]
    is_table = isinstance(content, list) and all(isinstance(record, dict) for record in content)
    return list(enumerate(content, start=1)) if is_table else []


def _read_records(file: Path) -> Cells:
    header: dict[str, str] = {}
    records = []
    for line, record in _load_records(file):
        if not isinstance(record, dict):
            raise InputError(f"{file}, line {line}: each line must be one JSON object")
        names = [tidy_name(name) for name in record]
        _check_distinct(f"{file}, line {line}", names)
        for name in names:
            header.setdefault(column_key(name), name)
        records.append((line, dict(zip(map(column_key, names), record.values(), strict=True))))
    rows = [(line, [_to_cell(record.get(key)) for key in header]) for line, record in records]
    return Cells(list(header.values()), rows)


def _to_cell(value: Any) -> Any:
    """Text, a list of texts, or None for an empty cell."""
    if isinstance(value, list):
        return [json.dumps(item) if isinstance(item, list) else _to_cell(item) for item in value]
    if isinstance(value, str):
        return value.strip() or None
    is_nan = value != value
    return None if value is None or is_nan else json.dumps(value, default=str)
