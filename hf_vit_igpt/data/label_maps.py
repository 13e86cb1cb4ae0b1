"""Files that say what the values or colours of masks mean, such as id2label.json or class_dict.csv."""

import csv
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..models.errors import InputError
from .evidence.folder import Folder, once
from .evidence.tables import is_sidecar, tables_in
from .evidence.words import words
from .files import read_json, read_text
from .labels import tidied

_CALLED_SO = re.compile(r"class|label|colou?r|legend|palette|names|categor|object")
_HEX = re.compile(r"#[0-9a-fA-F]{6}")
_HEADINGS = {"name", "names", "class", "classes", "label", "labels", "category", "title"}
_ID_HEADINGS = {"id", "idx", "index", "value", "pixel"}
_MAX_BYTES = 1 << 20


class LabelMap(NamedTuple):
    place: str
    names: dict[str, str]  # by a value such as "3", or a colour such as "#804080"
    is_sure: bool = False  # or else a file that may be about something else

    def from_zero(self, highest: int) -> "LabelMap":
        """A list of classes often leaves out the background, whose id is 0."""
        ids = {int(key): name for key, name in self.names.items() if key.isdecimal()}
        if self.is_sure or not ids:
            return self
        shift = int(0 in ids and highest == max(ids) + 1)
        return self._replace(names={"0": "background"} | {str(index + shift): name for index, name in ids.items()})


def color_name(color: Any) -> str:
    return "#" + "".join(f"{int(channel):02x}" for channel in color)


def check_one_id_each(file: Path | str, names: Mapping[Any, str], used: Collection[Any]) -> None:
    """An unused id may repeat a name, as the parent category of an export does."""
    seen: dict[str, Any] = {}
    for index in (index for index in names if index in used):
        if (first := seen.setdefault(name := names[index], index)) != index:
            text = Path(file).read_text("utf-8", "replace") if Path(file).is_file() else ""
            ends = [match.end() for match in re.finditer(rf"(?<!\w){re.escape(name)}(?!\w)", text)]
            line = f", line {text.count(chr(10), 0, ends[-1]) + 1}" if ends else ""
            raise InputError(f"{file}{line}: the ids {first} and {index} are both named {name!r}; rename or merge them")


def _entries(cells: list[str], position: int) -> list[tuple[str, str]]:
    """A name, with its id, its colour, both, or else its place in the list."""
    numbers = [cell for cell in cells if cell.isdecimal()]
    colors = [cell.lower() for cell in cells if _HEX.fullmatch(cell)]
    name = " ".join(cell for cell in cells if cell and not cell.isdecimal() and not _HEX.fullmatch(cell))
    if len(numbers) in (3, 4) and not colors:
        numbers, colors = numbers[:-3], [color_name(numbers[-3:])]
    index = str(int(numbers[0])) if numbers else str(position)
    return [(key, tidied(name)) for key in (*colors, index)] if name and len(numbers) < 2 else []


def _json_rows(content: Any) -> list[list[str]]:
    def flat(value: Any) -> list[str]:
        if isinstance(value, dict):
            return [
                cell
                for key in value
                if key in (*_HEADINGS, "id", "color", "colour", "rgb")
                for cell in flat(value[key])
            ]
        return [cell for item in value for cell in flat(item)] if isinstance(value, list) else [str(value)]

    if isinstance(content, dict) and (inner := [content[key] for key in ("classes", "labels") if key in content]):
        return _json_rows(inner[0])
    if isinstance(content, dict):
        return [[key, *flat(value)] for key, value in content.items()]
    return list(map(flat, content)) if isinstance(content, list) else []


def _text_rows(text: str, is_table: bool) -> list[list[str]]:
    lines = [line.strip() for line in text.splitlines() if line.strip() and not re.match(r"#(?![0-9a-fA-F]{6})", line)]
    mark = max(",;\t", key="".join(lines[:1]).count)
    rows = [[cell.strip() for cell in row] for row in csv.reader(lines, delimiter=mark, skipinitialspace=True)]
    header = [set(words(cell)) for cell in rows[0]] if rows[1:] else []
    if (
        (is_table or mark == "\t")
        and header[1:]
        and not any(map(str.isdecimal, rows[0]))
        and set().union(*header) & _HEADINGS
    ):
        wanted = _HEADINGS | _ID_HEADINGS | {"r", "g", "b", "red", "green", "blue", "rgb", "color", "colour", "hex"}
        lines = [" ".join(cell for cell, name in zip(row, header, strict=False) if name & wanted) for row in rows[1:]]
    return [re.split(r"[\s,;:()\[\]\"]+", line) for line in lines if line != "__ignore__"]


def read_label_map(file: Path) -> LabelMap | None:
    if file.name == "id2label.json":
        content = read_json(file)
        if not isinstance(content, dict) or not all(re.fullmatch(r"-?\d+", key.strip()) for key in content):
            raise InputError(f'{file} must map ids to names, as in {{"0": "sky", "1": "road"}}')
        return LabelMap(str(file), {str(int(key)): str(name) for key, name in content.items()}, is_sure=True)
    suffix = file.suffix.lower()
    rows = _json_rows(read_json(file)) if suffix == ".json" else _text_rows(read_text(file), suffix != ".txt")
    entries = [_entries(cells, position) for position, cells in enumerate(rows)]
    if not entries or not all(entries):
        return None
    names: dict[str, str] = {}
    for key, name in (entry for row in entries for entry in row):
        if names.setdefault(key, name) != name:
            raise InputError(f"{file} calls {key} both {names[key]!r} and {name!r}")
    return LabelMap(str(file), names)


@once
def legend_in(folder: Folder) -> LabelMap | None:
    """id2label.json, or else the class list that lies highest. Those beside it, as in other splits, must agree."""
    tables = {table.file for table in tables_in(folder)}
    files = [file for file in folder.others if file.name == "id2label.json"] or [
        file
        for file in folder.with_suffix(".csv", ".tsv", ".txt", ".json")
        if _CALLED_SO.search(file.stem.lower()) and file not in tables and not is_sidecar(folder, file)
        if file.stat().st_size < _MAX_BYTES
    ]
    legends = {
        file: label_map
        for file in sorted(files, key=lambda file: len(file.parts))
        if (label_map := read_label_map(file))
    }
    if not legends:
        return None
    first = next(iter(legends))
    names = dict(legends[first].names)
    for file in (file for file in legends if file.name == first.name and len(file.parts) == len(first.parts)):
        if any(names.setdefault(key, name) != name for key, name in legends[file].names.items()):
            raise InputError(
                f"{first} and {file} name the classes differently; correct one, or pass {folder.ignoring(file)}"
            )
    return legends[first]._replace(names=names)
