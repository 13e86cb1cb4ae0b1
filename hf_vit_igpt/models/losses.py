"""Losses. As in transformers, each is a mean over a batch's labelled images or pixels."""

import torch
from torch import Tensor
from torch.nn import functional as F

from .base_config import REGRESSION, VisionConfig
from .errors import InputError

IGNORED = -100
SINGLE_LABEL = "single_label_classification"
MULTI_LABEL = "multi_label_classification"
_HUBER_DELTA = 0.3  # in standard deviations of a target


def mean_of_counted(losses: Tensor, is_counted: Tensor) -> Tensor:
    """The mean of the losses where `is_counted` is true, or 0 if it is true nowhere."""
    return (losses * is_counted).sum() / is_counted.sum().clamp(min=1)


def _infer_problem_type(num_labels: int, labels: Tensor) -> str:
    """The rule of transformers' classifiers."""
    if num_labels == 1:
        return REGRESSION
    return MULTI_LABEL if labels.is_floating_point() else SINGLE_LABEL


def classification_loss(
    config: VisionConfig,
    logits: Tensor,
    labels: Tensor,
    smoothing: float = 0.0,
    weights: Tensor | None = None,
    num_items_in_batch: Tensor | int | None = None,
) -> Tensor:
    """The loss of `config.problem_type`. If that is None, it is inferred from the labels and kept in the config.

    Single labels are class ids, (batch,), or soft labels, (batch, classes). A label of -100 is left out.
    """
    logits = logits.float()
    labels = labels.to(logits.device)
    problem_type = config.problem_type or _infer_problem_type(config.num_labels, labels)
    if problem_type == MULTI_LABEL:
        loss = _multi_label_loss(logits, labels, smoothing, weights)
    elif problem_type == REGRESSION or config.num_labels == 1:
        loss = _regression_loss(config, logits, labels.float().view_as(logits))
    else:
        loss = _single_label_loss(logits, labels, smoothing, weights, num_items_in_batch)
    config.problem_type = problem_type
    return loss


def _regression_loss(config: VisionConfig, values: Tensor, targets: Tensor) -> Tensor:
    """transformers' mean squared error, unless the config gives the targets' scale.

    Then it is Huber's loss of the standardized errors, in which each target counts alike and no outlier dominates.
    """
    if config.target_std is None:
        return F.mse_loss(values, targets)
    return F.smooth_l1_loss(config.to_head_units(values), config.to_head_units(targets), beta=_HUBER_DELTA)


def _multi_label_loss(logits: Tensor, labels: Tensor, smoothing: float, weights: Tensor | None) -> Tensor:
    is_counted = labels != IGNORED
    targets = labels.float() * is_counted * (1 - smoothing) + smoothing / 2
    losses = F.binary_cross_entropy_with_logits(logits, targets, pos_weight=weights, reduction="none")
    return mean_of_counted(losses, is_counted)


def _single_label_loss(
    logits: Tensor, labels: Tensor, smoothing: float, weights: Tensor | None, num_items_in_batch: Tensor | int | None
) -> Tensor:
    if labels.shape == logits.shape:  # soft labels
        labels = labels.float()
        if ((labels.sum(-1) - 1).abs() > 0.01).any():
            raise InputError(f"a row of labels does not sum to 1; for several labels set problem_type={MULTI_LABEL!r}")
        is_counted = torch.ones(len(labels), dtype=torch.bool, device=labels.device)
    else:
        labels = labels.flatten()
        is_counted = labels != IGNORED
    losses = F.cross_entropy(logits, labels, weights, reduction="none", label_smoothing=smoothing)
    if num_items_in_batch is not None:  # the caller accumulates gradients over that many images
        return losses.sum() / torch.as_tensor(num_items_in_batch, device=losses.device)
    return mean_of_counted(losses, is_counted)


def dice_loss(logits: Tensor, labels: Tensor, ignored: int) -> Tensor:
    """One minus the soft Dice overlap of each class that an image holds, so that small classes count in full."""
    labels = labels.flatten(1)  # (batch, positions)
    is_counted = (labels != ignored).float()
    labels = labels * (labels != ignored)
    probabilities = logits.float().flatten(2).softmax(1)  # (batch, classes, positions)
    # Each position adds to its own class. One-hot labels would take several more passes over the logits.
    true_probabilities = probabilities.gather(1, labels[:, None])[:, 0]
    zeros = probabilities.new_zeros(probabilities.shape[:2])  # (batch, classes)
    areas = zeros.scatter_add(1, labels, is_counted)
    intersections = zeros.scatter_add(1, labels, true_probabilities * is_counted)
    predicted_areas = (probabilities * is_counted[:, None]).sum(2)
    overlaps = 2 * intersections / (predicted_areas + areas).clamp(min=1)
    num_classes = areas.count_nonzero(1)
    image_losses = ((1 - overlaps) * (areas > 0)).sum(1) / num_classes.clamp(min=1)
    return mean_of_counted(image_losses, num_classes > 0)


def dense_loss(
    logits: Tensor,
    labels: Tensor,
    smoothing: float = 0.0,
    weights: Tensor | None = None,
    denominator: Tensor | None = None,
) -> Tensor:
    """The cross-entropy of (batch, classes, ...) logits, averaged over the batch's labelled positions.

    `denominator` replaces the number of those, for the whole batch or for each image, (batch,).
    """
    num_images = len(labels)
    if logits.stride(1) == 1:  # classes are last in memory, where the softmax needs no copy
        logits = logits.movedim(1, -1).flatten(0, -2)
        labels = labels.flatten()
    losses = F.cross_entropy(logits.float(), labels, weights, reduction="none", label_smoothing=smoothing)
    if denominator is None:
        denominator = (labels != IGNORED).sum().clamp(min=1)
    image_sums = losses.reshape(num_images, -1).sum(1)
    return (image_sums / denominator).sum()


def binary_mask_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """SegFormer's loss for one class, (batch, 1, height, width): a mean over all pixels, where ignored ones add 0."""
    is_counted = labels != IGNORED
    targets = labels.float() * is_counted
    return F.binary_cross_entropy_with_logits(logits[:, 0].float(), targets, weight=is_counted.float())
