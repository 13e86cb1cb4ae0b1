"""A classifier's head, fitted to fixed features, with a prediction for each image by a head that never saw it."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..data.splits import folds_of

_INVERSE_STRENGTHS = (0.003, 0.03, 0.3)
_FOLDS = 5
_MAX_VALIDATED = 5000  # images that the strength is chosen on


class Head(NamedTuple):
    weight: Tensor  # (classes, features)
    bias: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight, self.bias)


def log_losses(logits: Tensor, labels: Tensor, weights: Tensor | None = None) -> Tensor:
    """For each image. `labels` are ids, or (images, classes) marks where an image may have several."""
    if labels.ndim == 2:
        return F.binary_cross_entropy_with_logits(logits, labels, reduction="none", pos_weight=weights).sum(1)
    return F.cross_entropy(logits, labels, weights, reduction="none")


@torch.enable_grad()
def fit_head(features: Tensor, labels: Tensor, start: Head, inverse_strength: float, weights: Tensor | None) -> Head:
    """Logistic regression that is pulled towards `start`, which scikit-learn's cannot be."""
    mean = features.mean(0)
    scale = (features - mean).std().nan_to_num(1).clamp(min=1e-6)  # one for all, or features of mere noise would grow
    standard, offset = (features - mean) / scale, start(features)
    change = Head(torch.zeros_like(start.weight, requires_grad=True), torch.zeros_like(start.bias, requires_grad=True))
    optimizer = torch.optim.LBFGS(
        change, max_iter=40, history_size=10, tolerance_change=1e-6, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        optimizer.zero_grad()
        penalty = change.weight.square().sum() / inverse_strength + 0.01 * change.bias.square().sum()
        total = (log_losses(offset + change(standard), labels, weights).sum() + penalty / 2) / len(features)
        total.backward()
        return total.detach()

    optimizer.step(loss)
    weight = change.weight.detach() / scale
    return Head(start.weight + weight, start.bias + change.bias.detach() - weight @ mean)


class CrossFit(NamedTuple):
    inverse_strength: float
    rows: np.ndarray  # those that were predicted
    groups: np.ndarray
    logits: Tensor

    def error(self, labels: Tensor) -> float:
        """The fraction of the images that are wrong in any label."""
        labels = labels[self.rows]
        wrong = ((self.logits > 0) != labels.bool()).any(1) if labels.ndim == 2 else self.logits.argmax(1) != labels
        return float(wrong.float().mean())


def sample_of(total: int, count: int) -> np.ndarray:
    return np.sort(np.random.default_rng(0).permutation(total)[:count])


def cross_fit(
    features: Tensor, labels: Tensor, groups: np.ndarray, start: Head, inverse_strength: float | None = None
) -> CrossFit:
    """The strength under which held-out groups are predicted best, and those predictions."""
    rows = sample_of(len(features), _MAX_VALIDATED)
    features, labels = features[rows], labels[rows]
    groups = groups[rows] if len(np.unique(groups[rows])) >= _FOLDS else rows
    folds = folds_of(groups, labels.numpy() if labels.ndim == 1 else np.zeros(len(rows)), _FOLDS, 0)
    fits = [
        CrossFit(each, rows, groups, start(features))
        for each in ([inverse_strength] if inverse_strength else _INVERSE_STRENGTHS)
    ]
    for held_out in (torch.from_numpy(folds == fold) for fold in np.unique(folds) if len(rows) > 1):
        for fit in fits:
            head = fit_head(features[~held_out], labels[~held_out], start, fit.inverse_strength, None)
            fit.logits[held_out] = head(features[held_out])
    # At each one's best temperature, so that a timid head does not lose for that alone.
    return min(
        fits, key=lambda fit: min(log_losses(fit.logits * gain, labels).mean() for gain in (0.5, 0.7, 1, 1.5, 2, 3, 5))
    )
