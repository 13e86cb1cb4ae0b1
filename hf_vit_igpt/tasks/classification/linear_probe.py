"""The linear probe: a logistic regression on fixed features, and its out-of-fold predictions.

It is written in PyTorch because scikit-learn's cannot be regularised towards a trained head, nor fit multi-label data
as one model. `C` is the inverse of the regularisation's strength, as in scikit-learn.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...data.splits import assign_folds
from .features import Features, sample_rows

_NUM_FOLDS = 5
_MAX_OUT_OF_FOLD_IMAGES = 5000
_C_VALUES = (0.003, 0.03, 0.3)
_BIAS_PENALTY = 0.01  # keeps the bias of a class with no image finite
_LOGIT_SCALES = (0.5, 0.7, 1, 1.5, 2, 3, 5)


@dataclass(frozen=True)
class LinearProbe:
    weight: Tensor  # (classes, dimensions)
    bias: Tensor  # (classes,)

    @classmethod
    def zeros(cls, num_classes: int, num_dimensions: int) -> Self:
        return cls(torch.zeros(num_classes, num_dimensions), torch.zeros(num_classes))

    def __call__(self, vectors: Tensor) -> Tensor:
        return F.linear(vectors, self.weight, self.bias)

    def copy_to(self, layer: nn.Module) -> None:
        layer.load_state_dict({"weight": self.weight, "bias": self.bias})


def log_losses(logits: Tensor, labels: Tensor, class_weights: Tensor | None = None) -> Tensor:
    """The cross-entropy of each image. `labels` are class ids, or (images, classes) for multi-label data."""
    if labels.ndim == 2:
        return F.binary_cross_entropy_with_logits(logits, labels, reduction="none", pos_weight=class_weights).sum(1)
    return F.cross_entropy(logits, labels, class_weights, reduction="none")


@torch.enable_grad()
def fit_linear_probe(
    vectors: Tensor,
    labels: Tensor,
    prior: LinearProbe,
    C: float,
    class_weights: Tensor | None = None,
    *,
    feature_scale: Tensor | None = None,
    max_iterations: int = 40,
) -> LinearProbe:
    """Fit a logistic regression whose L2 penalty is on its distance from `prior`.

    The features are centred and divided by `feature_scale` for the fit, and the result reads them as they were. By
    default all dimensions share one scale, so that those which hold mere noise are not enlarged.
    """
    mean = vectors.mean(0)
    if feature_scale is None:
        feature_scale = (vectors - mean).std().nan_to_num(1).clamp(min=1e-6)
    standardised = (vectors - mean) / feature_scale
    prior_logits = prior(vectors)
    weight = torch.zeros_like(prior.weight, requires_grad=True)
    bias = torch.zeros_like(prior.bias, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [weight, bias], max_iter=max_iterations, history_size=10, tolerance_change=1e-6, line_search_fn="strong_wolfe"
    )

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        logits = prior_logits + F.linear(standardised, weight, bias)
        penalty = weight.square().sum() / C + _BIAS_PENALTY * bias.square().sum()
        loss = (log_losses(logits, labels, class_weights).sum() + penalty / 2) / len(vectors)
        loss.backward()
        return loss.detach()

    optimizer.step(compute_loss)
    unscaled_weight = weight.detach() / feature_scale
    unscaled_bias = bias.detach() - unscaled_weight @ mean
    return LinearProbe(prior.weight + unscaled_weight, prior.bias + unscaled_bias)


@dataclass(frozen=True, kw_only=True)
class OutOfFoldPredictions:
    """Each image is predicted by a probe that saw neither it nor its group."""

    C: float
    rows: np.ndarray  # of the features; past 5,000 images, a sample
    logits: Tensor
    labels: Tensor
    groups: np.ndarray

    @property
    def error_rate(self) -> float:
        """The fraction of the images that are wrong in any label."""
        if self.labels.ndim == 2:
            is_wrong = ((self.logits > 0) != self.labels.bool()).any(1)
        else:
            is_wrong = self.logits.argmax(1) != self.labels
        return float(is_wrong.float().mean())

    @property
    def calibrated_loss(self) -> float:
        """The log loss at about the best temperature, so that a probe does not lose for being underconfident."""
        return min(float(log_losses(self.logits * scale, self.labels).mean()) for scale in _LOGIT_SCALES)


def predict_out_of_fold(features: Features, prior: LinearProbe, C: float) -> OutOfFoldPredictions:
    rows = sample_rows(len(features), _MAX_OUT_OF_FOLD_IMAGES)
    vectors = features.vectors[rows]
    labels = features.labels[rows]
    groups = features.groups[rows]
    if len(np.unique(groups)) < _NUM_FOLDS:  # too few groups to fill the folds
        groups = rows
    strata = labels.numpy() if labels.ndim == 1 else np.zeros(len(rows))
    folds = assign_folds(groups, strata, _NUM_FOLDS, 0)

    logits = prior(vectors)
    for fold in np.unique(folds):
        is_held_out = torch.from_numpy(folds == fold)
        if not is_held_out.all():
            probe = fit_linear_probe(vectors[~is_held_out], labels[~is_held_out], prior, C)
            logits[is_held_out] = probe(vectors[is_held_out])
    return OutOfFoldPredictions(C=C, rows=rows, logits=logits, labels=labels, groups=groups)


def choose_regularisation(
    features: Features, prior: LinearProbe, C_values: Sequence[float] = _C_VALUES
) -> OutOfFoldPredictions:
    """The out-of-fold predictions for the best of `C_values`."""
    candidates = [predict_out_of_fold(features, prior, C) for C in C_values]
    return min(candidates, key=lambda predictions: predictions.calibrated_loss)
