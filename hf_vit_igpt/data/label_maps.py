"""Files that say what the values or colours of masks mean, such as id2label.json or class_dict.csv."""

import csv
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..models.errors import InputError
from .files import normalize_unicode, read_json, read_text
from .folders.names import letter_words, word_set
from .labels import tidy_name

_HEX = re.compile(r"#[0-9a-fA-F]{6}")
_NAME_HEADINGS = word_set("name names class classes label labels category title")
_VALUE_HEADINGS = word_set("id idx index value pixel r g b red green blue rgb color colour hex")
_ORDER_OF_CHANNEL = {"r": 1, "red": 1, "g": 2, "green": 2, "b": 3, "blue": 3}


@dataclass(frozen=True)
class LabelMap:
    place: str
    names: dict[str, str]  # by a value such as "3", a range such as "1-255", or a colour such as "#804080"
    is_sure: bool = False  # or else its file may be about something else

    def with_background(self, highest_id: int) -> "LabelMap":
        """A list of classes often leaves out the background, whose id is 0."""
        ids = {int(key): name for key, name in self.names.items() if key.isdecimal()}
        if self.is_sure or not ids:
            return self
        shift = 1 if 0 in ids and highest_id == max(ids) + 1 else 0
        return replace(self, names={"0": "background"} | {str(index + shift): name for index, name in ids.items()})


def to_class_name(name: Any, file: Path) -> str:
    """Trimmed. YAML is read as text, so its null arrives as a word."""
    if name is None or isinstance(name, list | dict) or tidy_name(str(name)) in ("", "null", "~"):
        raise InputError(f"{file} has a class without a name")
    return tidy_name(normalize_unicode(str(name)))


def check_one_id_each(file: Path | str, names: Mapping[Any, str], used: Collection[Any]) -> None:
    """An unused id may repeat a name, as the parent category of an export does."""
    first_ids: dict[str, Any] = {}
    for index, name in names.items():
        if index in used and first_ids.setdefault(name, index) != index:
            raise InputError(f"{file}: the ids {first_ids[name]} and {index} are both named {name!r}; rename one")


def describe_conflict(file: Path, names: Mapping[Any, str], other: Path, other_names: Mapping[Any, str]) -> str | None:
    """None if two files that number the classes agree."""
    for key, name in names.items():
        if other_names.get(key, name) != name:
            return (
                f"{file} and {other} number the classes differently: {key} is {name!r} in one and "
                f"{other_names[key]!r} in the other"
            )
    return None


def _parse_row(cells: list[str], position: int) -> dict[str, str]:
    """A name, under its colour if it has one, and under its id or else its position in the list."""
    numbers = [int(cell) for cell in cells if cell.isdecimal()]
    colors = [cell.lower() for cell in cells if _HEX.fullmatch(cell)]
    name = tidy_name(" ".join(cell for cell in cells if not cell.isdecimal() and not _HEX.fullmatch(cell)))
    if len(numbers) in (3, 4) and not colors and max(numbers[-3:]) <= 255:
        colors = ["#{:02x}{:02x}{:02x}".format(*numbers[-3:])]
        numbers = numbers[:-3]
    if not name or len(numbers) > 1:
        return {}
    return dict.fromkeys([*colors, str(numbers[0] if numbers else position)], name)


def _flatten_json(value: Any, file: Path) -> list[str]:
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key in _NAME_HEADINGS | _VALUE_HEADINGS]
    if isinstance(value, list):
        return [cell for item in value for cell in _flatten_json(item, file)]
    return [to_class_name(value, file)]


def _read_json_rows(file: Path) -> list[list[str]]:
    content = read_json(file)
    if isinstance(content, dict):
        content = content.get("classes", content.get("labels", content))
    if isinstance(content, dict):
        return [[key, *_flatten_json(value, file)] for key, value in content.items()]
    return [_flatten_json(item, file) for item in content] if isinstance(content, list) else []


def _split_values(text: str) -> list[str]:
    text = re.sub(r"(?<=\d)\.0\b", "", text)  # pandas' whole numbers
    return re.split(r"[\s,;:()\[\]\"]+", text)


def _split_cell(cell: str, heading_words: set[str]) -> list[str]:
    """A name stays whole, so that the 2 of `grade 2` is not taken for an id."""
    is_name = heading_words.isdisjoint(_VALUE_HEADINGS) and any(map(str.isalpha, cell))
    return [cell.strip()] if is_name else _split_values(cell)


def _read_text_rows(file: Path) -> list[list[str]]:
    lines = [line.strip() for line in read_text(file).splitlines()]
    lines = [
        line for line in lines if line.strip(",;") and not re.match(r"#(?![0-9a-fA-F]{6})|sep=.$|__ignore__$", line)
    ]
    if not lines:
        raise InputError(f"{file} is empty")
    delimiter = max(",;\t", key=lines[-1].count)
    rows = list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
    for index, header in enumerate(rows[:-1]):  # any title lies above the header
        words = [letter_words(heading) for heading in header]
        if any(cell.strip().isdecimal() for cell in header):
            break
        if len(header) > 1 and any(each & _NAME_HEADINGS for each in words):
            wanted = [column for column, each in enumerate(words) if each & (_NAME_HEADINGS | _VALUE_HEADINGS)]
            wanted.sort(key=lambda column: _ORDER_OF_CHANNEL.get(min(words[column]), 0))
            if any(
                len(row) <= max(wanted) or not row[column].strip() for row in rows[index + 1 :] for column in wanted
            ):
                raise InputError(f"{file} has a class without a name or a value")
            return [
                [part for column in wanted for part in _split_cell(row[column], words[column])]
                for row in rows[index + 1 :]
            ]
    split_lines = [_split_values(line) for line in lines]
    return [[line] for line in lines] if _is_list_of_names(split_lines) else split_lines


def _is_list_of_names(rows: list[list[str]]) -> bool:
    """A list that gives ids or colours gives them on every line, so in any other the 2 of `grade 2` is in the name."""
    numbers = [[cell for cell in cells if cell.isdecimal()] for cells in rows]
    has_colors = any(len(own) > 2 for own in numbers) or any(_HEX.fullmatch(cell) for cells in rows for cell in cells)
    has_ids = ["0"] in numbers or any(cells[0].isdecimal() for cells in rows)  # under a title, which has none
    return any(numbers) and not all(numbers) and not (has_colors or has_ids)


def read_label_map(file: Path) -> LabelMap | None:
    """None for a file that is no list of classes."""
    if file.name == "id2label.json":
        content = read_json(file)
        if (
            not isinstance(content, dict)
            or not content
            or not all(re.fullmatch(r"-?\d+", key.strip()) for key in content)
        ):
            raise InputError(f'{file} must map ids to names, as in {{"0": "sky", "1": "road"}}')
        return LabelMap(
            str(file), {str(int(key)): to_class_name(name, file) for key, name in content.items()}, is_sure=True
        )
    rows = _read_json_rows(file) if file.suffix.lower() == ".json" else _read_text_rows(file)
    entries = [_parse_row(cells, position) for position, cells in enumerate(rows)]
    if not entries or not all(entries):
        return None
    names: dict[str, str] = {}
    for entry in entries:
        for key, name in entry.items():
            if names.setdefault(key, name) != name:
                raise InputError(f"{file} calls {key} both {names[key]!r} and {name!r}")
    return LabelMap(str(file), names)
