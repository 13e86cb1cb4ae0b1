"""Cross-validation: every training image is predicted by a model that saw neither it nor its group."""

import copy
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from datasets import Dataset
from torch import Tensor

from ..console import print_status
from ..data.splits import split_off
from ..models.errors import InputError
from ..tasks.base.held_out import HeldOutPredictions, Predictions
from ..tasks.base.inference import Model
from ..tasks.base.training import InitialModel, Recipe, TaskTraining
from ..training.time_estimate import AnnounceDuration
from .fold_record import decode_out_of_fold, read_fold_record
from .folder import RunFolder, open_run_folder
from .model import init_model
from .recipe import recipe_text
from .soft_labels import add_soft_labels
from .spec import RunSpec
from .splits import Splits
from .time_limit import TimeBudget
from .trainer import build_trainer, take_steps

_FINAL_RUN_ARGUMENTS = ("push_to_hub", "report_to")  # a fold publishes nothing


@dataclass(frozen=True, kw_only=True)
class CrossValidation:
    """What the folds leave to the last run. A run without folds has the defaults."""

    out_of_fold: HeldOutPredictions | None = None
    mean_weights: Mapping[str, Tensor] | None = None  # of the trained parameters, if the last run starts from them
    has_begun_run: bool = False  # whether the first fold has saved the recipe, and said how long the run will take
    seconds: float = 0.0


def cross_validate(
    spec: RunSpec,
    task_training: TaskTraining,
    initial: InitialModel,
    splits: Splits,
    recipe: Recipe,
    budget: TimeBudget | None,
) -> CrossValidation:
    """`initial.model` keeps its weights. A resumed run reads the predictions from its checkpoint, if they are there."""
    if splits.folds is None:
        return CrossValidation()
    images = splits.datasets["train"]
    if spec.folder.checkpoint is not None:
        saved = decode_out_of_fold(read_fold_record(spec.folder.checkpoint), images)
        if saved is not None:
            return CrossValidation(out_of_fold=saved)
        initial = _load_starting_model(spec, task_training, initial, splits)

    seconds_per_fold = None if budget is None else budget.seconds_per_fold
    takes_steps = recipe.takes_steps and seconds_per_fold != 0
    averages = takes_steps and recipe.averages_folds and spec.folder.checkpoint is None
    mean_weights: dict[str, Tensor] = {}
    parts = []
    started = time.monotonic()
    for fold in range(splits.num_folds):
        model = None
        if takes_steps:
            print_status(f"Fold {fold + 1} of {splits.num_folds}.")
            model = _train_fold(spec, initial, splits, recipe, fold, seconds_per_fold)
            if averages:
                _add_to_mean(mean_weights, model, splits.num_folds)
        parts.append(task_training.predict_fold(model, initial, images, splits.folds == fold, recipe))
    return CrossValidation(
        out_of_fold=replace(_join_folds(parts, splits.folds, images, initial), is_fine_tuned=takes_steps),
        mean_weights=mean_weights or None,
        has_begun_run=takes_steps and spec.folder.checkpoint is None,
        seconds=time.monotonic() - started,
    )


def _load_starting_model(
    spec: RunSpec, task_training: TaskTraining, resumed: InitialModel, splits: Splits
) -> InitialModel:
    """A checkpoint has been trained on every image, so no fold can start from it."""
    if spec.request.is_pretrained and resumed.load_pretrained is None:
        raise InputError("each fold starts from the run's first model, which was in memory; give it again as model")
    fresh_spec = replace(spec, folder=RunFolder(path=spec.folder.path, work=spec.folder.work))
    return replace(init_model(fresh_spec, task_training, splits), processor=resumed.processor)


def _train_fold(
    spec: RunSpec, initial: InitialModel, splits: Splits, recipe: Recipe, fold: int, seconds: float | None
) -> Model:
    assert splits.folds is not None
    fold_initial = replace(initial, model=copy.deepcopy(initial.model))
    datasets = split_off({"train": splits.datasets["train"]}, splits.folds == fold)
    fold_splits = add_soft_labels(spec, replace(splits, datasets=datasets), fold_initial)
    fold_recipe = replace(recipe, training_arguments=_fold_arguments(recipe, seconds))
    with open_run_folder(None) as folder:
        fold_spec = replace(spec, folder=folder)
        trainer = build_trainer(fold_spec, fold_initial, fold_splits, fold_recipe)
        if fold == 0 and spec.folder.checkpoint is None:
            spec.folder.begin(recipe_text(spec, splits, recipe))
            num_others = splits.num_folds - 1
            last_run = splits.num_folds / num_others / recipe.fold_schedule_fraction
            trainer.add_callback(AnnounceDuration(work_after=num_others + last_run))
        try:
            take_steps(fold_spec, trainer)
        except InputError:
            spec.folder.abandon()
            raise
    return trainer.plain_model()


def _fold_arguments(recipe: Recipe, seconds: float | None) -> dict[str, Any]:
    arguments = {name: value for name, value in recipe.training_arguments.items() if name not in _FINAL_RUN_ARGUMENTS}
    arguments.update(eval_strategy="no", save_strategy="no", time_limit=seconds)
    if arguments.get("max_steps", -1) > 0:
        arguments["max_steps"] = math.ceil(arguments["max_steps"] * recipe.fold_schedule_fraction)
    elif arguments["num_train_epochs"] > 1:
        arguments["num_train_epochs"] = max(1, arguments["num_train_epochs"] * recipe.fold_schedule_fraction)
    return arguments


def _add_to_mean(mean_weights: dict[str, Tensor], model: Model, num_folds: int) -> None:
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            mean_weights[name] = mean_weights.get(name, 0) + parameter.detach().cpu() / num_folds


def _join_folds(
    parts: list[Predictions], folds: np.ndarray, images: Dataset, initial: InitialModel
) -> HeldOutPredictions:
    """From one fold after another, to the order of `images`."""
    tensors: dict[str, Any] = {}
    for name, tensor in parts[0].tensors().items():
        tensors[name] = tensor.new_empty(len(folds), *tensor.shape[1:])
    for fold, part in enumerate(parts):
        for name, tensor in part.tensors().items():
            tensors[name][folds == fold] = tensor
    return HeldOutPredictions(**tensors, images=images, folds=folds, is_unseen=initial.find_unseen(images))
