"""Choosing a memory bank of a fixed size that covers all the good patches, the rare ones included."""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

_PROJECTED_WIDTH = 64
_CHOICES_PER_ROUND = 256
_CANDIDATES_PER_ROUND = 1536
_ROWS_AT_ONCE = 1024
_MAX_WAITING_PATCHES = 1 << 17  # 200 MB for DINOv2-S


class Patches(NamedTuple):
    vectors: Tensor  # (patches, features), from `describe_patches`
    images: Tensor  # (patches,): the number of each one's image

    @classmethod
    def join(cls, parts: list[Self]) -> Self:
        return cls(torch.cat([part.vectors for part in parts]), torch.cat([part.images for part in parts]))


def _project(vectors: Tensor, seed: int) -> Tensor:
    """Fewer features with about the same distances. The last two, which are the position, stay as they are."""
    width = vectors.shape[1] - 2
    if width <= _PROJECTED_WIDTH:
        return vectors
    gaussian = torch.randn(width, _PROJECTED_WIDTH, generator=torch.Generator().manual_seed(seed))
    directions = torch.linalg.qr(gaussian).Q.to(vectors.device)
    return torch.cat([F.normalize(vectors[:, :width] @ directions), vectors[:, width:]], dim=1)


def _choose_farthest(points: Tensor, distances: Tensor, count: int) -> list[int]:
    """Farthest-first traversal of a few points. `distances` are theirs to those that were chosen before."""
    between = (0.5 * torch.cdist(points, points).square()).cpu().numpy()
    remaining = distances.cpu().numpy().copy()
    chosen = []
    for _ in range(count):
        farthest = int(remaining.argmax())
        chosen.append(farthest)
        np.minimum(remaining, between[farthest], out=remaining)
        remaining[farthest] = -np.inf
    return chosen


def greedy_coreset(points: Tensor, count: int) -> Tensor:
    """The rows of `count` points, each about the farthest from those before it: PatchCore's greedy k-center.

    Measuring every point after each choice would be bound by memory traffic. A round therefore chooses many among the
    farthest candidates, and then measures every point once, in a matrix product.
    """
    distances = torch.full((len(points),), torch.inf, device=points.device)
    half_norms = 0.5 * points.square().sum(1)
    latest = torch.zeros(1, dtype=torch.long, device=points.device)
    chosen = latest
    while len(chosen) < count:
        centres = points[latest]
        offsets = -half_norms[latest]
        closeness = [F.linear(part, centres, offsets).amax(1) for part in points.split(_ROWS_AT_ONCE)]
        distances = torch.minimum(distances, half_norms - torch.cat(closeness))
        distances[latest] = -torch.inf
        farthest = distances.topk(min(_CANDIDATES_PER_ROUND, len(points) - len(chosen)))
        num_choices = min(_CHOICES_PER_ROUND, count - len(chosen))
        latest = farthest.indices[_choose_farthest(points[farthest.indices], farthest.values, num_choices)]
        chosen = torch.cat([chosen, latest])
    return chosen


class CoresetBuilder:
    """Takes any number of images in bounded memory: whenever many patches wait, they are reduced to a coreset."""

    def __init__(self, size: int, seed: int) -> None:
        self.size = size
        self.seed = seed
        self._parts: list[Patches] = []
        self._num_patches = 0

    def add(self, patches: Patches) -> None:
        self._parts.append(patches)
        self._num_patches += len(patches.vectors)
        if self._num_patches >= self.size + max(self.size, _MAX_WAITING_PATCHES):
            self.reduce()

    def reduce(self) -> Patches:
        """The coreset of all that was added."""
        patches = Patches.join(self._parts)
        self._parts.clear()
        if len(patches.vectors) > self.size:
            rows = greedy_coreset(_project(patches.vectors, self.seed), self.size).sort().values
            patches = Patches(patches.vectors[rows], patches.images[rows])
        self._parts.append(patches)
        self._num_patches = len(patches.vectors)
        return patches
