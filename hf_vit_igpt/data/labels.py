"""Class labels: one numbering for all splits, and matching it to a model's by name."""

import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from datasets import ClassLabel, Dataset, List

from ..models.errors import InputError

logger = logging.getLogger(__name__)

UNLABELLED = -1
REGRESSION_NOTE = "To predict a number, train the regression task"
_LONG_LIST = 500
_BLANKS = ("", "nan", "null", "#n/a", "<na>")
_MARKS = dict.fromkeys((0, "0", "0.", "0.0", "false"), False) | dict.fromkeys((1, "1", "1.", "1.0", "true"), True)


def class_names(dataset: Dataset) -> list[str] | None:
    feature = dataset.features.get("label")
    return getattr(getattr(feature, "feature", feature), "names", None)


def is_multi_label(dataset: Dataset) -> bool:
    return hasattr(dataset.features.get("label"), "feature")


def natural_order(name: str) -> tuple[list[Any], str]:
    """Sorts class 2 before class 10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))], name


def tidy_name(name: str) -> str:
    """Without the no-break spaces and invisible characters that pasted text brings."""
    return " ".join(re.sub("[\u200b\u2060\ufeff]", "", name).split())


def is_blank(value: Any) -> bool:
    """How tables and their writers say that there is no label. `NA` and `None` may be classes."""
    return value is None or value != value or (isinstance(value, str) and tidy_name(value).lower() in _BLANKS)


def to_name(value: Any) -> str:
    if isinstance(value, float) and not value.is_integer():
        raise InputError(f"the label {value} is a fraction, and no class. {REGRESSION_NOTE}")
    return str(int(value) if isinstance(value, float) else value)


def _is_multi_hot(rows: list[Any]) -> bool:
    """Rows such as [0, 1, 0] mark classes; as lists of classes they would all say the same."""
    filled = [row for row in rows if row is not None]
    lengths = {len(row) for row in filled}
    return all(value in _MARKS for row in filled for value in row) and len(lengths) == 1 and min(lengths) > 1


def _read_names(dataset: Dataset, are_checked: bool) -> tuple[list[Any], list[str]]:
    """Each row's class name, list of names or None, and the classes that the column declares."""
    rows = dataset["label"][:]
    declared = class_names(dataset) or []
    if is_multi_label(dataset) and not declared and _is_multi_hot(rows):
        declared = [str(index) for index in range(len(next(filter(None, rows))))]
        rows = [None if row is None else [index for index, mark in enumerate(row) if _MARKS[mark]] for row in rows]

    def to_names(value: Any) -> Any:
        if isinstance(value, list):
            return [name for name in map(to_names, value) if name is not None]
        if value is None or value == UNLABELLED:
            return None
        if declared:
            return declared[value]
        if are_checked:
            return value
        return None if is_blank(value) else tidy_name(to_name(value))

    return [to_names(row) for row in rows], declared


def _warn_of_spellings(names: Sequence[str]) -> None:
    seen: dict[str, str] = {}
    for name in names:
        plain = unicodedata.normalize("NFKC", name).casefold().strip(" .")
        if len(plain) > 1 and seen.setdefault(plain, name) != name:  # A and a are two letters
            logger.warning(f"{seen[plain]!r} and {name!r} count as two classes; if they are one, spell them alike.")
            return


def encode_labels(splits: dict[str, Dataset], are_checked: bool = False) -> dict[str, Dataset]:
    """Labels that a layout has read `are_checked`, and stay as they are: a folder may be named null."""
    splits = dict(splits)
    labelled = {}
    for split, dataset in splits.items():
        if "label" in dataset.features:
            rows, declared = _read_names(dataset, are_checked)
            if any(row is not None for row in rows):
                labelled[split] = rows, declared
            else:  # test splits on the Hub often withhold their labels
                splits[split] = dataset.remove_columns("label")
    declarations = [declared for _, declared in labelled.values()]
    if all(class_names(splits[split]) == declarations[0] for split in labelled):
        return splits

    used = {name for rows, _ in labelled.values() for row in rows for name in (row if isinstance(row, list) else [row])}
    declared_names = [name for declared in declarations for name in declared]
    names = list(dict.fromkeys([*declared_names, *sorted(used - {None}, key=natural_order)]))
    _warn_of_spellings(names)
    ids = {None: UNLABELLED} | {name: index for index, name in enumerate(names)}
    for split, (rows, _) in labelled.items():
        encoded: list[Any]
        if is_multi_label(splits[split]):
            feature = List(ClassLabel(names=names))
            encoded = [None if row is None else [ids[name] for name in row] for row in rows]
        else:
            feature = ClassLabel(names=names)
            encoded = [ids[row] for row in rows]
        splits[split] = splits[split].remove_columns("label").add_column("label", encoded, feature=feature)
    return splits


def _short_name(name: str) -> str:
    """ImageNet's classes go by the first of several names, or by all, as in `tench, Tinca tinca`."""
    return tidy_name(name.partition(",")[0].replace("_", " ")).lower()


def are_same_classes(first: Sequence[str], second: Sequence[str]) -> bool:
    """In the same order. In a long list a few names may be spelled otherwise, as `crane` and `crane2` are."""
    if len(first) != len(second) or len(first) < _LONG_LIST:
        return list(first) == list(second)
    pairs = zip(map(_short_name, first), map(_short_name, second), strict=True)
    differing = [(one, other) for one, other in pairs if one != other]
    are_variants = all(one.startswith(other) or other.startswith(one) for one, other in differing)
    return are_variants and 10 * len(differing) < _LONG_LIST


def _find_by_name(names: dict[int, str], model_names: Sequence[str]) -> dict[int, list[int]]:
    """For each of the data's classes, the model's that have its name, in the most exact spelling that any has."""
    spellings: list[Callable[[str], str]] = [str, tidy_name]
    if len(model_names) >= _LONG_LIST:
        spellings.append(_short_name)
    matches: dict[int, list[int]] = {index: [] for index in names}
    for spell in spellings:
        model_ids = defaultdict(list)
        for index, name in enumerate(model_names):
            model_ids[spell(name)].append(index)
        matches = {index: found or model_ids[spell(names[index])] for index, found in matches.items()}
    return matches


def match_classes(data_names: Sequence[str], model_names: Sequence[str], used: Iterable[int]) -> dict[int, int]:
    """The model's id for each of the data's `used` ids: by name, or by number where the data has only numbers."""
    if are_same_classes(data_names, model_names):
        return {index: index for index in used}
    names = {index: data_names[index] for index in used}
    matches = _find_by_name(names, model_names)
    unknown = [names[index] for index, found in matches.items() if not found]
    if not unknown:
        if twice := [names[index] for index, found in matches.items() if len(found) > 1]:
            raise InputError(f"the model has several classes named {twice[0]!r}; label the data with class ids instead")
        return {index: found[0] for index, found in matches.items()}
    are_ids = all(name.isdecimal() and int(name) < len(model_names) for name in names.values())
    if are_ids and not any(name.isdecimal() for name in model_names):
        logger.warning(f"The labels are numbers, so they are read as the model's class ids: 0 is {model_names[0]!r}.")
        return {index: int(name) for index, name in names.items()}
    raise InputError(
        f"the data has classes that the model lacks: {format_list(unknown)}. "
        f"The model's classes are {format_list(model_names)}"
    )


def format_list(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:8])) + (f" and {len(names) - 8} more" if len(names) > 8 else "")
