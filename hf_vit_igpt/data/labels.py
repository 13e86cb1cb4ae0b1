"""Class labels: one numbering for all splits, and matching it to a model's by name."""

import logging
import re
from collections.abc import Iterable, Sequence
from typing import Any

from datasets import ClassLabel, Dataset, List

from ..models.errors import InputError

logger = logging.getLogger(__name__)

UNLABELLED = -1
_MARKS = dict.fromkeys((0, "0", "0.", "0.0", "false"), False) | dict.fromkeys((1, "1", "1.", "1.0", "true"), True)


def class_names(dataset: Dataset) -> list[str] | None:
    feature = dataset.features.get("label")
    return getattr(getattr(feature, "feature", feature), "names", None)


def is_multi_label(dataset: Dataset) -> bool:
    return hasattr(dataset.features.get("label"), "feature")


def natural_order(name: str) -> tuple[list[Any], str]:
    """Sorts class 2 before class 10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))], name


def as_name(value: Any) -> str:
    if isinstance(value, float) and not value.is_integer():
        raise InputError(f"the label {value} is a fraction; labels must name classes")
    return str(int(value) if isinstance(value, float) else value)


def _is_multi_hot(rows: list[Any]) -> bool:
    """Rows such as [0, 1, 0] mark classes; as lists of classes they would all say the same."""
    filled = [row for row in rows if row is not None]
    lengths = {len(row) for row in filled}
    return all(value in _MARKS for row in filled for value in row) and len(lengths) == 1 and min(lengths) > 1


def _names_by_row(dataset: Dataset) -> tuple[list[Any], list[str]]:
    """Each row's class name, list of names or None, and the classes that the column declares."""
    rows, declared = dataset["label"][:], class_names(dataset) or []
    if is_multi_label(dataset) and not declared and _is_multi_hot(rows):
        declared = [str(index) for index in range(len(next(filter(None, rows))))]
        rows = [row and [index for index, flag in enumerate(row) if _MARKS[flag]] for row in rows]

    def name(value: Any) -> Any:
        if isinstance(value, list):
            return [name(item) for item in value]
        if value is None or value == UNLABELLED:
            return None
        return declared[value] if declared else as_name(value)

    return [name(row) for row in rows], declared


def encode_labels(splits: dict[str, Dataset]) -> dict[str, Dataset]:
    splits, labelled = dict(splits), {}
    for split, dataset in splits.items():
        if "label" in dataset.features:
            rows, declared = _names_by_row(dataset)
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
    ids = {None: UNLABELLED} | {name: index for index, name in enumerate(names)}
    for split, (rows, _) in labelled.items():
        if is_multi_label(splits[split]):
            feature, encoded = List(ClassLabel(names=names)), [row and [ids[name] for name in row] for row in rows]
        else:
            feature, encoded = ClassLabel(names=names), [ids[row] for row in rows]
        splits[split] = splits[split].remove_columns("label").add_column("label", encoded, feature=feature)
    return splits


def match_classes(data_names: Sequence[str], model_names: Sequence[str], used: Iterable[int]) -> dict[int, int]:
    """The model's id for each of the data's `used` ids: by name, or by number where the data has only numbers."""
    if list(data_names) == list(model_names):
        return {index: index for index in used}
    names = {index: data_names[index] for index in used}
    unknown = [name for name in names.values() if name not in model_names]
    if not unknown:
        if twice := [name for name in names.values() if model_names.count(name) > 1]:
            raise InputError(f"the model has several classes named {twice[0]!r}; label the data with class ids instead")
        return {index: model_names.index(name) for index, name in names.items()}
    are_ids = all(name.isdecimal() and int(name) < len(model_names) for name in names.values())
    if are_ids and not any(name.isdecimal() for name in model_names):
        logger.warning(f"The labels are numbers, so they are read as the model's class ids: 0 is {model_names[0]!r}.")
        return {index: int(name) for index, name in names.items()}
    raise InputError(
        f"the data has classes that the model lacks: {some(unknown)}. The model's classes are {some(model_names)}"
    )


def some(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:8])) + (f" and {len(names) - 8} more" if len(names) > 8 else "")
