"""A linear head for regression: ridge regression on standardized features."""

import numpy as np
import torch
from sklearn.linear_model import Ridge
from sklearn.preprocessing import StandardScaler
from torch import Tensor

from ...data.rows import sample_rows
from ...data.splits import assign_folds
from ..image_level.features import LinearHead

_ALPHAS = np.geomspace(1, 1e5, 11)
_DEFAULT_ALPHA = 100.0  # for one group of images, which cannot be cross-validated
_NUM_FOLDS = 5
_MAX_CROSS_VALIDATED = 3000  # images


def fit_ridge(features: Tensor, targets: Tensor, groups: np.ndarray, tolerance: float = 0.0) -> LinearHead:
    """`features` is (images, dimensions), and `targets` is (images, targets).

    Each target gets the weakest penalty whose cross-validated error is within the fraction `tolerance` of the least.
    """
    scaler = StandardScaler()
    standardized = scaler.fit_transform(features.double().numpy())
    truth = targets.double().numpy()
    rows = sample_rows(len(truth), _MAX_CROSS_VALIDATED)
    alphas = _choose_alphas(standardized[rows], truth[rows], groups[rows], tolerance)
    ridge = Ridge(alphas, solver="cholesky").fit(standardized, truth)
    weight = ridge.coef_.reshape(truth.shape[1], -1) / scaler.scale_
    bias = ridge.intercept_ - weight @ scaler.mean_
    return LinearHead(torch.from_numpy(weight).float(), torch.from_numpy(bias).float())


def _choose_alphas(features: np.ndarray, truth: np.ndarray, groups: np.ndarray, tolerance: float) -> np.ndarray:
    num_targets = truth.shape[1]
    folds = assign_folds(groups, np.zeros(len(groups), int), _NUM_FOLDS, seed=0)
    if folds.min() == folds.max():
        return np.full(num_targets, _DEFAULT_ALPHA)

    # With a copy of the targets for each penalty, one singular value decomposition serves them all.
    copies = np.tile(truth, len(_ALPHAS))  # (images, penalties * targets)
    predictions = np.zeros_like(copies)
    for fold in np.unique(folds):
        is_held_out = folds == fold
        ridge = Ridge(_ALPHAS.repeat(num_targets), solver="svd").fit(features[~is_held_out], copies[~is_held_out])
        predictions[is_held_out] = ridge.predict(features[is_held_out])
    errors = np.abs(predictions - copies).mean(0).reshape(len(_ALPHAS), num_targets)
    is_good = errors <= errors.min(0) * (1 + tolerance)
    return _ALPHAS[is_good.argmax(0)]
