"""This process's place among those that `torchrun` or `accelerate launch` started.

The ranks are read from the launcher's environment variables. Accelerate's `PartialState` has the same numbers, but
building one creates the process group and fixes its backend and device for good. That must wait for the training
arguments, and the ranks are needed earlier: to parse a command, to set up logging and to load data.
"""

import os
from typing import TypeVar

import torch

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


def is_main_process() -> bool:
    """True for one process of all: the first one on the first host."""
    return int(os.environ.get("RANK", 0)) == 0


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
