"""Groups of images that must stay on one side of a split: a patient's, a burst's, or copies of one another."""

import posixpath
import re

import numpy as np
from datasets import Dataset

from ..models.errors import InputError, as_input_error
from .duplicate_search import find_duplicates
from .lookalikes import find_lookalikes
from .partitions import merge_groups, renumber_groups
from .rows import image_names
from .splits import GROUP, strata

# Values of `group_by` that name no column and no pattern.
DUPLICATES = "duplicates"
LOOKALIKES = "lookalikes"
AUTOMATIC_GROUPINGS = (DUPLICATES, LOOKALIKES)


def _normalize_name(column: str) -> str:
    return re.sub(r"[\s-]+", "_", column.lower())


def group_column(dataset: Dataset, group_by: str) -> str | None:
    """The column that `group_by` names, in any letter case: `patient_id` finds `Patient ID`."""
    wanted = _normalize_name(group_by)
    if wanted == "image" or group_by in AUTOMATIC_GROUPINGS:
        return None
    return next((name for name in dataset.features if _normalize_name(name) == wanted), None)


def with_groups(dataset: Dataset, groups: list | np.ndarray) -> Dataset:
    """The dataset with each row's group in the column GROUP."""
    if GROUP in dataset.features:
        dataset = dataset.remove_columns(GROUP)
    return dataset.add_column(GROUP, [str(group) for group in groups])


def _path_below(root: str | None, path: str) -> str:
    """The path from the data's folder, with forward slashes, so that one pattern serves on every system."""
    path = path.replace("\\", "/")
    if root is None:
        return path
    return posixpath.relpath(path, root.replace("\\", "/"))


def _match_group(pattern: re.Pattern[str], path: str) -> str | None:
    """What the pattern captures in the path. The file's name is tried too, so that `^` can mean its start."""
    match = pattern.search(path) or pattern.search(posixpath.basename(path))
    if match is None:
        return None
    return "/".join(str(part) for part in match.groups() or [match[0]])


def _find_groups(dataset: Dataset, group_by: str) -> np.ndarray:
    groups = find_duplicates([dataset]).groups
    if group_by == LOOKALIKES:
        groups = merge_groups(groups, find_lookalikes(dataset, strata(dataset)))
    return groups


def grouped_by(dataset: Dataset, group_by: str, root: str | None, is_needed: bool) -> Dataset:
    """Group the rows by a column, by what a regular expression finds in each path below `root`, or automatically.

    `is_needed` is false for a held-out split, which stays as it is unless the data gives its groups.
    """
    if group_by in AUTOMATIC_GROUPINGS:
        return with_groups(dataset, _find_groups(dataset, group_by)) if is_needed else dataset
    column = group_column(dataset, group_by)
    if column is not None:
        groups = dataset[column][:]
        problem = "is empty for"
    elif "image" in dataset.features:
        with as_input_error(f"group_by={group_by!r} is neither a column nor a regular expression", re.error):
            pattern = re.compile(group_by)
        paths = image_names(dataset, range(len(dataset)))
        groups = [_match_group(pattern, _path_below(root, path)) for path in paths]
        problem = f"is no column (of {', '.join(dataset.features)}), and does not match"
    else:
        return dataset  # a held-out split that lacks the column

    if None not in groups:
        return with_groups(dataset, groups)
    if not is_needed and all(group is None for group in groups):
        return dataset
    row = groups.index(None)
    name = image_names(dataset, [row])[0] if "image" in dataset.features else f"row {row}"
    raise InputError(f"group_by={group_by!r} {problem} {name}")


def group_numbers(dataset: Dataset) -> np.ndarray:
    """Each row's group as a number, in order of first appearance. Without groups, each row is its own."""
    if GROUP not in dataset.features:
        return np.arange(len(dataset))
    # The numbers do not depend on the groups' names, so a resumed run gets the same ones, and so the same folds.
    return renumber_groups(np.array(dataset[GROUP][:]))
