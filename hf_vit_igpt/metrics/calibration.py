"""Whether a classifier is right as often as it says, and how far its accuracy can be trusted."""

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from scipy.stats import norm
from torch import Tensor
from torch.nn import functional as F

NUM_BINS = 15
_MIN_GROUPS = 12  # to fit a temperature to
_PRIOR_SPREAD = 0.25  # of the temperature's logarithm


def reliability(confidences: np.ndarray, hits: np.ndarray, num_bins: int = NUM_BINS) -> tuple[np.ndarray, ...]:
    """For each bin of confidence that is not empty: its count, mean confidence and accuracy."""
    bins = np.minimum((np.nan_to_num(confidences) * num_bins).astype(int), num_bins - 1)
    counts = np.bincount(bins)
    sums = (np.bincount(bins, values)[counts > 0] for values in (confidences, hits))
    return counts[counts > 0], *(each / counts[counts > 0] for each in sums)


def calibration_error(confidences: np.ndarray, hits: np.ndarray) -> float:
    counts, said, right = reliability(confidences, hits)
    return float(np.average(np.abs(said - right), weights=counts))


def effective_count(groups: np.ndarray) -> float:
    """The images of a group are taken to stand or fall together, so a group counts about once."""
    sizes = np.unique(groups, return_counts=True)[1].astype(float)
    return float(sizes.sum() ** 2 / np.square(sizes).sum())


def fit_temperature(logits: Tensor, labels: Tensor, groups: np.ndarray | None = None, expected: float = 1.0) -> float:
    """Few groups move it little from `expected`. As in Platt's method, a perfect score has a mistake to come."""
    count = len(logits) if groups is None else effective_count(groups)
    if count < _MIN_GROUPS:
        return expected
    logits, doubt = logits.double(), 1 / (count + 2)

    def cost(log_temperature: float) -> float:
        scaled = logits / np.exp(log_temperature)
        if labels.ndim == 2:
            targets = torch.lerp(labels.double(), 1 - labels.double(), doubt)
            loss = F.binary_cross_entropy_with_logits(scaled, targets) * labels.shape[1]
        else:
            loss = F.cross_entropy(scaled, labels, label_smoothing=doubt)
        return count * float(loss) + ((log_temperature - np.log(expected)) / _PRIOR_SPREAD) ** 2 / 2

    return float(np.exp(minimize_scalar(cost, bounds=(-2.5, 2.5), method="bounded").x))


def interval(fraction: float, groups: np.ndarray) -> list[float]:
    """Wilson's, at 95%."""
    count, z = effective_count(groups), norm.ppf(0.975)
    centre, half = (
        fraction + z**2 / (2 * count),
        z * np.sqrt(fraction * (1 - fraction) / count + (z / (2 * count)) ** 2),
    )
    low, high = (np.array([centre - half, centre + half]) / (1 + z**2 / count)).clip(0, 1).tolist()
    return [min(low, fraction), max(high, fraction)]
