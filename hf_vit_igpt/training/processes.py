"""Keeping several processes on one model and one dataset."""

import os
from typing import Any

from accelerate.utils import broadcast_object_list, gather_object
from transformers.training_args import ParallelMode, TrainingArguments

from ..models.base_processor import VisionImageProcessor
from ..models.errors import InputError


def num_launched() -> int:
    """The number of processes that torchrun or Accelerate started."""
    return int(os.environ.get("WORLD_SIZE", 1))


def is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def check_launch(args: TrainingArguments) -> None:
    if num_launched() > 1 and args.parallel_mode != ParallelMode.DISTRIBUTED:
        raise InputError(
            f"{num_launched()} processes were launched, but on {args.device.type} each would train a model of its own; "
            "pass use_cpu, or launch one"
        )


def agree(processor: VisionImageProcessor | None, **facts: Any) -> None:
    """Give every process the first one's palette or statistics, and refuse `facts` that differ between them."""
    for name, value in facts.items():
        if (values := gather_object([value])).count(value) < len(values):
            raise InputError(f"{name} differs between the processes: {values}")
    if processor is not None:
        processor.__dict__.update(broadcast_object_list([vars(processor)])[0])
