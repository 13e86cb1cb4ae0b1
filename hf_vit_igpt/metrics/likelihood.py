"""The score of a pixel model."""

import math
from typing import Any

from datasets import Value

from .base import LocalMetric


class PixelLikelihood(LocalMetric):
    """Cross-entropy per scored pixel, from each image's summed nats (predictions) and pixel count (references)."""

    inputs = {"predictions": Value("float64"), "references": Value("int64")}

    def _compute(self, predictions: Any, references: Any) -> dict[str, float]:
        nats = math.fsum(predictions) / sum(references)
        return {"nats_per_pixel": nats, "bits_per_pixel": nats / math.log(2)}
