"""Whether a classifier is right as often as it says, and how far its accuracy can be trusted."""

from typing import NamedTuple

import numpy as np
from scipy.stats import norm

NUM_BINS = 15


class ReliabilityBins(NamedTuple):
    """One value for each bin of confidence that is not empty."""

    counts: np.ndarray
    confidences: np.ndarray
    accuracies: np.ndarray


def reliability_bins(confidences: np.ndarray, is_right: np.ndarray, num_bins: int = NUM_BINS) -> ReliabilityBins:
    bins = (np.nan_to_num(confidences) * num_bins).astype(int)
    bins = np.minimum(bins, num_bins - 1)
    is_used = np.bincount(bins) > 0
    counts = np.bincount(bins)[is_used]
    return ReliabilityBins(
        counts=counts,
        confidences=np.bincount(bins, confidences)[is_used] / counts,
        accuracies=np.bincount(bins, is_right)[is_used] / counts,
    )


def calibration_error(confidences: np.ndarray, is_right: np.ndarray) -> float:
    """The expected calibration error: the mean gap between confidence and accuracy."""
    bins = reliability_bins(confidences, is_right)
    return float(np.average(np.abs(bins.confidences - bins.accuracies), weights=bins.counts))


def effective_sample_size(groups: np.ndarray) -> float:
    """Kish's formula. The images of a group are taken to be right or wrong together, so a group counts about once."""
    _, sizes = np.unique(groups, return_counts=True)
    sizes = sizes.astype(float)
    return float(sizes.sum() ** 2 / np.square(sizes).sum())


def wilson_interval(fraction: float, groups: np.ndarray) -> list[float]:
    """The 95% interval of a fraction of the images. SciPy's takes only a whole number of trials."""
    n = effective_sample_size(groups)
    z = norm.ppf(0.975)
    denominator = 1 + z**2 / n
    centre = (fraction + z**2 / (2 * n)) / denominator
    half_width = z * np.sqrt(fraction * (1 - fraction) / n + (z / (2 * n)) ** 2) / denominator
    low = np.clip(centre - half_width, 0, fraction)
    high = np.clip(centre + half_width, fraction, 1)
    return [float(low), float(high)]
