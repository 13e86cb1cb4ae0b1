"""How well anomaly scores tell defects from good images, and defective pixels from the others."""

import numpy as np
from sklearn.metrics import roc_auc_score
from torch import Tensor

from ..models.patch_bank import THRESHOLD
from .base import VectorMetric

# Pixels are counted by their score, since a test set has too many to sort.
NUM_BINS = 1024


def count_pixels(heatmap: Tensor, is_defect: Tensor) -> Tensor:
    """Histograms of the good and the defective pixels' scores, (2, bins). The bins are finest near the threshold."""
    fractions = heatmap / (heatmap + THRESHOLD)
    bins = (fractions * NUM_BINS).long().clamp(0, NUM_BINS - 1)
    return (bins + NUM_BINS * is_defect).flatten().bincount(minlength=2 * NUM_BINS).view(2, NUM_BINS)


def score_images(scores: np.ndarray, is_anomalous: np.ndarray) -> dict[str, float]:
    """A metric that needs defects, or good images, is left out if there are none."""
    is_flagged = scores > THRESHOLD
    metrics = {}
    if is_anomalous.any() and not is_anomalous.all():
        metrics["auroc"] = float(roc_auc_score(is_anomalous, scores))
    if is_anomalous.any():
        metrics["recall"] = float(is_flagged[is_anomalous].mean())
    if not is_anomalous.all():
        metrics["false_alarm_rate"] = float(is_flagged[~is_anomalous].mean())
    return metrics


class AnomalyScores(VectorMetric):
    """A prediction starts with the image's score. A reference is 1 for a defect, and then any `count_pixels`."""

    def score(self, predictions: np.ndarray, references: np.ndarray) -> dict[str, float]:
        is_anomalous = references[:, 0] > 0
        metrics = score_images(predictions[:, 0], is_anomalous)
        counts = references[:, 1:].sum(0, dtype=np.float64)  # those of the good pixels, and then the defective
        if counts[:NUM_BINS].any() and counts[NUM_BINS:].any():
            is_defect = np.repeat([False, True], NUM_BINS)
            bins = np.tile(np.arange(NUM_BINS), 2)
            metrics["pixel_auroc"] = float(roc_auc_score(is_defect, bins, sample_weight=counts))
        return metrics | {"num_anomalous": int(is_anomalous.sum())}
