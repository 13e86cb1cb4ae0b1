"""How far generated images are from real ones, in a backbone's features."""

import numpy as np

from ..models.errors import InputError
from .base import VectorMetric


def frechet_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Between the Gaussians fitted to two sets of vectors, each (count, features)."""
    if min(len(first), len(second)) < 2:
        raise InputError("a Fréchet distance needs at least two images")
    mean_distance = np.square(first.mean(0, dtype=np.float64) - second.mean(0, dtype=np.float64)).sum()
    # With covariances A'A and B'B, the trace of their product's root is the sum of the singular values of AB'.
    # That stays real and exact where there are fewer images than features.
    a = _covariance_factor(first)
    b = _covariance_factor(second)
    covariance_distance = np.square(a).sum() + np.square(b).sum() - 2 * np.linalg.norm(a @ b.T, "nuc")
    return max(0.0, float(mean_distance + covariance_distance))


def _covariance_factor(vectors: np.ndarray) -> np.ndarray:
    """A matrix R for which R'R is the covariance of the vectors."""
    centred = vectors - vectors.mean(0, dtype=np.float64)
    return np.asarray(np.linalg.qr(centred / np.sqrt(len(vectors) - 1), mode="r"))


class FrechetDistance(VectorMetric):
    """From the features of generated images (predictions) and of real ones (references)."""

    def score(self, predictions: np.ndarray, references: np.ndarray) -> dict[str, float]:
        return {"frechet_distance": frechet_distance(predictions, references)}
