"""Dividing a time limit. It shortens the folds' schedule first, and then the last run's, down to no steps at all."""

import logging
import math
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from datasets import Dataset

from ..console import print_status
from ..distributed import broadcast_from_main
from ..models.errors import InputError
from ..tasks.base.scoring import Evaluator
from ..tasks.base.training import InitialModel, Recipe, TaskCosts, TaskTraining
from .spec import RunSpec
from .speed_profile import count_profiled_images
from .splits import Splits

logger = logging.getLogger(__name__)

_SAVING_SECONDS = 1.0
_REPORT_SECONDS = 2.5
_BYTES_WRITTEN_PER_SECOND = 1e8
# Scoring is timed on two numbers of images, to tell its fixed cost from its cost for each image.
_SMALL_TRIAL = 2
_LARGE_TRIAL = 8
_MIN_SECONDS = 1e-3  # gives one step
_MIN_STEPS = 10  # fewer are not worth the pass over the images that must follow them


class ScoringCost(NamedTuple):
    seconds_per_split: float
    seconds_per_image: float


@dataclass(frozen=True, kw_only=True)
class TimeBudget:
    steps_deadline: float  # by `time.monotonic`; what follows it is for finalizing, scoring and saving
    has_time_for_steps: bool = True
    seconds_per_fold: float = 0  # for its steps; with 0, it takes none

    def seconds_for_steps(self) -> float:
        return max(self.steps_deadline - time.monotonic(), _MIN_SECONDS)


def divide_time(
    spec: RunSpec, task_training: TaskTraining, initial: InitialModel, splits: Splits, recipe: Recipe
) -> TimeBudget | None:
    """None without a time limit."""
    deadline = spec.request.deadline
    if deadline is None:
        return None
    if not recipe.training_arguments.get("fsdp"):  # a model that needs sharding may not fit on one device
        initial.model.to(spec.request.device)
    held_out = list(splits.held_out.values())
    train = splits.datasets["train"]
    reads_every_image = splits.folds is not None or task_training.reads_every_image(recipe)
    timed_split = train if reads_every_image else max(held_out, key=len, default=None)
    scoring = ScoringCost(0, 0) if timed_split is None else _measure_scoring(spec, initial, timed_split)
    reserved = scoring.seconds_per_split * len(held_out) + scoring.seconds_per_image * sum(map(len, held_out))
    reserved += _SAVING_SECONDS + 4 * initial.model.num_parameters() / _BYTES_WRITTEN_PER_SECOND
    reserved += scoring.seconds_per_image * count_profiled_images(task_training, initial.model)
    if spec.task.report_files:
        reserved += _REPORT_SECONDS

    seconds_needed = reserved + (scoring.seconds_per_image * len(train) if reads_every_image else 0)
    _warn_if_too_short(seconds_needed, deadline, reads_every_image)
    if not recipe.takes_steps:
        return TimeBudget(steps_deadline=deadline, has_time_for_steps=False)

    costs = task_training.measure_costs(initial, splits.datasets, recipe)
    if costs is None:
        costs = TaskCosts(seconds_per_image=scoring.seconds_per_image)
    num_images_to_finalize = task_training.num_images_to_finalize(initial, splits.datasets, recipe)
    steps_deadline = deadline - reserved - costs.seconds_per_image * num_images_to_finalize
    seconds_to_predict_folds = costs.seconds_per_image * _count_fold_predictions(splits, num_images_to_finalize)
    seconds_left = steps_deadline - time.monotonic()
    if costs.needs_steps or spec.request.is_resumed:
        seconds_per_fold = max((seconds_left - seconds_to_predict_folds) / (splits.num_folds + 1), _MIN_SECONDS)
        return TimeBudget(steps_deadline=steps_deadline, seconds_per_fold=seconds_per_fold)

    seconds_per_fold = _choose_fold_seconds(seconds_left - seconds_to_predict_folds, costs, splits, recipe)
    if seconds_per_fold:
        return TimeBudget(steps_deadline=steps_deadline, seconds_per_fold=seconds_per_fold)
    if splits.folds is not None:  # such folds share one pass of the frozen model
        seconds_left -= costs.seconds_per_image * len(train)
    has_time_for_steps = broadcast_from_main(seconds_left > _MIN_STEPS * _seconds_per_step(costs, recipe))
    if not has_time_for_steps:
        print_status("The time limit leaves no time for steps, so this run fits the linear probe alone.")
    elif splits.folds is not None:
        print_status("The time limit leaves the folds no steps, so the validation score is that of a linear probe.")
    return TimeBudget(steps_deadline=steps_deadline, has_time_for_steps=has_time_for_steps)


def _warn_if_too_short(seconds_needed: float, deadline: float, reads_every_image: bool) -> None:
    seconds_short = seconds_needed - (deadline - time.monotonic())
    if seconds_short <= 0:
        return
    work = "for one pass over the images" if reads_every_image else "to read and score the data"
    logger.warning(
        f"The time limit is about {math.ceil(seconds_short):,} seconds too short {work}, so this run will overrun it. "
        "A longer --time_limit would help, as would a smaller --image_size or --model, fewer images (--include or "
        "--exclude) or a GPU (--device)."
    )


def _choose_fold_seconds(seconds_left: float, costs: TaskCosts, splits: Splits, recipe: Recipe) -> float:
    """The folds share what the last run's whole schedule leaves, since that run matters more to the saved model."""
    if splits.folds is None:
        return 0
    arguments = recipe.training_arguments
    if arguments.get("max_steps", -1) > 0:
        last_run_seconds = arguments["max_steps"] * _seconds_per_step(costs, recipe)
    else:
        last_run_seconds = arguments["num_train_epochs"] * len(splits.folds) * costs.seconds_per_trained_image
    seconds_per_fold = (seconds_left - last_run_seconds) / splits.num_folds
    return seconds_per_fold if seconds_per_fold > _MIN_STEPS * _seconds_per_step(costs, recipe) else 0


def _seconds_per_step(costs: TaskCosts, recipe: Recipe) -> float:
    arguments = recipe.training_arguments
    images_per_step = arguments["per_device_train_batch_size"] * arguments.get("gradient_accumulation_steps", 1)
    return images_per_step * costs.seconds_per_trained_image


def _count_fold_predictions(splits: Splits, num_images_to_finalize: float) -> float:
    """Each fold reads its held-out images, and as many of its training images as `finalize` would."""
    if splits.folds is None:
        return 0
    num_images = len(splits.folds)
    images_per_fold = min(num_images, num_images_to_finalize + num_images / splits.num_folds)
    return splits.num_folds * images_per_fold


def _measure_scoring(spec: RunSpec, initial: InitialModel, dataset: Dataset) -> ScoringCost:
    model = initial.model
    evaluator = Evaluator(
        task=spec.task,
        task_data=spec.task.data(model.config, initial.processor),
        inference=spec.task.inference(model.config, initial.processor),
        batch_size=_LARGE_TRIAL,
        num_workers=0,
    )

    def time_trial(num_images: int) -> float:
        started = time.monotonic()
        with suppress(InputError):  # so few images may give no score
            evaluator.evaluate(model, dataset.select(range(num_images)))
        return time.monotonic() - started

    small_count = min(_SMALL_TRIAL, len(dataset))
    large_count = min(_LARGE_TRIAL, len(dataset))
    time_trial(small_count)  # warms up
    small_seconds = time_trial(small_count)
    large_seconds = time_trial(large_count)
    extra_seconds = max(large_seconds - small_seconds, 0.2 * large_seconds)  # noise must not make it zero
    seconds_per_image = extra_seconds / max(1, large_count - small_count)
    return ScoringCost(max(0.0, large_seconds - seconds_per_image * large_count), seconds_per_image)
