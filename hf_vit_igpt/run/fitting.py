"""The stage that trains the model."""

import time
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from transformers import PrinterCallback, TrainerCallback
from transformers.trainer import DEFAULT_PROGRESS_CALLBACK

from ..console import print_status
from ..hub.loading import load_weights
from ..models.errors import InputError, as_input_error
from ..outputs.files import explain_write_errors
from ..outputs.folders import remove
from ..tasks.base.inference import Model
from ..tasks.base.scoring import Evaluator
from ..tasks.base.training import InitialModel, Recipe, TaskTraining
from ..training.console import Console
from ..training.rotation import ProtectUserFolders
from ..training.trainer import VisionTrainer
from .arguments import build_training_arguments
from .folder import RunFolder
from .recipe import recipe_text
from .spec import RunSpec
from .splits import Splits
from .time_limit import seconds_for_steps


@dataclass(frozen=True, kw_only=True)
class FittedModel:
    # In the main process this is the model as it loads from its saved files: whole, merged and in float32.
    # Its scores are therefore exactly those that `evaluate` gives later.
    model: Model
    trainer: VisionTrainer
    evaluator: Evaluator
    seconds: float


class _SaveRecipeOnceResumed(TrainerCallback):
    """A flag with which the checkpoint does not load must stay out of the recipe, or each later try would read it."""

    def __init__(self, folder: RunFolder, text: str) -> None:
        self._folder = folder
        self._text = text

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._folder.save_recipe(self._text)


def fit_model(
    spec: RunSpec, task_training: TaskTraining, initial: InitialModel, splits: Splits, recipe: Recipe
) -> FittedModel:
    """Train the model, and write it to the run's staging folder."""
    trainer = _build_trainer(spec, initial, splits, recipe)
    evaluator = _build_evaluator(spec, trainer)
    if splits.held_out:
        evaluator.inference.metric()  # what scoring lacks should stop the run now, and not at its end
    if trainer.is_world_process_zero():
        text = recipe_text(spec, splits, recipe)
        spec.folder.begin(text)
        if spec.folder.resumes_in_place:
            trainer.add_callback(_SaveRecipeOnceResumed(spec.folder, text))
    trainer.accelerator.wait_for_everyone()

    if recipe.takes_steps and trainer.args.time_limit is not None:
        num_images = task_training.num_images_to_finalize(initial, splits.datasets, recipe)
        trainer.args.time_limit = seconds_for_steps(spec, trainer.network, splits, evaluator, num_images)
    started = time.monotonic()
    try:
        task_training.fit(partial(_take_steps, spec, trainer), initial, splits.datasets, recipe)
    except InputError:
        if trainer.is_world_process_zero():
            spec.folder.abandon()
        raise
    seconds = time.monotonic() - started
    return FittedModel(model=_write_and_reload(spec, trainer), trainer=trainer, evaluator=evaluator, seconds=seconds)


def _build_trainer(spec: RunSpec, initial: InitialModel, splits: Splits, recipe: Recipe) -> VisionTrainer:
    train = splits.datasets["train"] if splits.distillation_set is None else splits.distillation_set
    args = build_training_arguments(spec, recipe.training_arguments, train, initial.model.config)
    with explain_write_errors(spec.folder.path), as_input_error("a training argument is wrong", ValueError):
        trainer = VisionTrainer(
            initial.model,
            args,
            train_dataset=train,
            eval_dataset=splits.datasets.get("validation"),
            processing_class=initial.processor,
            task=spec.task.name,
        )
    trainer.remove_callback(PrinterCallback if args.disable_tqdm else DEFAULT_PROGRESS_CALLBACK)
    trainer.add_callback(ProtectUserFolders(spec.folder.path))
    return trainer


def _build_evaluator(spec: RunSpec, trainer: VisionTrainer) -> Evaluator:
    assert trainer.task_data is not None and trainer.inference is not None
    return Evaluator(
        task=spec.task,
        task_data=trainer.task_data,
        inference=trainer.inference,
        batch_size=trainer.args.per_device_eval_batch_size,
        num_workers=spec.request.num_workers,
    )


def _take_steps(spec: RunSpec, trainer: VisionTrainer) -> None:
    num_parameters = trainer.network.num_parameters(only_trainable=True)
    print_status(f"Training {num_parameters:,} parameters on {trainer.args.device}.")
    with closing(Console(spec.task.main_metric_for(trainer.network.config))) as console:
        trainer.add_callback(console)
        trainer.train(resume_from_checkpoint=spec.folder.checkpoint)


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
