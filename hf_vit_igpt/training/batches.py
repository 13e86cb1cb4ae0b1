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

    Several processes need whole batches. Accelerate would repeat images to fill the last one; here the fillers weigh
    nothing, and the real images more.
    """

    def __init__(self, rows: ImageRows, seed: int, shuffle: bool = True, multiple: int = 1) -> None:
        self.rows, self.seed, self.shuffle = rows, seed, shuffle
        self.multiple, self.num_fillers = multiple, -len(rows) % multiple

    def set_epoch(self, epoch: int) -> None:
        # Accelerate tells the sampler or, when it resumes several processes, only the dataset.
        self.rows.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self.rows) + self.num_fillers

    def __iter__(self) -> Iterator[TrainingRow]:
        epoch, num_rows = self.rows.epoch, len(self.rows)
        order = np.random.default_rng((self.seed, epoch)).permutation(num_rows) if self.shuffle else range(num_rows)
        num_last = num_rows % self.multiple
        for position, index in enumerate(order):
            yield TrainingRow(
                self.seed, epoch, int(index), self.multiple / num_last if position >= num_rows - num_last else 1
            )
        yield from [TrainingRow(self.seed, epoch, 0, weight=0)] * self.num_fillers


@dataclass
class WeighingCollator:
    collate: Collate

    def __call__(self, examples: Sequence[Example]) -> dict[str, Any]:
        # A process with only fillers still takes its step, or the others would wait for it.
        batch = self.collate([example for example in examples if example.weight] or examples[:1])
        scale = sum(example.weight for example in examples) / len(examples)
        return batch if scale == 1 else {**batch, LOSS_SCALE: torch.tensor(scale)}


class _EndlessBatches(IterableDataset):
    def __init__(
        self, rows: ImageRows, collate: Collate, batch_size: int, seed: int, rank: int, num_ranks: int
    ) -> None:
        self.rows, self.collate, self.batch_size, self.seed, self.rank = rows, collate, batch_size, seed, rank
        self.stream = split_dataset_by_node(rows.rows, rank, num_ranks).shuffle(seed)
        self.num_skipped = 0  # that Trainer is about to pass over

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
        worker, num_workers = (info.id, info.num_workers) if info else (0, 1)
        examples = self._examples(worker)
        for number in count(worker, num_workers):
            batch = list(islice(examples, self.batch_size))
            yield None if number < self.num_skipped else self.collate(batch)


class StreamLoader(DataLoader):
    """This process's part of a stream, without end. Resuming reads what was trained on again, but decodes none."""

    def __init__(self, rows: ImageRows, collate: Collate, batch_size: int, seed: int, args: TrainingArguments) -> None:
        self.batches = _EndlessBatches(rows, collate, batch_size, seed, args.process_index, args.world_size)
        num_workers = min(args.dataloader_num_workers, self.batches.stream.num_shards)
        context = worker_context(num_workers, args.dataloader_multiprocessing_context)
        super().__init__(
            self.batches,
            None,
            num_workers=num_workers,
            pin_memory=args.dataloader_pin_memory,
            multiprocessing_context=context,
        )
