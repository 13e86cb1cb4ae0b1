"""Groups of images that must stay on one side of a split: a patient's, a burst's, or copies of one another."""

import re

import numpy as np
from datasets import Dataset
from scipy.cluster.hierarchy import fcluster, linkage

from ..models.errors import InputError, as_input_error
from .duplicates import joined
from .evidence.cells import key_of
from .rows import image_names
from .splits import GROUP

# Cosine distances of centred features. Under the first, the exposures of one object mostly fall together.
_DISTANCES = (0.6, 0.5, 0.4, 0.3, 0.2, 0.1, 0.0)


def group_column(dataset: Dataset, group_by: str) -> str | None:
    return next((name for name in dataset.features if key_of(name) == key_of(group_by) != "image"), None)


def with_groups(dataset: Dataset, groups: list | np.ndarray) -> Dataset:
    bare = dataset.remove_columns([GROUP] if GROUP in dataset.features else [])
    return bare.add_column(GROUP, list(map(str, groups)))


def grouped_by(dataset: Dataset, group_by: str, root: str | None, is_needed: bool) -> Dataset:
    """By a column, or by what a regular expression finds in each path. A held-out split may lack both."""
    if column := group_column(dataset, group_by):
        found = [None if value is None else str(value) for value in dataset[column][:]]
    elif "image" not in dataset.features:
        return dataset  # a held-out split that lacks the column
    else:
        with as_input_error(f"group_by={group_by!r} is neither a column nor a regular expression", re.error):
            pattern = re.compile(group_by)
        paths = [name.removeprefix(f"{root}/") for name in image_names(dataset, range(len(dataset)))]
        matches = (pattern.search(path) or pattern.search(path.rpartition("/")[2]) for path in paths)
        found = [match and "/".join(map(str, match.groups() or [match[0]])) for match in matches]
    if None not in found:
        return with_groups(dataset, found)
    if not is_needed and not any(found):
        return dataset
    row = found.index(None)
    name = image_names(dataset, [row])[0] if "image" in dataset.features else f"row {row}"
    reason = "is empty for" if column else f"is no column (of {', '.join(dataset.features)}), and does not match"
    raise InputError(f"group_by={group_by!r} {reason} {name}")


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
