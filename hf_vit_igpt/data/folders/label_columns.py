"""Which of a table's columns hold the labels, and how their cells are read."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..columns import KEPT_COLUMNS, USUAL_NAMES
from ..files import is_image
from ..labels import REGRESSION_NOTE, format_list, is_blank, tidy_name
from ..options import VALUES, ReadOptions
from .folder import LayoutError, Remedy
from .names import LABEL_WORDS, column_key, letter_words, word_set
from .split_lists import find_split_column
from .tables import FILE_WORDS, Table

Columns = dict[str, list[Any]]

UNCERTAIN_CHOICES = ("no", "yes", "skip")
_YES = word_set("1 1.0 true yes x")
_NO = word_set("0 0.0 false no")
_MINUS_ONE = word_set("-1 -1.0")
# Columns that describe a file or say where it came from, and are never its class.
_FACT_WORDS = word_set(
    "width height size bytes format mode md5 sha hash uuid url date time timestamp license licence fold index author "
    "caption text prompt note notes remarks comment comments patient subject group video objects"
)
_BOX_SIDE = re.compile(r"[xywh]|[xy]_?(min|max|[0-2])|bbox.*")
NUMBER = re.compile(r"[-+]?\d*[.,]?\d+(e[-+]?\d+)?", re.IGNORECASE)
_MAX_NUMBERED_CLASSES = 20  # in a column that is not called a label


def _filled(column: list[Any]) -> set[str]:
    return {str(value).lower() for value in column if not is_blank(value)}


def _holds_marks(column: list[Any]) -> bool:
    return _filled(column) <= _YES | _NO | _MINUS_ONE


def _holds_fractions(column: list[Any]) -> bool:
    values = _filled(column)
    return all(map(NUMBER.fullmatch, values)) and any(float(value.replace(",", ".")) % 1 for value in values)


def is_fact(heading: str, column: list[Any]) -> bool:
    """Whether a column says something about a file that cannot be its class, as its size or its own id does."""
    words = letter_words(heading)
    if words & LABEL_WORDS or heading == "label":
        return False
    is_unique = len(_filled(column)) == len(column)
    is_own_name = is_unique and (bool(words & FILE_WORDS) or (len(column) >= 10 and not NUMBER.match(str(column[0]))))
    return is_own_name or bool(words & _FACT_WORDS) or column_key(heading) in KEPT_COLUMNS


def read_columns(table: Table, options: ReadOptions) -> Columns:
    """Those but the split. Without a header, the label is the first column of words, or the only one of numbers."""
    split = find_split_column(table)
    columns = {heading: table.column(heading) for heading in table.headings if heading != split}
    if table.has_header or options.label_column:
        return columns
    columns = {heading: column for heading, column in columns.items() if not is_image(Path(str(column[0])))}  # masks
    texts = [column for column in columns.values() if not all(map(NUMBER.fullmatch, _filled(column)))]
    if texts or len(columns) == 1:
        return {"label": (texts or list(columns.values()))[0]}
    is_box = len(columns) == 4 and not all(map(_holds_marks, columns.values()))
    return {} if is_box else columns


def may_hold_labels(table: Table, options: ReadOptions) -> bool:
    """The tables of `predict` hold labels only if `label_column` asks for them, and a sample submission never does."""
    asked = {column_key(name.strip()) for name in (options.label_column or "").split(",")}
    if table.is_submission:
        return False
    if not asked.isdisjoint(map(column_key, table.headings)):
        return True
    columns = read_columns(table, options)
    return not table.is_result and not all(is_fact(heading, column) for heading, column in columns.items())


def find_usual_column(headings: Iterable[str]) -> str | None:
    keys = {column_key(heading): heading for heading in headings}
    return next((keys[name] for name in USUAL_NAMES["label"] if name in keys), None)


def _find_named(columns: Columns, given: str, table: Path) -> list[str]:
    keys = {column_key(heading): heading for heading in columns}
    asked = [given] if column_key(given) in keys else [name.strip() for name in given.split(",")]
    if not all(column_key(name) in keys for name in asked):
        raise LayoutError(f"label_column={given!r} is not among the columns of {table}: {', '.join(columns) or 'none'}")
    return [keys[column_key(name)] for name in asked]


def choose_label_columns(columns: Columns, folders: list[str | None], options: ReadOptions, table: Path) -> list[str]:
    """One column of labels, or one column of marks for each class. `folders` has each row's class folder."""
    if options.label_column:
        return _find_named(columns, options.label_column, table)
    if usual := find_usual_column(columns):
        return [usual]
    if agreeing := [heading for heading, column in columns.items() if column == folders]:
        return agreeing[:1]
    candidates = [heading for heading, column in columns.items() if _filled(column) and not is_fact(heading, column)]
    has_boxes = any(_BOX_SIDE.fullmatch(column_key(heading)) for heading in candidates)
    candidates = [each for each in candidates if not _BOX_SIDE.fullmatch(column_key(each))]
    classes = [heading for heading in candidates if not _holds_fractions(columns[heading])]
    marks = [heading for heading in classes if _holds_marks(columns[heading])]
    marks = marks if len(marks) > 1 else []
    singles = [heading for heading in classes if heading not in marks]
    called_labels = [heading for heading in singles if column_key(heading) in LABEL_WORDS]
    called_labels = called_labels or [heading for heading in singles if letter_words(heading) & LABEL_WORDS]
    if len(called_labels) == 1:
        return called_labels
    # An id that repeats, such as a lesion's, is the label only where nothing else could be.
    singles = [each for each in singles if "id" not in letter_words(each)] or ([] if marks else singles)
    choices = [choice for choice in (marks, *([heading] for heading in called_labels or singles)) if choice]
    if len(choices) == 1 and len(set(folders) - {None}) < 2 and not has_boxes:
        return choices[0]
    if not choices and candidates and not has_boxes:
        return candidates[:1]  # numbers, which `read_labels` refuses by name
    raise LayoutError(
        f"{table} names the images, but which column holds their labels? It has {format_list(list(columns))}",
        *(Remedy(f"To learn {format_list(choice)}", {"label_column": ",".join(choice)}) for choice in choices),
    )


def _read_marks(columns: Columns, options: ReadOptions, table: Path, warnings: list[str]) -> list[Any]:
    """For each row, the classes that are marked in it."""
    if odd := [heading for heading, column in columns.items() if not _holds_marks(column)]:
        raise LayoutError(f"the column {odd[0]!r} of {table} must hold 0 or 1, as it stands for one class")
    values = {str(value).lower() for column in columns.values() for value in column}
    uncertain = [heading for heading, column in columns.items() if _filled(column) & _MINUS_ONE]
    if uncertain and not options.uncertain_as:
        if not values <= _YES | _MINUS_ONE:
            raise LayoutError(
                f"the column {uncertain[0]!r} of {table} holds -1 beside other marks, which means uncertain",
                Remedy("To count those as absent", {"uncertain_as": "no"}),
                Remedy("To count them as present", {"uncertain_as": "yes"}),
                Remedy("To leave those images out", {"uncertain_as": "skip"}),
            )
        warnings.append(f"{table} marks the classes with 1 and -1 alone, so -1 is read as absent.")
    present = _YES | _MINUS_ONE if options.uncertain_as == "yes" else _YES
    rows = [
        [heading for heading, mark in zip(columns, marks, strict=True) if str(mark).lower() in present]
        for marks in zip(*columns.values(), strict=True)
    ]
    # Rows of another table, such as the test split's, have no marks at all.
    has_marks = [any(marks) for marks in zip(*columns.values(), strict=True)]
    is_single_label = all(len(row) == 1 for row, is_marked in zip(rows, has_marks, strict=True) if is_marked)
    labels: list[Any] = ["".join(row) for row in rows] if is_single_label else list(rows)
    return [label if is_marked else None for label, is_marked in zip(labels, has_marks, strict=True)]


def is_uncertain(cells: Iterable[Any]) -> bool:
    return any(str(cell) in _MINUS_ONE for cell in cells)


def _find_separator(heading: str, labels: set[str], table: Path) -> str | None:
    """A bar or a semicolon parts labels. A comma or a space occurs in names too, so there the user must say."""
    for mark in "|;":
        if any(mark in label for label in labels):
            return mark
    for mark in ", ":
        parts = {label: frozenset(part.strip() for part in label.split(mark)) for label in sorted(labels)}
        known = set(parts.values())
        several = [label for label in parts if len(parts[label]) > 1]
        extending = [label for label in several if any(parts[label] - {part} in known for part in parts[label])]
        made_of_labels = [
            label for label in several if all(part in labels or part.isdecimal() for part in parts[label])
        ]
        if made_of_labels or 2 * len(extending) > len(several) or (several and column_key(heading) == "tags"):
            example = (made_of_labels or extending or several)[0]
            raise LayoutError(
                f"{example!r}, in the column {heading!r} of {table}, may be one label or several",
                Remedy(f"To part the labels at each {mark!r}", {"label_separator": mark}),
                Remedy("To read each cell as one label", {"label_separator": "none"}),
            )
    return None


def _clean(cell: Any) -> Any:
    if isinstance(cell, str) and cell.startswith('{"choices"'):  # as Label Studio writes several
        cell = re.findall(r'"(.*?)"', cell)[1:]
    if isinstance(cell, list):
        return [tidy_name(item) for item in cell if not is_blank(item)]
    return None if is_blank(cell) else tidy_name(cell)


def _check_class_numbers(heading: str, numbers: set[str], options: ReadOptions, table: Path) -> None:
    words = letter_words(heading)
    is_called_label = options.label_column or words & (LABEL_WORDS | {"id"})
    is_list_of_ids = words & LABEL_WORDS and any("," in number for number in numbers)
    is_quantity = _holds_fractions(list(numbers)) and not is_list_of_ids
    if is_quantity or (len(numbers) > _MAX_NUMBERED_CLASSES and not is_called_label):
        raise LayoutError(
            f"the column {heading!r} of {table} holds a number for each image. {REGRESSION_NOTE}",
            Remedy("To predict that number", {"target": VALUES, "label_column": heading}),
            Remedy("If each number is a class", {"label_column": heading}),
        )


def read_labels(columns: Columns, options: ReadOptions, source: Table, warnings: list[str]) -> list[Any]:
    """For each row of the chosen columns: a name, a list of names, or None."""
    table = source.file
    if len(columns) > 1:
        return _read_marks(columns, options, table, warnings)
    ((heading, column),) = columns.items()
    if source.is_result:  # `predict` puts an apostrophe before what a spreadsheet would take for a formula
        column = [re.sub("^'(?=[=+@-])", "", cell) if isinstance(cell, str) else cell for cell in column]
    cells = [_clean(cell) for cell in column]
    if any(str(cell).startswith(('{"', "['{\"")) for cell in cells):
        raise LayoutError(f"the column {heading!r} of {table} holds records, such as boxes, and no classes")
    texts = {cell for cell in cells if isinstance(cell, str)}
    if all(map(NUMBER.fullmatch, texts)) and not options.label_separator:
        _check_class_numbers(heading, texts, options, table)
        cells = [cell.removesuffix(".0") if isinstance(cell, str) else cell for cell in cells]  # pandas' whole numbers
    separator = options.label_separator
    if separator is None:
        separator = _find_separator(heading, texts, table)
    if separator and separator != "none":
        return [_clean(cell.split(separator)) if isinstance(cell, str) else cell for cell in cells]
    if any(isinstance(cell, list) for cell in cells):
        return [[cell] if isinstance(cell, str) else cell for cell in cells]
    return cells
