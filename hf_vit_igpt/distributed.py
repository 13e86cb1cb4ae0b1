"""This process's place among those that `torchrun` or `accelerate launch` started.

The ranks are read from the launcher's environment variables. Accelerate's `PartialState` has the same numbers, but
building one creates the process group and fixes its backend and device for good. That must wait for the training
arguments, and the ranks are needed earlier: to parse a command, to set up logging and to load data.
"""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from .models.errors import InputError

T = TypeVar("T")


def is_launched() -> bool:
    """Whether a launcher started this process, even as the only one."""
    return "WORLD_SIZE" in os.environ


def world_size() -> int:
    """The number of processes on all hosts."""
    return int(os.environ.get("WORLD_SIZE", 1))


def local_world_size() -> int:
    """The number of processes on this host."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def local_rank() -> int:
    """This process's number on its host."""
    return int(os.environ.get("LOCAL_RANK", 0))


def global_rank() -> int:
    """This process's number among those of all hosts."""
    return int(os.environ.get("RANK", 0))


def is_main_process() -> bool:
    """True for one process of all: the first one on the first host."""
    return global_rank() == 0


def has_process_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def broadcast_from_main(value: T) -> T:
    """Return the main process's `value` in every process. All of them must call this."""
    if world_size() == 1:
        return value
    if not has_process_group():
        raise RuntimeError("there is no process group yet; build VisionTrainingArguments before the first broadcast")
    values = [value]
    torch.distributed.broadcast_object_list(values, src=0)
    return values[0]


def run_on_main(function: Callable[[], T]) -> T:
    """Call `function` in the main process alone. Its result, or its InputError, reaches every process."""
    if world_size() == 1:
        return function()
    outcome: Any = None
    if is_main_process():
        try:
            outcome = function()
        except InputError as error:
            outcome = error
    outcome = broadcast_from_main(outcome)
    if isinstance(outcome, InputError):
        raise outcome
    return outcome
