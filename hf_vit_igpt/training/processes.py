"""Keeping several processes on one model and one dataset."""

import logging
import os
from typing import Any

from accelerate import PartialState
from accelerate.utils import broadcast_object_list, gather_object
from transformers.training_args import ParallelMode, TrainingArguments

from ..models.base_processor import VisionImageProcessor
from ..models.errors import InputError

logger = logging.getLogger(__name__)


def num_processes_launched() -> int:
    """The number of processes that torchrun or Accelerate started."""
    return int(os.environ.get("WORLD_SIZE", 1))


def is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def check_launch(args: TrainingArguments) -> None:
    if num_processes_launched() > 1 and args.parallel_mode != ParallelMode.DISTRIBUTED:
        raise InputError(
            f"{num_processes_launched()} processes were launched, but on {args.device.type} each would train a "
            "model of its own; pass use_cpu, or launch one"
        )


def keep_to_one_gpu(args: TrainingArguments) -> None:
    """Trainer would use `DataParallel`, which splits class weights like a batch and turns mixed precision off."""
    if args.n_gpu > 1:
        logger.warning(
            f"Training on one of {args.n_gpu} GPUs. To use all, run `hf-vit-igpt train`, or start this program with "
            f"`accelerate launch --multi_gpu --num_processes {args.n_gpu}`."
        )
        args._n_gpu = 1


def of_first_process(value: Any, use_cpu: bool) -> Any:
    if num_processes_launched() == 1:
        return value
    PartialState(cpu=use_cpu)  # joins the others
    return broadcast_object_list([value])[0]


def agree(processor: VisionImageProcessor | None, **facts: Any) -> None:
    """Give every process the first one's palette or statistics, and refuse `facts` that differ between them."""
    for name, value in facts.items():
        if (values := gather_object([value])).count(value) < len(values):
            raise InputError(f"{name} differs between the processes: {values}")
    if processor is not None:
        processor.__dict__.update(broadcast_object_list([vars(processor)])[0])
