"""Class labels: one numbering for all splits, and matching it to a model's by name."""

import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from datasets import ClassLabel, Dataset, List

from ..models.errors import InputError

logger = logging.getLogger(__name__)

UNLABELLED = -1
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


def tidied(name: str) -> str:
    """Without the no-break spaces and invisible characters that pasted text brings."""
    return " ".join(re.sub("[\u200b\u2060\ufeff]", "", name).split())


def is_blank(value: Any) -> bool:
    """How tables and their writers say that there is no label. `NA` and `None` may be classes."""
    return value is None or value != value or (isinstance(value, str) and tidied(value).lower() in _BLANKS)


def as_name(value: Any) -> str:
    if isinstance(value, float) and not value.is_integer():
        raise InputError(f"the label {value} is a fraction; labels must name classes")
    return str(int(value) if isinstance(value, float) else value)


def _is_multi_hot(rows: list[Any]) -> bool:
    """Rows such as [0, 1, 0] mark classes; as lists of classes they would all say the same."""
    filled = [row for row in rows if row is not None]
    lengths = {len(row) for row in filled}
    return all(value in _MARKS for row in filled for value in row) and len(lengths) == 1 and min(lengths) > 1


def _names_by_row(dataset: Dataset, are_checked: bool) -> tuple[list[Any], list[str]]:
    """Each row's class name, list of names or None, and the classes that the column declares."""
    rows, declared = dataset["label"][:], class_names(dataset) or []
    if is_multi_label(dataset) and not declared and _is_multi_hot(rows):
        declared = [str(index) for index in range(len(next(filter(None, rows))))]
        rows = [row and [index for index, flag in enumerate(row) if _MARKS[flag]] for row in rows]

    def name(value: Any) -> Any:
        if isinstance(value, list):
            return [each for each in map(name, value) if each is not None]
        if value == UNLABELLED or (value is None if are_checked else is_blank(value)):
            return None
        return declared[value] if declared else value if are_checked else tidied(as_name(value))

    return [name(row) for row in rows], declared


def _warn_of_spellings(names: Sequence[str]) -> None:
    seen: dict[str, str] = {}
    for name in names:
        plain = unicodedata.normalize("NFKC", name).casefold().strip(" .")
        if len(plain) > 1 and seen.setdefault(plain, name) != name:  # A and a are two letters
            logger.warning(f"{seen[plain]!r} and {name!r} count as two classes; if they are one, spell them alike.")
            return


def encode_labels(splits: dict[str, Dataset], are_checked: bool = False) -> dict[str, Dataset]:
    """Labels that a layout has read `are_checked`, and stay as they are: a folder may be named null."""
    splits, labelled = dict(splits), {}
    for split, dataset in splits.items():
        if "label" in dataset.features:
            rows, declared = _names_by_row(dataset, are_checked)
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
        if is_multi_label(splits[split]):
            feature, encoded = List(ClassLabel(names=names)), [row and [ids[name] for name in row] for row in rows]
        else:
            feature, encoded = ClassLabel(names=names), [ids[row] for row in rows]
        splits[split] = splits[split].remove_columns("label").add_column("label", encoded, feature=feature)
    return splits


def _synonyms(name: str) -> list[str]:
    """ImageNet's classes go by the first of several names, or by all, as in `tench, Tinca tinca`."""
    return [tidied(each.replace("_", " ")).lower() for each in name.split(",")]


def are_same_classes(first: Sequence[str], second: Sequence[str]) -> bool:
    """In the same order. In a long list a few names may be spelled otherwise, as `crane` and `crane2` are."""
    if len(first) != len(second):
        return False
    ours, theirs = ([_synonyms(name)[0] for name in names] for names in (first, second))
    differing = [(one, other) for one, other in zip(ours, theirs, strict=True) if one != other]
    are_variants = all(one.startswith(other) or other.startswith(one) for one, other in differing)
    return list(first) == list(second) or (len(first) >= _LONG_LIST > 10 * len(differing) and are_variants)


def match_classes(data_names: Sequence[str], model_names: Sequence[str], used: Iterable[int]) -> dict[int, int]:
    """The model's id for each of the data's `used` ids: by name, or by number where the data has only numbers."""
    if are_same_classes(data_names, model_names):
        return {index: index for index in used}
    names = {index: data_names[index] for index in used}
    known: list[dict[str, list[int]]] = [defaultdict(list) for _ in range(3)]
    for index, name in enumerate(model_names):
        known[0][name].append(index)
        known[1][tidied(name)].append(index)
        if len(model_names) >= _LONG_LIST:
            known[2][_synonyms(name)[0]].append(index)
    matches = {
        index: known[0].get(name) or known[1].get(tidied(name)) or known[2].get(_synonyms(name)[0], [])
        for index, name in names.items()
    }
    unknown = [names[index] for index, found in matches.items() if not found]
    if not unknown:
        if twice := [names[index] for index, found in matches.items() if found[1:]]:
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
