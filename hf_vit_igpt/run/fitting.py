"""The stage that trains the model."""

import time
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from transformers import TrainerCallback

from ..hub.loading import load_weights
from ..models.errors import InputError
from ..outputs.files import explain_write_errors
from ..outputs.folders import remove
from ..tasks.base.inference import Model
from ..tasks.base.scoring import Evaluator
from ..tasks.base.training import InitialModel, Recipe, TaskTraining
from ..training.time_estimate import AnnounceDuration
from ..training.trainer import VisionTrainer
from .fold_record import SaveOutOfFold
from .folder import RunFolder
from .folds import CrossValidation
from .recipe import recipe_text
from .spec import RunSpec
from .splits import Splits
from .time_limit import TimeBudget
from .trainer import build_trainer, take_steps


@dataclass(frozen=True, kw_only=True)
class FittedModel:
    # In the main process this is the model as it loads from its saved files: whole, merged and in float32.
    # Its scores are therefore exactly those that `evaluate` gives later.
    model: Model
    trainer: VisionTrainer
    evaluator: Evaluator
    recipe: Recipe  # as it was carried out: a time limit may have left no steps
    seconds: float


class _SaveRecipeOnceResumed(TrainerCallback):
    """A flag with which the checkpoint does not load must stay out of the recipe, or each later try would read it."""

    def __init__(self, folder: RunFolder, text: str) -> None:
        self._folder = folder
        self._text = text

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._folder.save_recipe(self._text)


def fit_model(
    spec: RunSpec,
    task_training: TaskTraining,
    initial: InitialModel,
    splits: Splits,
    recipe: Recipe,
    cross_validation: CrossValidation,
    budget: TimeBudget | None,
) -> FittedModel:
    """Train the model, and write it to the run's staging folder."""
    if cross_validation.mean_weights is not None:
        initial.model.load_state_dict(cross_validation.mean_weights, strict=False)
    trainer = build_trainer(spec, initial, splits, recipe)
    if cross_validation.out_of_fold is not None:
        trainer.add_callback(SaveOutOfFold(cross_validation.out_of_fold))
    if not cross_validation.has_begun_run:
        trainer.add_callback(AnnounceDuration(len(splits.datasets.get("validation", ()))))
    evaluator = _build_evaluator(spec, trainer)
    if splits.held_out:
        evaluator.inference.metric()  # what scoring lacks should stop the run now, and not at its end
    if trainer.is_world_process_zero() and not cross_validation.has_begun_run:
        text = recipe_text(spec, splits, recipe)
        spec.folder.begin(text)
        if spec.folder.resumes_in_place:
            trainer.add_callback(_SaveRecipeOnceResumed(spec.folder, text))
    trainer.accelerator.wait_for_everyone()

    takes_steps = recipe.takes_steps
    if budget is not None:
        takes_steps = takes_steps and budget.has_time_for_steps
        trainer.args.time_limit = budget.seconds_for_steps()
    recipe = replace(recipe, takes_steps=takes_steps)
    started = time.monotonic()
    try:
        task_training.fit(partial(take_steps, spec, trainer), initial, splits.datasets, recipe)
    except InputError:
        if trainer.is_world_process_zero():
            spec.folder.abandon()
        raise
    seconds = time.monotonic() - started + cross_validation.seconds
    model = _write_and_reload(spec, trainer)
    return FittedModel(model=model, trainer=trainer, evaluator=evaluator, recipe=recipe, seconds=seconds)


def _build_evaluator(spec: RunSpec, trainer: VisionTrainer) -> Evaluator:
    assert trainer.task_data is not None and trainer.inference is not None
    return Evaluator(
        task=spec.task,
        task_data=trainer.task_data,
        inference=trainer.inference,
        batch_size=trainer.args.per_device_eval_batch_size,
        num_workers=spec.request.num_workers,
    )


def _write_and_reload(spec: RunSpec, trainer: VisionTrainer) -> Model:
    staging = spec.folder.staging
    with explain_write_errors(spec.folder.path, ". What it held is unchanged"):
        if trainer.is_world_process_zero():
            remove(staging)
            staging.mkdir(parents=True)
        trainer.write_model(staging)  # under FSDP, every process hands over its part
    if not trainer.is_world_process_zero():
        return trainer.network
    return load_weights(spec.model_class, str(staging)).to(trainer.args.device)
