"""The targets of regression: the column `values`, which holds one number under each target's name."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from datasets import Dataset, IterableDataset, Value

from ..models.errors import InputError
from .folders.names import column_key, letter_words, word_set
from .labels import format_list
from .numbers import holds_numbers, is_missing, read_numbers

VALUES_COLUMN = "values"
NO_VALUES = (
    "the images have no numbers to predict: add a table with a column of numbers, name that column with label_column, "
    "or find the numbers in the paths with image_pattern or label_pattern"
)
# Columns of numbers that identify or describe a file, and measure nothing in it.
_BOOKKEEPING_WORDS = word_set(
    "id ids idx index uuid fold seed timestamp bytes camera patient subject group video frame class category"
)
_FILE_FACTS = word_set("no nr row file_size filesize channels image_width image_height img_width img_height")
_TARGET_NAMES = word_set("target targets value values label labels")
_MAX_NUMBERED_CLASSES = 20
_MAX_FLOAT32 = float(np.finfo(np.float32).max)

Columns = Mapping[str, Sequence[Any]]


class SeveralColumnsError(InputError):
    """Any of `headings` could be the target."""

    def __init__(self, source: str, headings: list[str]) -> None:
        super().__init__(
            f"{source} has numbers in {format_list(headings)}; name the column to predict with label_column, or "
            "several joined by commas"
        )
        self.headings = headings


def target_names(dataset: Dataset | IterableDataset) -> list[str] | None:
    """None for data without the standard column of values."""
    feature = (dataset.features or {}).get(VALUES_COLUMN)
    if isinstance(feature, dict) and all(field == Value("float64") for field in feature.values()):
        return list(feature)
    return None


def target_array(dataset: Dataset, names: Sequence[str]) -> np.ndarray:
    """(images, targets), in the order of `names`."""
    column = dataset.select_columns(VALUES_COLUMN).with_format("arrow")[:][VALUES_COLUMN].combine_chunks()
    return np.column_stack([column.field(name).to_numpy(zero_copy_only=False) for name in names])


def _as_list(cell: Any) -> list[Any] | None:
    if isinstance(cell, str) and cell.startswith("["):
        with suppress(ValueError):
            return json.loads(cell)
    return cell if isinstance(cell, list) else None


def _expand(heading: str, cells: Sequence[Any]) -> dict[str, Sequence[Any]]:
    """A column of lists stands for several columns. A list of another length than the longest fills none of them."""
    lists = [_as_list(cell) for cell in cells]
    length = max((len(each) for each in lists if each is not None), default=0)
    if not length:
        return {heading: cells}
    rows = [each if each is not None and len(each) == length else [None] * length for each in lists]
    return {f"{heading}_{index}": [row[index] for row in rows] for index in range(length)}


def _is_numeric(heading: str, cells: Sequence[Any]) -> bool:
    return all(map(holds_numbers, _expand(heading, cells).values()))


def is_quantity(cells: Sequence[Any]) -> bool:
    """Whether numbers are too many, or too fine, to be those of classes."""
    distinct = {str(cell).removesuffix(".0") for cell in cells if not is_missing(cell)}
    return len(distinct) > _MAX_NUMBERED_CLASSES or not all(text.lstrip("-").isdecimal() for text in distinct)


def find_numeric_columns(columns: Columns, group_by: str | None) -> list[str]:
    """Those that could be a target. Ids, groups, constants and an image's own width and height cannot."""
    keys = {column_key(heading) for heading in columns}
    excluded = _FILE_FACTS | {column_key(group_by or "")}
    if {"width", "height"} <= keys:
        excluded |= {"width", "height"}
    found = []
    for heading, cells in columns.items():
        if column_key(heading) in excluded or letter_words(heading) & _BOOKKEEPING_WORDS:
            continue
        if _is_numeric(heading, cells) and len({str(cell) for cell in cells if not is_missing(cell)}) > 1:
            found.append(heading)
    return found


def choose_value_columns(columns: Columns, label_column: str | None, group_by: str | None, source: str) -> list[str]:
    """The columns that the user named, or else the only one that could be the target. Empty if none could."""
    if label_column:
        headings = {column_key(heading): heading for heading in columns}
        asked = [label_column] if column_key(label_column) in headings else label_column.split(",")
        keys = list(dict.fromkeys(column_key(name.strip()) for name in asked))
        if not all(key in headings for key in keys):
            known = ", ".join(columns) or "none"
            raise InputError(f"label_column={label_column!r} is not among the columns of {source}: {known}")
        chosen = [headings[key] for key in keys]
        for heading in chosen:
            if not _is_numeric(heading, columns[heading]):
                example = next((cell for cell in columns[heading] if not is_missing(cell)), None)
                content = "is empty" if example is None else f"holds text such as {example!r}, and no numbers"
                raise InputError(f"the column {heading!r} of {source} {content}")
        return chosen
    numeric = find_numeric_columns(columns, group_by)
    called_targets = [each for each in numeric if column_key(each) in _TARGET_NAMES and is_quantity(columns[each])]
    candidates = called_targets or numeric
    if len(candidates) > 1:
        raise SeveralColumnsError(source, candidates)
    return candidates


@dataclass(frozen=True)
class ReadValues:
    names: list[str]
    rows: dict[int, dict[str, float]]  # those that have every number
    faults: dict[int, str]  # for each other row, a message that names it
    blank_rows: set[int]  # those of the faults that have no number at all, as a test split's rows may


def read_values(
    columns: Columns, place: Callable[[int], str], decimal_mark: str | None, usual_mark: str | None = "."
) -> ReadValues:
    """`place` names a row, as by its file and line. The marks are those of `read_numbers`."""
    expanded = {name: cells for heading in columns for name, cells in _expand(heading, columns[heading]).items()}
    rows: dict[int, dict[str, float]] = {}
    faults: dict[int, str] = {}
    for name, cells in expanded.items():

        def describe(row: int, name: str = name) -> str:
            return f"{expanded[name][row]!r} (the {name} of {place(row)})"

        for row, value in enumerate(read_numbers(cells, describe, decimal_mark, usual_mark)):
            if value is not None and abs(value) < _MAX_FLOAT32:
                rows.setdefault(row, {})[name] = value
            elif is_missing(cells[row]):
                faults.setdefault(row, f"{place(row)}: the {name} is missing")
            else:
                faults.setdefault(row, f"{place(row)}: the {name} is {cells[row]!r}, which is no usable number")
    return ReadValues(
        names=list(expanded),
        rows={row: values for row, values in rows.items() if row not in faults},
        faults=faults,
        blank_rows={row for row in faults if all(is_missing(cells[row]) for cells in columns.values())},
    )
