"""Callbacks that let a run be cut anywhere, stop one that diverges, and show what a generator has learned."""

import logging
import math
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import Accelerator
from transformers import TrainerCallback

from ..data.rows import seed_from
from ..models.errors import InputError
from ..outputs.folders import OutputFolder
from ..tasks.task import SampleRequest, TaskInference

logger = logging.getLogger(__name__)

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_LARGEST_TASK_LOSS = 1e5  # a GAN's, the largest of any task, stays within hundreds


class DivergedError(FloatingPointError, InputError):
    pass


class StopOnDivergence(TrainerCallback):
    """The loss is logged, and so checked, before each save. A loss of the user's own may be as large as it likes."""

    def __init__(self, is_task_loss: bool) -> None:
        self.limit = _LARGEST_TASK_LOSS if is_task_loss else math.inf

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        control.should_log |= control.should_save and args.logging_strategy != "no"

    on_epoch_end = on_step_end

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if not abs(loss := logs.get("loss", logs.get("train_loss", 0.0))) < self.limit:
            raise DivergedError(
                f"training diverged: the loss became {loss:.3g} by step {state.global_step}; lower learning_rate"
            )


class Previews(TrainerCallback):
    """Samples from the same seed at every evaluation, so that the sheets show the model's progress alone."""

    def __init__(self, inference: TaskInference) -> None:
        self.inference = inference

    def on_evaluate(self, args: Any, state: Any, control: Any, model: Any = None, **kwargs: Any) -> None:
        if state.is_world_process_zero:
            samples = self.inference.generate(model, SampleRequest(args.num_preview_images, args.seed))
            OutputFolder(args.output_dir).add({f"samples/step-{state.global_step:06d}.png": samples.plot()})


class StepSeeds(TrainerCallback):
    """Dropout then depends on the step and the process, and not on the evaluations or restarts before it."""

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        torch.manual_seed(seed_from(args.seed, state.global_step, args.process_index))


class SaveOnSignal(TrainerCallback):
    """Ctrl-C and SIGTERM wait for the step to end and be saved. A second signal does not wait."""

    def __init__(self, accelerator: Accelerator) -> None:
        self.accelerator = accelerator
        self.received: int | None = None
        self.is_stopping = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        self.received, self.is_stopping = None, False
        is_main = threading.current_thread() is threading.main_thread()
        # A handler that the user's program set is theirs to keep.
        usual = (signal.default_int_handler, signal.SIG_DFL)
        taken = {
            number: signal.getsignal(number) for number in _SIGNALS if is_main and signal.getsignal(number) in usual
        }
        for number in taken:
            signal.signal(number, self._receive)
        try:
            yield
        finally:
            for number, handler in taken.items():
                signal.signal(number, handler)

    def _receive(self, number: int, frame: Any) -> None:
        # A launcher passes a signal on, so there each process may get it twice.
        if self.received is not None and self.accelerator.num_processes == 1:
            self._stop()
        self.received = number

    def _stop(self) -> None:
        raise SystemExit(128 + signal.SIGTERM) if self.received == signal.SIGTERM else KeyboardInterrupt

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.is_stopping = self.received is not None
        if args.world_size > 1:  # all save at the same step, whichever got the signal
            self.is_stopping = bool(self.accelerator.reduce(torch.tensor(int(self.is_stopping), device=args.device)))
        control.should_save |= self.is_stopping

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.is_stopping:
            logger.warning(f"Stopped after saving step {state.global_step}; resume_from_checkpoint goes on from there.")
            self._stop()
