"""A cross-validated score, for data too small to spare a validation split."""

from collections.abc import Callable
from typing import Any

import numpy as np
from datasets import Dataset, DatasetDict

from ..data.groups import group_numbers
from ..data.splits import folds_of, split_off, strata
from ..metrics.calibration import interval
from ..models.errors import InputError
from ..training.console import print_status


def cross_validate(
    images: Dataset, count: int, seed: int, run_fold: Callable[[DatasetDict, int], tuple[dict[str, Any], float]]
) -> tuple[dict[str, Any], float]:
    """The folds' mean scores, by their sizes, and their mean temperature. `run_fold` is told how many runs are left."""
    groups = group_numbers(images)
    if len(np.unique(groups)) < count:
        raise InputError(f"folds={count} needs as many groups of images, but there are {len(np.unique(groups))}")
    folds, runs = folds_of(groups, strata(images), count, seed), []
    for fold in range(count):
        print_status(f"Fold {fold + 1} of {count}.")
        runs.append(run_fold(split_off({"train": images}, folds == fold), count - fold + 1))
    scores, temperatures = zip(*runs, strict=True)
    sizes = [each["num_images"] for each in scores]
    names = [name for name in scores[0] if all(isinstance(each.get(name), float) for each in scores)]
    means = {name: float(np.average([each[name] for each in scores], weights=sizes)) for name in names}
    pooled = {"num_images": sum(sizes), **means, "accuracy_interval": interval(means["accuracy"], groups)}
    return pooled | {"folds": [each["accuracy"] for each in scores]}, float(np.exp(np.log(temperatures).mean()))
