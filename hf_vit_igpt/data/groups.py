"""Groups of images that must stay on one side of a split: a patient's, a burst's, or copies of one another."""

import posixpath
import re

import numpy as np
from datasets import Dataset
from scipy.cluster.hierarchy import fcluster, linkage

from ..models.errors import InputError, as_input_error
from .duplicates import joined
from .rows import image_names
from .splits import GROUP

# Cosine distances of centred features. Under the first, the exposures of one object mostly fall together.
_DISTANCES = (0.6, 0.5, 0.4, 0.3, 0.2, 0.1, 0.0)


def _normalize_name(column: str) -> str:
    return re.sub(r"[\s-]+", "_", column.lower())


def group_column(dataset: Dataset, group_by: str) -> str | None:
    """The column that `group_by` names, in any letter case: `patient_id` finds `Patient ID`."""
    wanted = _normalize_name(group_by)
    if wanted == "image":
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


def grouped_by(dataset: Dataset, group_by: str, root: str | None, is_needed: bool) -> Dataset:
    """Group the rows by a column, or by what a regular expression finds in each path below the folder `root`.

    A held-out split, for which groups are not `is_needed`, stays as it is if none of its rows has a group.
    """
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
    if GROUP not in dataset.features:
        return np.arange(len(dataset))
    return np.unique(dataset[GROUP][:], return_inverse=True)[1]


def merge_groups(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Rows are together if either grouping has them so."""
    _, leaders, places = np.unique(second, return_index=True, return_inverse=True)
    return joined(np.unique(first, return_inverse=True)[1], np.arange(len(first)), leaders[places])


def lookalike_groups(features: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Clusters within each class. Linking single pairs would chain most images together, so averages are linked."""
    centred = features - features.mean(0)
    centred += 1e-6 * ~centred.any(1, keepdims=True)
    groups = np.arange(len(features))
    for rows in (np.flatnonzero(classes == each) for each in np.unique(classes)):
        if len(rows) < 2:
            continue
        tree = linkage(centred[rows], "average", "cosine")
        for distance in _DISTANCES:
            clusters = fcluster(tree, distance, "distance") - 1
            if np.bincount(clusters).max() <= len(rows) / (3 if distance > 0.3 else 2):  # or it is the class itself
                groups[rows] = rows[np.unique(clusters, return_index=True)[1]][clusters]
                break
    return groups
