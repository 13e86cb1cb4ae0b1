"""The score of a pixel model."""

import math
from typing import Any

from datasets import Value

from .base import LocalMetric


def likelihood_scores(nats_per_pixel: float, num_channels: int | None) -> dict[str, float]:
    """A full-colour model, which has `num_channels`, also gets the bits of one 8-bit value."""
    bits_per_pixel = nats_per_pixel / math.log(2)
    scores = {"nats_per_pixel": nats_per_pixel, "bits_per_pixel": bits_per_pixel}
    return scores if num_channels is None else {"bits_per_dim": bits_per_pixel / num_channels, **scores}


class PixelLikelihood(LocalMetric):
    """Cross-entropy per scored pixel, from each image's summed nats (predictions) and pixel count (references)."""

    inputs = {"predictions": Value("float64"), "references": Value("int64")}

    def __init__(self, num_channels: int | None = None) -> None:
        super().__init__()
        self.num_channels = num_channels

    def _compute(self, predictions: Any, references: Any) -> dict[str, float]:
        return likelihood_scores(math.fsum(predictions) / sum(references), self.num_channels)
