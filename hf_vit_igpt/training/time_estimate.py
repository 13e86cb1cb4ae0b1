"""Saying within the first steps how long the training will take."""

import math
import statistics
import time
from itertools import pairwise
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState

from ..console import HOUR, format_duration, print_status
from .arguments import VisionTrainingArguments

# The estimate is made at whichever of these comes first.
_STEPS_TO_MEASURE = 10
_SECONDS_TO_MEASURE = 15
_MIN_SECONDS_TO_CORRECT = 60
_CORRECTED_ERROR = 1.5  # as a factor on the time of a step
_FORWARD_FRACTION_OF_STEP = 1 / 3  # the backward pass costs about twice the forward pass


class AnnounceDuration(TrainerCallback):
    """`work_after` is the training that follows this trainer's, such as further folds, as a multiple of its own.

    The first epoch also decodes the images that later ones keep in memory, so the steps are timed again after it.
    """

    def __init__(self, num_validation_images: int = 0, work_after: float = 0) -> None:
        self.num_validation_images = num_validation_images
        self.work_after = work_after

    def on_train_begin(
        self, args: VisionTrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._started = time.monotonic()
        self._times = [self._started]  # the start, and the end of each step; empty while no step is timed
        self._announced_step_seconds: float | None = None
        self._may_correct = args.time_limit is None

    def on_epoch_end(
        self, args: VisionTrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if self._may_correct and not self._times:
            self._may_correct = False
            self._times = [time.monotonic()]

    def on_step_end(
        self, args: VisionTrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if not self._times:
            return
        self._times.append(time.monotonic())
        elapsed = self._times[-1] - self._times[0]
        is_last_step = state.global_step >= state.max_steps
        if len(self._times) <= _STEPS_TO_MEASURE and elapsed < _SECONDS_TO_MEASURE and not is_last_step:
            return
        # The median leaves out the first step's warm-up, and a pause for an evaluation.
        step_seconds = statistics.median_low(end - start for start, end in pairwise(self._times))
        self._times = []
        seconds = self._estimate_seconds_left(args, state, step_seconds)
        announced = self._announced_step_seconds
        if announced is None:
            text = f"Training will take {format_duration(seconds)}."
        elif _differ_much(step_seconds, announced) and seconds > _MIN_SECONDS_TO_CORRECT:
            text = f"At the pace since the first epoch, the rest will take {format_duration(seconds)}."
        else:
            return
        self._announced_step_seconds = step_seconds
        if seconds > HOUR:
            text += f" {_advise(args, state)}"
        print_status(text)

    def _estimate_seconds_left(self, args: VisionTrainingArguments, state: TrainerState, step_seconds: float) -> float:
        images_per_step = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        steps_per_evaluation = _FORWARD_FRACTION_OF_STEP * self.num_validation_images / images_per_step
        whole = step_seconds * (state.max_steps + _count_evaluations(args, state) * steps_per_evaluation)
        left = whole * (1 - state.global_step / state.max_steps)
        if args.time_limit is not None:
            whole = min(whole, args.time_limit)
            left = min(left, max(0, args.time_limit - (time.monotonic() - self._started)))
        return left + whole * self.work_after


def _differ_much(first: float, second: float) -> bool:
    return max(first, second) > _CORRECTED_ERROR * min(first, second)


def _count_evaluations(args: VisionTrainingArguments, state: TrainerState) -> int:
    if args.eval_strategy == "epoch":
        return state.num_train_epochs
    if args.eval_strategy == "steps":
        return math.ceil(state.max_steps / state.eval_steps)
    return 0


def _advise(args: VisionTrainingArguments, state: TrainerState) -> str:
    if args.time_limit is not None:
        return "A lower --time_limit would shorten it."
    if args.max_steps > 0:
        shorter_schedule = f"--max_steps under {state.max_steps:,}"
    else:
        shorter_schedule = f"--num_train_epochs under {args.num_train_epochs:g}"
    flags = [f"--time_limit {HOUR} (seconds)", shorter_schedule, "a smaller --image_size or --model"]
    if args.device.type == "cpu":
        flags.append("a GPU with --device")
    return f"To shorten it, stop now with Ctrl-C, and use {', '.join(flags[:-1])}, or {flags[-1]}."
