"""Prediction intervals from held-out errors, by conformal prediction with normalized residuals (Lei et al., 2018)."""

import numpy as np
import torch
from scipy.stats import t as student_t

from ...metrics.calibration import effective_sample_size
from ...models.calibration import PredictionIntervals

COVERAGE = 0.9
_MIN_GROUPS_FOR_QUANTILE = 15  # with fewer, the largest errors have not been seen yet
_MIN_RELATIVE_MARGIN = 0.3  # of the mean error, at either knot


def fit_intervals(values: np.ndarray, truth: np.ndarray, groups: np.ndarray) -> PredictionIntervals:
    """`values` are predictions for images that the model was not trained on. Both arrays are (images, targets)."""
    num_targets = values.shape[1]
    intervals = PredictionIntervals(num_targets)
    for target in range(num_targets):
        predicted = values[:, target].astype(float)
        errors = np.abs(truth[:, target] - predicted)
        knots = np.array([predicted.min(), predicted.max()])
        intervals.knots[target] = torch.from_numpy(knots)
        intervals.margins[target] = torch.from_numpy(_fit_margins(predicted, errors, knots, groups))
    return intervals


def _fit_margins(predicted: np.ndarray, errors: np.ndarray, knots: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """The interval's half width at each knot."""
    num_groups = effective_sample_size(groups)
    if num_groups < _MIN_GROUPS_FOR_QUANTILE or knots[0] == knots[1] or not errors.any():
        # Student's prediction interval, which takes the errors to be normal.
        margin = student_t.ppf((1 + COVERAGE) / 2, num_groups) * np.sqrt(np.square(errors).mean())
        return np.full(2, margin)

    line = np.polynomial.Polynomial.fit(predicted, errors, deg=1)
    typical_errors = line(knots).clip(min=_MIN_RELATIVE_MARGIN * errors.mean())
    normalized_errors = errors / np.interp(predicted, knots, typical_errors)
    level = COVERAGE * (1 + 1 / num_groups)  # the finite-sample correction, in which a group counts about once
    return typical_errors * np.quantile(normalized_errors, level)
