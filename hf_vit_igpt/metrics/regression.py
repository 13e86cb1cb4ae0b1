"""Scores of predicted numbers, in the targets' own units."""

from collections.abc import Sequence

import numpy as np
from scipy.stats import t as student_t
from sklearn.metrics import mean_absolute_error, r2_score, root_mean_squared_error

from .base import VectorMetric
from .calibration import effective_sample_size


class RegressionScores(VectorMetric):
    """The mean absolute error, the root mean squared error, R2, and how often the interval holds the true value.

    A row of predictions has each target's value, low end and high end in turn; the ends are NaN without an interval.
    With several targets each score is their mean, and `mae/<name>` and the like are those of one.
    """

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__()
        self.names = list(names)

    def score(self, predictions: np.ndarray, references: np.ndarray) -> dict[str, float]:
        truth = references.astype(float)  # (images, targets)
        values, low, high = np.moveaxis(predictions.astype(float).reshape(*truth.shape, 3), -1, 0)
        by_target = {name: np.full(len(self.names), np.nan) for name in ("mae", "rmse", "r2")}
        if np.isfinite(values).all():  # a run that diverged is reported by the trainer
            by_target["mae"] = mean_absolute_error(truth, values, multioutput="raw_values")
            by_target["rmse"] = root_mean_squared_error(truth, values, multioutput="raw_values")
            # One image has no variance to explain. For a constant target scikit-learn gives 0 too.
            has_variance = len(truth) > 1
            by_target["r2"] = (
                r2_score(truth, values, multioutput="raw_values") if has_variance else np.zeros_like(truth[0])
            )
        if not np.isnan(low).any():
            by_target["interval_coverage"] = ((low <= truth) & (truth <= high)).mean(0)
            by_target["interval_width"] = (high - low).mean(0)

        scores = {metric: float(each.mean()) for metric, each in by_target.items()}
        if len(self.names) > 1:
            for metric, each in by_target.items():
                scores |= {f"{metric}/{name}": float(score) for name, score in zip(self.names, each, strict=True)}
        return scores


def mae_interval(mae: float, rmse: float, groups: np.ndarray) -> list[float] | None:
    """The 95% interval of a mean absolute error, in which a group counts about once. None for a single group."""
    size = effective_sample_size(groups)
    if size < 2:
        return None
    deviation = np.sqrt(max(0.0, rmse**2 - mae**2))  # of the absolute errors
    margin = student_t.ppf(0.975, size - 1) * deviation / np.sqrt(size - 1)
    return [float(max(0.0, mae - margin)), float(mae + margin)]
