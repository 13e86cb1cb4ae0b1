"""Keeping several processes on one model and one data set."""

import os
from typing import Any

from accelerate.utils import broadcast_object_list, gather_object
from transformers.training_args import ParallelMode


def num_launched() -> int:
    """The number of processes that torchrun or Accelerate started."""
    return int(os.environ.get("WORLD_SIZE", 1))


def check_launch(args: Any) -> None:
    if num_launched() > 1 and args.parallel_mode != ParallelMode.DISTRIBUTED:
        raise ValueError(
            f"{num_launched()} processes were launched, but on {args.device.type} each would train a model of its own; "
            "pass use_cpu, or launch one"
        )


def agree(processor: Any, **facts: Any) -> None:
    """Give every process the first one's palette or statistics, and refuse `facts` that differ between them."""
    for name, value in facts.items():
        if (values := gather_object([value])).count(value) < len(values):
            raise ValueError(f"{name} differs between the processes: {values}")
    if processor is not None:
        vars(processor).update(broadcast_object_list([vars(processor)])[0])
