"""The linear probe: a logistic regression on fixed features, and its out-of-fold predictions.

It is written in PyTorch because scikit-learn's cannot be regularised towards a trained head, nor fit multi-label data
as one model. `C` is the inverse of the regularisation's strength, as in scikit-learn.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ...data.splits import assign_folds
from ..image_level.features import Features, LinearHead

_NUM_FOLDS = 5
_MAX_LOGITS_AT_ONCE = 1_000_000  # a fit holds several copies of them
_BIAS_PENALTY = 0.01  # keeps the bias of a class with no image finite


def log_losses(logits: Tensor, labels: Tensor, class_weights: Tensor | None = None) -> Tensor:
    """The cross-entropy of each image. `labels` are class ids, or (images, classes) for multi-label data."""
    if labels.ndim == 2:
        return F.binary_cross_entropy_with_logits(logits, labels, reduction="none", pos_weight=class_weights).sum(1)
    return F.cross_entropy(logits, labels, class_weights, reduction="none")


@torch.enable_grad()
def fit_linear_probe(
    vectors: Tensor,
    labels: Tensor,
    prior: LinearHead,
    C: float,
    class_weights: Tensor | None = None,
    *,
    feature_scale: Tensor | None = None,
    max_iterations: int = 40,
) -> LinearHead:
    """Fit a logistic regression whose L2 penalty is on its distance from `prior`.

    The features are centred and divided by `feature_scale` for the fit, and the result reads them as they were. By
    default all dimensions share one scale, so that those which hold mere noise are not enlarged.
    """
    mean = vectors.mean(0)
    if feature_scale is None:
        feature_scale = (vectors - mean).std().nan_to_num(1).clamp(min=1e-6)
    standardised = (vectors - mean) / feature_scale
    rows_at_once = max(1, _MAX_LOGITS_AT_ONCE // len(prior.bias))
    batches = list(zip(standardised.split(rows_at_once), labels.split(rows_at_once), strict=True))
    prior_weight = prior.weight * feature_scale  # for the standardised features
    prior_bias = prior(mean)
    weight = torch.zeros_like(prior.weight, requires_grad=True)
    bias = torch.zeros_like(prior.bias, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [weight, bias], max_iter=max_iterations, history_size=10, tolerance_change=1e-6, line_search_fn="strong_wolfe"
    )

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        penalty = (weight.square().sum() / C + _BIAS_PENALTY * bias.square().sum()) / 2 / len(vectors)
        penalty.backward()
        total = penalty.detach()
        for batch_vectors, batch_labels in batches:
            logits = F.linear(batch_vectors, prior_weight + weight, prior_bias + bias)
            loss = log_losses(logits, batch_labels, class_weights).sum() / len(vectors)
            loss.backward()
            total += loss.detach()
        return total

    optimizer.step(compute_loss)
    unscaled_weight = weight.detach() / feature_scale
    unscaled_bias = bias.detach() - unscaled_weight @ mean
    return LinearHead(prior.weight + unscaled_weight, prior.bias + unscaled_bias)


def predict_out_of_fold(features: Features, C: float) -> Tensor:
    """Each image's logits, by a probe that saw neither it nor its group. `features` has one label for each image."""
    groups = features.groups
    if len(np.unique(groups)) < _NUM_FOLDS:  # too few groups to fill the folds
        groups = np.arange(len(features))
    folds = assign_folds(groups, features.labels.numpy(), _NUM_FOLDS, 0)
    # The prior is zero, since a trained head may have learned the very labels that are in question.
    prior = LinearHead.zeros(features.logits.shape[1], features.vectors.shape[1])
    logits = prior(features.vectors)
    for fold in np.unique(folds):
        is_held_out = torch.from_numpy(folds == fold)
        if not is_held_out.all():
            probe = fit_linear_probe(features.vectors[~is_held_out], features.labels[~is_held_out], prior, C)
            logits[is_held_out] = probe(features.vectors[is_held_out])
    return logits
