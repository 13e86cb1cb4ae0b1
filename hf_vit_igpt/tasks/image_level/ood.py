"""Fitting the out-of-distribution detector, which sets `unfamiliar` for an image unlike the training data.

The test is the PCA reconstruction error of the image's features: those of a familiar image lie mostly within the
principal directions of the training images' features.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ...models.ood import OODDetector
from ..base.inference import Model
from .features import Features

_MAX_DIRECTIONS = 64
_IMAGES_PER_DIRECTION = 4  # with more directions than that, any single image would be reconstructed well
_NUM_FOLDS = 5
# The threshold lies below the 5th percentile by this fraction of its distance from the median.
_RELATIVE_MARGIN = 0.25
# The margin is also at least twice that percentile's distance from 1, within these bounds. Images as alike as X-rays
# all lie so near 1 that a fixed margin would let photos pass, and the lower bound leaves room for rounding.
_LEAST_MARGIN_BOUNDS = (0.005, 0.02)


def fit_ood_detector(model: Model, train_vectors: Tensor, held_out_similarities: Tensor) -> None:
    low, median = held_out_similarities.quantile(torch.tensor([0.05, 0.5])).tolist()
    least_margin = float(np.clip(2 * (1 - low), *_LEAST_MARGIN_BOUNDS))
    margin = max(_RELATIVE_MARGIN * (median - low), least_margin)
    model.set_ood_detector(_principal_directions(train_vectors, len(train_vectors)), low - margin)


def measure_similarities(train_vectors: Tensor, held_out_vectors: Tensor, num_images: int) -> Tensor:
    """How well the principal directions of the training features reconstruct each held-out image's.

    There are as many directions as in the saved detector, which is fitted to `num_images`.
    """
    return OODDetector(_principal_directions(train_vectors, num_images), 0).similarity(held_out_vectors)


def cross_validate_similarities(train: Features) -> Tensor:
    """Each training image's similarity, by directions in which its group had no part."""
    group_names, group_ids = np.unique(train.groups, return_inverse=True)
    if len(group_names) < _NUM_FOLDS:
        group_ids = np.arange(len(train))
    folds = group_ids % _NUM_FOLDS
    similarities = []
    for fold in np.unique(folds):
        is_held_out = torch.from_numpy(folds == fold)
        similarities.append(measure_similarities(train.vectors[~is_held_out], train.vectors[is_held_out], len(train)))
    return torch.cat(similarities)


def _principal_directions(vectors: Tensor, num_images: int) -> Tensor:
    """Orthonormal rows, (directions, dimensions)."""
    points = F.normalize(vectors)
    count = int(np.clip(min(num_images, points.shape[1]) // _IMAGES_PER_DIRECTION, 1, _MAX_DIRECTIONS))
    if not len(points):
        return torch.zeros(count, points.shape[1])
    # A full SVD of wide features would take minutes. The randomised one is seeded, so that it repeats.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        rank = min(2 * count, *points.shape)
        _, _, right_vectors = torch.svd_lowrank(points.nan_to_num(), rank, niter=4)
    return right_vectors[:, :count].T.contiguous()
