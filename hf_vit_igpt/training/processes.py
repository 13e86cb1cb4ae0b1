"""Keeping several processes on one model and one dataset."""

import logging

from accelerate.utils import gather_object
from transformers.training_args import ParallelMode, TrainingArguments

from ..distributed import broadcast_from_main, world_size
from ..models.errors import InputError

logger = logging.getLogger(__name__)


def check_launch(args: TrainingArguments) -> None:
    """Refuse launched processes that would not share their gradients."""
    if world_size() > 1 and args.parallel_mode != ParallelMode.DISTRIBUTED:
        raise InputError(
            f"{world_size()} processes were launched, but on {args.device.type} each would train a "
            "model of its own; pass use_cpu, or launch one"
        )


def limit_to_one_gpu(args: TrainingArguments) -> None:
    """Trainer would use `DataParallel`, which splits class weights like a batch and turns mixed precision off."""
    if args.n_gpu > 1:
        logger.warning(
            f"Training on one of {args.n_gpu} GPUs. To use all, run `hf-vit-igpt train`, or start this program with "
            f"`accelerate launch --multi_gpu --num_processes {args.n_gpu}`."
        )
        args._n_gpu = 1


def check_processes_agree(**facts: object) -> None:
    for name, own_value in facts.items():
        values = gather_object([own_value])
        if any(value != own_value for value in values):
            raise InputError(f"{name} differs between the processes: {values}")


def sync_processor(processor: object) -> None:
    """Give every process the main one's palette or statistics, since each host may round differently in fitting."""
    vars(processor).update(broadcast_from_main(vars(processor)))
