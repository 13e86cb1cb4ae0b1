"""Training batches that are the same after resuming, and add up to the same step in any number of processes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader, IterableDataset, Sampler, get_worker_info
from transformers import TrainingArguments

from ..data.rows import Example, ImageRows, TrainingRow
from ..data.workers import worker_context
from ..models.errors import InputError

# A batch may hold a factor for its loss under this key. The model never sees it.
LOSS_SCALE = "loss_scale"

Collate = Callable[[Sequence[Example]], dict[str, Any]]


class EpochSampler(Sampler):
    """An order that depends on the seed and the epoch alone.

    Several processes need a full last batch. Accelerate would fill it by repeating images, which then count twice.
    Here the padding has a weight of 0 in the loss, and the real images of that batch weigh more to make up for it.
    """

    def __init__(self, rows: ImageRows, seed: int, shuffle: bool = True, pad_to_multiple_of: int = 1) -> None:
        self.rows = rows
        self.seed = seed
        self.shuffle = shuffle
        self.pad_to_multiple_of = pad_to_multiple_of
        self.num_padding_rows = -len(rows) % pad_to_multiple_of

    def set_epoch(self, epoch: int) -> None:
        # The epoch is kept in the dataset, because Accelerate tells only that when it resumes several processes.
        self.rows.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self.rows) + self.num_padding_rows

    def __iter__(self) -> Iterator[TrainingRow]:
        epoch = self.rows.epoch
        num_rows = len(self.rows)
        order = np.random.default_rng((self.seed, epoch)).permutation(num_rows) if self.shuffle else range(num_rows)
        short_batch_size = num_rows % self.pad_to_multiple_of
        for position, index in enumerate(order):
            is_in_short_batch = position >= num_rows - short_batch_size
            weight = self.pad_to_multiple_of / short_batch_size if is_in_short_batch else 1
            yield TrainingRow(seed=self.seed, epoch=epoch, row=int(index), weight=weight)
        for _ in range(self.num_padding_rows):
            yield TrainingRow(seed=self.seed, epoch=epoch, row=0, weight=0)


@dataclass
class WeightedCollator:
    """Drops the padding of `EpochSampler`, and passes the examples' mean weight on as `LOSS_SCALE`."""

    collate: Collate

    def __call__(self, examples: Sequence[Example]) -> dict[str, Any]:
        real_examples = [example for example in examples if example.weight]
        # A process that got only padding still takes its step, or the others would wait for it.
        batch = self.collate(real_examples or examples[:1])
        scale = sum(example.weight for example in examples) / len(examples)
        if scale == 1:
            return batch
        return {**batch, LOSS_SCALE: torch.tensor(scale)}


class _EndlessBatches(IterableDataset):
    def __init__(
        self, rows: ImageRows, collate: Collate, batch_size: int, seed: int, rank: int, num_ranks: int
    ) -> None:
        self.rows = rows
        self.collate = collate
        self.batch_size = batch_size
        self.seed = seed
        self.rank = rank
        self.stream = split_dataset_by_node(rows.rows, rank, num_ranks).shuffle(seed)
        self.num_skipped = 0  # the batches that Trainer discards when it resumes, which need no decoding

    def _examples(self, worker: int) -> Iterator[Example]:
        for epoch in count():
            self.stream.set_epoch(epoch)
            position = None
            for position, row in enumerate(self.stream):  # in a worker, this reads that worker's shards
                yield self.rows.example(row, (self.seed, epoch, position, self.rank, worker), training=True)
            if position is None:
                raise InputError("a process or worker got no image from the stream; use fewer, or more shards")

    def __iter__(self) -> Iterator[dict[str, Any] | None]:
        info = get_worker_info()
        worker = info.id if info else 0
        num_workers = info.num_workers if info else 1
        examples = self._examples(worker)
        for batch_index in count(worker, num_workers):  # the DataLoader asks its workers in turn
            batch = list(islice(examples, self.batch_size))
            yield None if batch_index < self.num_skipped else self.collate(batch)


class StreamLoader(DataLoader):
    """This process's part of a stream, without end. Resuming reads what was trained on again, but decodes none."""

    def __init__(self, rows: ImageRows, collate: Collate, batch_size: int, seed: int, args: TrainingArguments) -> None:
        self.batches = _EndlessBatches(rows, collate, batch_size, seed, args.process_index, args.world_size)
        num_workers = min(args.dataloader_num_workers, self.batches.stream.num_shards)
        context = worker_context(num_workers, args.dataloader_multiprocessing_context)
        super().__init__(
            self.batches,
            batch_size=None,
            num_workers=num_workers,
            pin_memory=args.dataloader_pin_memory,
            multiprocessing_context=context,
        )
