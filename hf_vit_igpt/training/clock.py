"""A schedule that runs by the clock, for `time_limit`."""

import time
from collections.abc import Callable
from typing import Any

import torch
from accelerate import Accelerator
from transformers import TrainerCallback

NO_END = 10**9  # steps
TICKS = 1000  # that the learning rate's schedule is laid out on
_PROGRESS = "progress"
_LOGS, _SAVES = 50, 3  # in a run


def on_time(factor: Callable[..., float], clock: "Clock") -> Callable[[int], float]:
    """A learning rate's factor that follows the clock, and not the steps."""
    return lambda _: factor(max(1, clock.progress * TICKS))


class Clock(TrainerCallback):
    """`progress` runs from 0 to 1 in `seconds`, or with the steps if those end sooner. The log keeps it, to resume."""

    def __init__(self, seconds: float, accelerator: Accelerator) -> None:
        self.seconds, self.accelerator = seconds, accelerator
        self.progress = self.first = self.started = self.closing_seconds = self.step_ended = 0.0

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        logged = [entry[_PROGRESS] for entry in state.log_history if _PROGRESS in entry]
        self.progress = self.first = logged[-1] if logged else state.global_step / state.max_steps
        self.started = self.step_ended = time.monotonic()

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # The evaluation and the save after the last step take as long as the earlier ones did.
        self.closing_seconds = max(self.closing_seconds, time.monotonic() - self.step_ended)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        now, before = time.monotonic(), self.progress
        elapsed = now - self.started + (now - self.step_ended) / 2  # so that it ends at the nearest step
        timed = self.first + elapsed / max(1e-9, self.seconds - self.closing_seconds / max(1e-9, 1 - self.first))
        if args.world_size > 1:  # all must stop at the same step
            timed = float(self.accelerator.reduce(torch.tensor(min(timed, 1.5), device=args.device), "mean"))
        self.progress, self.step_ended = min(1.0, max(before, timed, state.global_step / state.max_steps)), now
        is_due = int(self.progress * _SAVES) > int(before * _SAVES)
        control.should_evaluate |= is_due and args.eval_strategy != "no"
        control.should_save |= is_due and args.save_strategy != "no"
        control.should_log |= int(self.progress * _LOGS) > int(before * _LOGS) and args.logging_strategy != "no"
        control.should_training_stop |= self.progress == 1
        entries = state.log_history  # the newest entry alone holds it, unless something else was logged since
        if entries and entries[-1].keys() == {_PROGRESS, "step"}:
            entries.pop()
        entries.append({_PROGRESS: self.progress, "step": state.global_step})
