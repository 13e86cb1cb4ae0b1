"""`time_limit`: a schedule that follows the clock instead of the steps."""

import time
from collections.abc import Callable
from typing import Any

import torch
from accelerate.utils import reduce
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_callback import ExportableState

NO_END = 10**9  # a number of steps that no run reaches
SCHEDULE_LENGTH = 1000  # the learning rate's schedule is built for this many steps, and stretched over the time
_NUM_LOGS = 50
_NUM_SAVES = 3


class TimeLimitCallback(TrainerCallback, ExportableState):
    """`progress` goes from 0 to 1 in `args.time_limit` seconds, or with the steps if those run out first.

    A resumed run fits the rest of its schedule into the same fraction of the limit.
    """

    def __init__(self) -> None:
        self.progress = 0.0

    def state(self) -> dict[str, Any]:
        return {"args": {}, "attributes": {"progress": self.progress}}

    def drive(self, schedule: Callable[..., float]) -> Callable[[int], float]:
        """Wrap a `LambdaLR` function so that it is called with the progress, whatever the step."""
        return lambda _step: schedule(max(1, self.progress * SCHEDULE_LENGTH))

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if state.global_step == 0:
            self.progress = 0.0
        self.progress = max(self.progress, state.global_step / state.max_steps)
        self._initial_progress = self.progress
        self._start_time = time.monotonic()
        self._last_step_end = self._start_time
        self._longest_pause = 0.0

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        # Steps pause for evaluations and saves. One more such pause follows the last step, and must fit in the limit.
        self._longest_pause = max(self._longest_pause, time.monotonic() - self._last_step_end)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        by_time = self._measure_progress(args.time_limit)
        if args.world_size > 1:  # all processes must stop at the same step
            by_time = reduce(torch.tensor(min(by_time, 1.5), device=args.device), "mean").item()
        by_steps = state.global_step / state.max_steps
        previous = self.progress
        self.progress = min(1.0, max(previous, by_time, by_steps))

        if _enters_new_part(previous, self.progress, _NUM_SAVES):
            control.should_evaluate |= args.eval_strategy != "no"
            control.should_save |= args.save_strategy != "no"
        if _enters_new_part(previous, self.progress, _NUM_LOGS):
            control.should_log |= args.logging_strategy != "no"
        if self.progress == 1:
            control.should_training_stop = True

    def _measure_progress(self, time_limit: float) -> float:
        now = time.monotonic()
        step_seconds = now - self._last_step_end
        self._last_step_end = now
        # Half a step is added, so that the run ends at the step that is nearest to the limit.
        elapsed = now - self._start_time + step_seconds / 2
        remaining_fraction = 1 - self._initial_progress
        available = time_limit * remaining_fraction - self._longest_pause
        return self._initial_progress + remaining_fraction * elapsed / max(1e-9, available)


def _enters_new_part(previous: float, current: float, num_parts: int) -> bool:
    return int(current * num_parts) > int(previous * num_parts)
