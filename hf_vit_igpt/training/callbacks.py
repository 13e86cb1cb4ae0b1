"""Callbacks that let a run be interrupted anywhere, stop one that diverges, and save a generator's samples."""

import logging
import math
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NoReturn

import torch
from accelerate.utils import reduce
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..data.rows import seed_from
from ..distributed import world_size
from ..models.errors import InputError
from ..outputs.folders import OutputFolder
from ..tasks.base.inference import SampleRequest, TaskInference

logger = logging.getLogger(__name__)

_MAX_TASK_LOSS = 1e5  # a GAN's loss, the largest of any task, stays within hundreds


class DivergedError(FloatingPointError, InputError):
    pass


class StopOnDivergence(TrainerCallback):
    """Raises when a logged loss is NaN or absurdly large. A loss function of the user's may have any finite value."""

    def __init__(self, is_task_loss: bool) -> None:
        self.max_loss = _MAX_TASK_LOSS if is_task_loss else math.inf

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        # Log before each save, so that the loss is checked before a bad checkpoint can replace a good one.
        if control.should_save and args.logging_strategy != "no":
            control.should_log = True

    on_epoch_end = on_step_end

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        logs = kwargs["logs"]
        loss = logs.get("loss", logs.get("train_loss", 0.0))
        if math.isnan(loss) or abs(loss) >= self.max_loss:
            raise DivergedError(
                f"training diverged: the loss became {loss:.3g} by step {state.global_step}; lower learning_rate"
            )


class SavePreviews(TrainerCallback):
    """Saves samples at every evaluation. The seed is always the same, so they differ only by what was learned."""

    def __init__(self, inference: TaskInference) -> None:
        self.inference = inference

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if state.is_world_process_zero:
            request = SampleRequest(num_images=args.num_preview_images, seed=args.seed)
            samples = self.inference.generate(kwargs["model"], request)
            OutputFolder(args.output_dir).add({f"samples/step-{state.global_step:06d}.png": samples.plot()})


class SeedEachStep(TrainerCallback):
    """Makes dropout depend on the step and the process alone, and not on earlier evaluations or restarts."""

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        torch.manual_seed(seed_from(args.seed, state.global_step, args.process_index))


class SaveOnSignal(TrainerCallback):
    """On Ctrl-C or SIGTERM, finishes the step, saves a checkpoint and then stops. A second signal stops at once."""

    def __init__(self) -> None:
        self.received_signal: int | None = None
        self.is_stopping = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        self.received_signal = None
        self.is_stopping = False
        replaced_handlers = {}
        if threading.current_thread() is threading.main_thread():  # no other thread may set a handler
            for number in (signal.SIGINT, signal.SIGTERM):
                # A handler that the user's program has set stays in place.
                if signal.getsignal(number) in (signal.default_int_handler, signal.SIG_DFL):
                    replaced_handlers[number] = signal.signal(number, self._receive)
        try:
            yield
        finally:
            for number, handler in replaced_handlers.items():
                signal.signal(number, handler)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        # A launcher forwards signals, so under one a single Ctrl-C may arrive twice.
        if self.received_signal is not None and world_size() == 1:
            self._stop()
        self.received_signal = number

    def _stop(self) -> NoReturn:
        if self.received_signal == signal.SIGTERM:
            raise SystemExit(128 + signal.SIGTERM)
        raise KeyboardInterrupt

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.is_stopping = self.received_signal is not None
        if args.world_size > 1:  # all processes save at the same step, whichever of them got the signal
            num_stopping = reduce(torch.tensor(int(self.is_stopping), device=args.device), "sum")
            self.is_stopping = bool(num_stopping > 0)
        control.should_save |= self.is_stopping

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self.is_stopping:
            logger.warning(f"Stopped after saving step {state.global_step}; resume_from_checkpoint goes on from there.")
            self._stop()
