"""Refusing a run that would take no step. It would otherwise succeed, and save an untrained model."""

import math

from transformers import TrainingArguments

from ..models.errors import InputError
from ..ranges import check_ranges


def count_batches(args: TrainingArguments, num_images: int) -> int:
    """Return the number of batches that each process takes in an epoch."""
    total_batch_size = _total_batch_size(args)
    return num_images // total_batch_size if args.dataloader_drop_last else math.ceil(num_images / total_batch_size)


def check_takes_steps(args: TrainingArguments, num_batches: int | None) -> None:
    """`num_batches` is for one process and one epoch. It is None for a stream, whose length is unknown."""
    check_ranges({"max_steps": args.max_steps, "num_train_epochs": args.num_train_epochs})
    counts_epochs = args.max_steps < 0
    if num_batches is None:
        return
    if num_batches == 0 and args.dataloader_drop_last:
        raise InputError(
            f"the run would take no step: the training images do not fill one batch of {_total_batch_size(args)}, "
            "and dataloader_drop_last drops a short batch; turn it off, or lower per_device_train_batch_size"
        )
    if num_batches == 0:
        raise InputError("the run would take no step, because the training data is empty")
    steps_per_epoch = math.ceil(num_batches / args.gradient_accumulation_steps)
    if counts_epochs and args.num_train_epochs * steps_per_epoch < 0.5:
        raise InputError(
            f"num_train_epochs={args.num_train_epochs} rounds to no step, at {steps_per_epoch:,} for each epoch; "
            "give more epochs, or max_steps"
        )


def _total_batch_size(args: TrainingArguments) -> int:
    if args.accelerator_config.split_batches:
        return args.train_batch_size
    return args.train_batch_size * args.world_size
