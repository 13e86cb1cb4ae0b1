"""The threshold: a conformal quantile of the good training images' scores, each from a bank without its relatives."""

from typing import NamedTuple

import numpy as np

# Neighbours in the data's order often show one part or one batch, which a new image would not find in the bank.
_NEIGHBOR_FRACTION = 0.02  # of the images, on each side
_MAX_NEIGHBORS = 50


def find_relatives(groups: np.ndarray, image: int) -> np.ndarray:
    """Marks the images that must be out of the bank when `image` is scored: its group and its neighbours."""
    is_in_group = groups == groups[image]
    num_neighbors = min(_MAX_NEIGHBORS, round(_NEIGHBOR_FRACTION * len(groups)))
    is_near = np.abs(np.arange(len(groups)) - image) <= num_neighbors
    is_relative = is_in_group | is_near
    return is_in_group if is_relative.all() else is_relative


class Threshold(NamedTuple):
    distance: float
    lowest_rate: float  # the lowest false alarm rate that this many groups support


def conformal_threshold(distances: np.ndarray, groups: np.ndarray, rate: float) -> Threshold:
    """The lowest of `distances` that a good image of a new group exceeds with a probability of at most `rate`.

    Each group has the same weight, and so has the new one, which may be the highest. If there are too few groups for
    `rate`, the threshold is the highest distance.
    """
    _, group_of_image, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    group_weight = 1 / (len(sizes) + 1)
    order = np.argsort(-distances)
    weights = group_weight / sizes[group_of_image[order]]
    rates = group_weight + weights.cumsum() - weights  # with each image's distance in turn as the threshold
    num_allowed = int((rates <= rate * (1 + 1e-9)).sum())
    return Threshold(distance=float(distances[order[max(0, num_allowed - 1)]]), lowest_rate=group_weight)


def groups_needed(rate: float) -> int:
    return int(np.ceil(1 / rate - 1e-9)) - 1
