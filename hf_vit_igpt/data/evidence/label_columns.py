"""Which of a table's columns hold the labels, and how their cells are read."""

import logging
import re
import shlex
from collections.abc import Iterable
from typing import Any

from ...models.errors import InputError
from ..columns import KEPT_COLUMNS, USUAL_NAMES
from ..labels import is_blank, tidied
from .cells import key_of
from .folder import Options, UnclearError
from .words import FILE, FILE_FACT, LABEL, words

logger = logging.getLogger(__name__)

Columns = dict[str, list[Any]]

_YES, _NO = {"1", "1.0", "true", "yes", "x"}, {"0", "0.0", "-1", "-1.0", "false", "no"}
_NOT_LABELS = FILE | FILE_FACT | {"uuid", "patient", "subject", "group", "video", "author", "caption", "text", "notes"}
_FEW = 10  # rows, among which no label need repeat
_BOX_SIDES = re.compile(r"[xywh]|[xy]_?(min|max|[0-2])|bbox.*")


def is_file_fact(name: str, column: list[Any]) -> bool:
    """A size or a date, or text that each image has for itself, such as a URL or a caption."""
    heading, values = set(words(name)), _values(column)
    is_own = len(set(values)) == len(values) and (len(values) >= _FEW or heading & FILE or "/" in "".join(values))
    is_measured = all(re.fullmatch(r"[-\d.e]+", value) for value in values) and not heading & FILE
    return not heading & LABEL and bool(heading & FILE_FACT or (is_own and not is_measured))


def _values(column: list[Any]) -> list[str]:
    return [str(value) for value in column if value is not None]


def _is_binary(column: list[Any]) -> bool:
    return bool(values := _values(column)) and {value.lower() for value in values} <= _YES | _NO


def _could_be_labels(name: str, column: list[Any]) -> bool:
    values = _values(column)
    if not values or key_of(name) in (*KEPT_COLUMNS, "objects") or _BOX_SIDES.fullmatch(key_of(name)):
        return False
    if any(
        re.match(r"\[?['\"]?\{(?!.choices)|-?\d*\.\d*[1-9]\d*$", value) for value in values[:100]
    ):  # records, or measurements
        return False
    repeats = len(set(values)) < len(values) or len(values) < _FEW
    return bool(set(words(name)) & LABEL) or (repeats and not set(words(name)) & _NOT_LABELS)


def _named(columns: Columns, given: str, place: str) -> list[str]:
    keys = {key_of(name): name for name in columns}
    asked = [given] if key_of(given) in keys else [name.strip() for name in given.split(",")]
    if not all(key_of(name) in keys for name in asked):
        raise InputError(f"label_column={given!r} is not among the columns of {place}: {', '.join(columns) or 'none'}")
    return [keys[key_of(name)] for name in asked]


def usual_column(columns: Iterable[str]) -> str | None:
    keys = {key_of(name): name for name in columns}
    return next((keys[name] for name in USUAL_NAMES["label"] if name in keys), None)


def label_columns(columns: Columns, folders: list[str | None], options: Options, place: str, flag: str) -> list[str]:
    """One column of labels, or one of marks for each class. `folders` has each row's class folder."""
    if options.label_column:
        return _named(columns, options.label_column, place)
    if usual := usual_column(columns):
        return [usual]
    if agreeing := [name for name, column in columns.items() if column == folders and any(column)]:
        return agreeing[:1]
    likely = [name for name, column in columns.items() if _could_be_labels(name, column)]
    # Where there is nothing else, ids that repeat are the labels, as with a landmark_id.
    likely = likely or [name for name in columns if set(words(name)) & FILE and not is_file_fact(name, columns[name])]
    marks = [name for name in columns if _is_binary(columns[name]) and key_of(name) not in KEPT_COLUMNS]
    called_so = [name for name in likely if set(words(name)) & LABEL]
    called_so = [name for name in called_so if not {"id", "type", "index"} & set(words(name))] or called_so
    others = [name for name in likely if name not in marks]
    if len(called_so) == 1 and (called_so[0] in others or len(marks) == 1):
        return called_so
    has_boxes = any(_BOX_SIDES.fullmatch(key_of(name)) for name in columns)
    if len(set(filter(None, folders))) < 2 and not has_boxes:  # or else those are a reading too
        if len(marks) > 1 and (not others or len(marks) > len(others) + 1 or _one_each(_marked(columns, marks))):
            return marks
        if len(likely) == 1:
            return likely
    choices = [*([",".join(marks)] if marks[1:] else marks), *others] or list(columns)
    flags = " or ".join(shlex.join(["--label_column", name]) for name in choices[:8])
    raise UnclearError(
        f"{place} names the images, but which column holds their labels? Pass {flags}; or ignore it with {flag}"
    )


def _marked(columns: Columns, names: list[str]) -> list[list[str] | None]:
    rows = zip(*(columns[name] for name in names), strict=True)
    return [
        [name for name, mark in zip(names, row, strict=True) if str(mark).lower() in _YES] if any(row) else None
        for row in rows
    ]


def _one_each(rows: list[list[str] | None]) -> bool:
    return all(len(row) == 1 for row in rows if row is not None)


def _separator(name: str, cells: set[str]) -> str:
    """A bar always parts labels. Other marks occur in names, so their parts must show up as labels of their own."""
    for mark in "|;, ":
        parted = [[part.strip() for part in cell.split(mark)] for cell in cells if mark in cell]
        alone = sum(all(part in cells for part in parts) for parts in parted)
        distinct = {part for parts in parted for part in parts}
        is_plural = key_of(name).endswith("s") and not key_of(name).endswith(("class", "species", "diagnosis"))
        recombine = len(distinct) < len(parted) * (1 if is_plural else 0.5) or all(map(str.isdecimal, distinct))
        is_listed = mark in ";," and distinct & cells and len(distinct) < sum(map(len, parted))
        if parted and (mark == "|" or 2 * alone > len(parted) or recombine or is_listed):
            logger.info(f"The column {name!r} holds several labels in a cell, parted by {mark!r}.")
            return mark
    return ""


def labels_in(columns: Columns, names: list[str], separator: str | None, place: str) -> list[Any]:
    """For each row a name, a list of names, or None."""
    if names[1:]:
        if odd := [name for name in names if not _is_binary(columns[name])]:
            raise InputError(f"the column {odd[0]!r} of {place} must hold 0 or 1, as it stands for one class")
        rows = _marked(columns, names)
        return [row and row[0] for row in rows] if _one_each(rows) else rows

    def clean(cell: Any) -> Any:
        if isinstance(cell, str) and cell.startswith('{"choices"'):  # as Label Studio writes several
            cell = re.findall(r'"(.*?)"', cell)[1:]
        if isinstance(cell, list):
            return [tidied(item) for item in cell if not is_blank(item)]
        return None if is_blank(cell) else tidied(cell)

    cells = list(map(clean, columns[names[0]]))
    texts = {cell for cell in cells if isinstance(cell, str)}
    if texts and all(re.fullmatch(r"-?\d+\.0", text) for text in texts):  # pandas' whole numbers, beside an empty cell
        cells = [cell and cell.removesuffix(".0") for cell in cells] if None in cells else cells
    if mark := _separator(names[0], texts) if separator is None else separator * (separator != "none"):
        return [clean(cell.split(mark)) if isinstance(cell, str) else cell for cell in cells]
    has_lists = any(isinstance(cell, list) for cell in cells)
    return [[cell] if has_lists and isinstance(cell, str) else cell for cell in cells]
