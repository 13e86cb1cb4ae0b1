"""Batches of a few images each of several identities, as the triplet loss needs."""

from collections.abc import Iterator

import numpy as np
from torch.utils.data import Sampler

from ..models.errors import InputError
from .rows import ImageRows, TrainingRow, seed_from


class IdentitySampler(Sampler):
    """An epoch has about as many images as the data, in an order that depends on the seed and the epoch alone."""

    def __init__(self, rows: ImageRows, seed: int, batch_size: int, per_identity: int, num_processes: int) -> None:
        labels = np.array(rows.source["label"][:])
        order = labels.argsort(kind="stable")
        self.members = np.split(order, np.unique(labels[order], return_index=True)[1][1:])
        self.rows = rows
        self.seed = seed
        self.per_identity = per_identity
        self.identities_per_batch = batch_size // per_identity
        if batch_size % per_identity or not 2 <= self.identities_per_batch <= len(self.members):
            raise InputError(
                f"a batch of {batch_size} must hold images_per_identity={per_identity} images each of 2 to "
                f"{len(self.members)} identities, which is all that the data has"
            )
        step_size = batch_size * num_processes
        self.length = max(1, len(rows) // step_size) * step_size

    def set_epoch(self, epoch: int) -> None:
        self.rows.set_epoch(epoch)

    def __len__(self) -> int:
        return self.length

    def _chunks(self, members: np.ndarray, random: np.random.Generator) -> list[np.ndarray]:
        count = max(1, len(members) // self.per_identity)
        sampled = np.resize(random.permutation(members), count * self.per_identity)  # too few images are repeated
        return np.split(sampled, count)

    def _endless_rows(self, random: np.random.Generator) -> Iterator[int]:
        while True:
            waiting = [self._chunks(members, random) for members in self.members]
            while len(waiting) >= self.identities_per_batch:
                for index in random.choice(len(waiting), self.identities_per_batch, replace=False):
                    yield from waiting[index].pop().tolist()
                waiting = [chunks for chunks in waiting if chunks]

    def __iter__(self) -> Iterator[TrainingRow]:
        epoch = self.rows.epoch
        rows = self._endless_rows(np.random.default_rng((self.seed, epoch)))
        for position in range(self.length):  # an image that comes twice is augmented differently
            yield TrainingRow(seed_from(self.seed, position), epoch, next(rows), 1)
