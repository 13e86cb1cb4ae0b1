"""Cross-validation: the middle stages of `train()`, once for each fold."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..console import print_status
from ..data.groups import group_numbers
from ..data.splits import assign_folds, split_off, strata
from ..models.errors import InputError
from ..tasks.base.training import TaskResults
from .evaluation import evaluate_splits
from .fitting import fit_model
from .folder import RunFolder, open_run_folder
from .model import init_model
from .recipe import choose_recipe
from .soft_labels import add_soft_labels
from .spec import RunSpec
from .splits import Splits, keep_scorable_splits

_FINAL_RUN_ARGUMENTS = ("push_to_hub", "report_to")  # a fold publishes nothing


@dataclass(frozen=True, kw_only=True)
class CrossValidation:
    """Both fields are empty for a run without folds."""

    scores: Mapping[str, Any]
    fold_results: Sequence[TaskResults]


def cross_validate(spec: RunSpec, splits: Splits) -> CrossValidation:
    if spec.folds is None:
        return CrossValidation(scores={}, fold_results=[])
    images = splits.datasets["train"]
    groups = group_numbers(images)
    num_groups = len(np.unique(groups))
    if num_groups < spec.folds:
        raise InputError(f"folds={spec.folds} needs as many groups of images, but there are {num_groups}")
    fold_of_row = assign_folds(groups, strata(images), spec.folds, spec.data_options.get("split_seed", 0))

    fold_scores = []
    fold_results = []
    for fold in range(spec.folds):
        print_status(f"Fold {fold + 1} of {spec.folds}.")
        fold_splits = replace(splits, datasets=split_off({"train": images}, fold_of_row == fold))
        with open_run_folder(None) as folder:
            fold_spec = _spec_for_fold(spec, folder, num_runs_left=spec.folds - fold + 1)
            task_training = fold_spec.make_task_training()
            initial = init_model(fold_spec, task_training, fold_splits)
            if fold == 0:  # a fault in the test split should stop the run now, and not after the last fold
                keep_scorable_splits(fold_spec, splits, initial)
            fold_splits = add_soft_labels(fold_spec, fold_splits, initial)
            recipe = choose_recipe(fold_spec, task_training, initial, fold_splits)
            fitted = fit_model(fold_spec, task_training, initial, fold_splits, recipe)
        fold_results.append(task_training.finalize(fitted.model, initial, fold_splits.datasets, recipe, []))
        fold_scores.append(evaluate_splits(fitted, fold_splits, with_report=False)["validation"].scores)
    pooled = _pool_scores(spec, fold_scores, groups)
    pooled["folds"] = [scores[spec.task.main_metric_for(fitted.model.config)] for scores in fold_scores]
    return CrossValidation(scores=pooled, fold_results=fold_results)


def _spec_for_fold(spec: RunSpec, folder: RunFolder, num_runs_left: int) -> RunSpec:
    """A fold starts afresh, and gets an equal part of the time that is left for the folds and the final run."""
    deadline = spec.request.deadline
    if deadline is not None:
        now = time.monotonic()
        deadline = now + (deadline - now) / num_runs_left
    arguments = {
        name: value for name, value in spec.request.training_arguments.items() if name not in _FINAL_RUN_ARGUMENTS
    }
    request = replace(spec.request, training_arguments=arguments, deadline=deadline, is_resumed=False)
    return replace(spec, folder=folder, request=request, saved_recipe=None)


def _pool_scores(spec: RunSpec, fold_scores: Sequence[Mapping[str, Any]], groups: np.ndarray) -> dict[str, Any]:
    """The mean of each score, weighted by the folds' sizes."""
    sizes = [scores["num_images"] for scores in fold_scores]
    pooled: dict[str, Any] = {"num_images": sum(sizes)}
    for name in fold_scores[0]:
        values = [scores.get(name) for scores in fold_scores]
        if all(isinstance(value, float) for value in values):
            pooled[name] = float(np.average(np.array(values), weights=sizes))
    pooled |= spec.task.inference.confidence_intervals(pooled, groups)
    return pooled
