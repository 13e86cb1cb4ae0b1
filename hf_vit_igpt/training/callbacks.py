"""Callbacks that let a run be cut anywhere and go on as if it had not been."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import TrainerCallback

from ..data.rows import seed_from

logger = logging.getLogger(__name__)

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class StepSeeds(TrainerCallback):
    """Dropout then depends on the step and the process, and not on the evaluations or restarts before it."""

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        torch.manual_seed(seed_from(args.seed, state.global_step, args.process_index))


class SaveOnSignal(TrainerCallback):
    """Ctrl-C and SIGTERM wait for the step to end and be saved. A second signal does not wait."""

    def __init__(self, accelerator: Any) -> None:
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
