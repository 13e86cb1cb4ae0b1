"""How far generated images are from real ones, in a backbone's features."""

import numpy as np

from ..models.errors import InputError
from .base import VectorMetric


def frechet_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Between the Gaussians fitted to two sets of vectors, each (count, features)."""
    if min(len(first), len(second)) < 2:
        raise InputError("a Fréchet distance needs at least two images")
    means = [vectors.mean(0, dtype=np.float64) for vectors in (first, second)]
    # With covariances A'A and B'B, the trace of their product's root is the sum of the singular values of AB'.
    # That stays real and exact where there are fewer images than features.
    a, b = (
        np.asarray(np.linalg.qr((vectors - mean) / np.sqrt(len(vectors) - 1), mode="r"))
        for vectors, mean in zip((first, second), means, strict=True)
    )
    spread = np.square(a).sum() + np.square(b).sum() - 2 * np.linalg.norm(a @ b.T, "nuc")
    return max(0.0, float(np.square(means[0] - means[1]).sum() + spread))


class FrechetDistance(VectorMetric):
    """From the features of generated images (predictions) and of real ones (references)."""

    def score(self, predictions: np.ndarray, references: np.ndarray) -> dict[str, float]:
        return {"frechet_distance": frechet_distance(predictions, references)}
