"""A summary of the training images' features, to tell when an image is unlike them all."""

import base64
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

_MAX_DIRECTIONS = 64
_FOLDS = 5
_MARGIN, _MIN_MARGIN = 0.25, 0.02


def _principal_directions(points: Tensor, count: int) -> Tensor:
    if not len(points):
        return torch.zeros(count, points.shape[1])
    with torch.random.fork_rng(devices=[]):  # the whole decomposition of wide features would take minutes
        torch.default_generator.manual_seed(0)
        return torch.svd_lowrank(points.nan_to_num(), min(2 * count, *points.shape), niter=4)[2][
            :, :count
        ].T.contiguous()


class Familiarity(NamedTuple):
    """Familiar features lie mostly within the few directions that the training images' features span."""

    directions: Tensor  # (directions, features), orthonormal
    threshold: float  # of the cosine between an image's features and that span

    @classmethod
    def fit(cls, features: Tensor, groups: np.ndarray, held_out: Tensor) -> Self:
        """The threshold lies a little below the 5th percentile of images whose group had no part in the span."""
        points, scores = F.normalize(features), []
        count = int(np.clip(min(points.shape) // 4, 1, _MAX_DIRECTIONS))  # too few to hold any image's own features
        names, numbers = np.unique(groups, return_inverse=True)
        folds = (numbers if len(names) >= _FOLDS else np.arange(len(points))) % _FOLDS
        for left_out in (torch.from_numpy(folds == fold) for fold in np.unique(folds)):
            scores.append(cls(_principal_directions(points[~left_out], count), 0).similarity(points[left_out]))
        directions = _principal_directions(points, count)
        scores.append(cls(directions, 0).similarity(held_out))
        low, median = torch.cat(scores).quantile(torch.tensor([0.05, 0.5])).tolist()
        return cls(directions, low - max(_MARGIN * (median - low), _MIN_MARGIN))

    def similarity(self, features: Tensor) -> Tensor:
        return (F.normalize(features.float().cpu()) @ self.directions.T).norm(dim=1)

    def is_unfamiliar(self, features: Tensor) -> list[bool]:
        return (self.similarity(features) < self.threshold).tolist()

    def to_dict(self) -> dict:
        packed = base64.b64encode(self.directions.numpy().astype("<f2").tobytes()).decode()
        return {"threshold": self.threshold, "num_directions": len(self.directions), "directions": packed}

    @classmethod
    def from_dict(cls, saved: dict) -> Self:
        values = np.frombuffer(base64.b64decode(saved["directions"]), "<f2").astype(np.float32)
        return cls(torch.from_numpy(values).view(saved["num_directions"], -1), saved["threshold"])
