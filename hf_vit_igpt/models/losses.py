"""Losses. Each is a mean over images, so accumulated and distributed batches equal one large batch."""

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import PreTrainedConfig

from .errors import InputError

IGNORED = -100
MULTI_LABEL = "multi_label_classification"


def classification_loss(
    config: PreTrainedConfig, logits: Tensor, labels: Tensor, smoothing: float = 0.0, weights: Tensor | None = None
) -> Tensor:
    """`labels` are class ids (batch,) or probabilities (batch, classes), which a multi-label model reads one by one."""
    logits = logits.float()
    if config.problem_type == MULTI_LABEL:
        targets = labels.float() * (1 - smoothing) + smoothing / 2
        return F.binary_cross_entropy_with_logits(logits, targets, pos_weight=weights)
    if config.problem_type == "regression" or config.num_labels == 1:
        return F.mse_loss(logits, labels.float().view_as(logits))
    if labels.ndim == 2:
        labels = labels.float()
        if ((labels.sum(-1) - 1).abs() > 0.01).any():
            raise InputError(f"a row of labels does not sum to 1; for several labels set problem_type={MULTI_LABEL!r}")
    return F.cross_entropy(logits, labels, weights, reduction="none", label_smoothing=smoothing).mean()


def dice_loss(logits: Tensor, labels: Tensor, ignored: int) -> Tensor:
    """One minus the soft overlap of each class that an image holds, so that small classes count in full."""
    counted = (labels != ignored).flatten(1)[:, None]  # (batch, 1, positions)
    probabilities = logits.float().flatten(2).softmax(1) * counted  # (batch, classes, positions)
    truth = labels.flatten(1)[:, None] == torch.arange(logits.shape[1], device=labels.device)[:, None]
    areas = (truth & counted).sum(2)
    overlaps = 2 * (probabilities * truth).sum(2) / (probabilities.sum(2) + areas).clamp(min=1)
    return (((1 - overlaps) * (areas > 0)).sum(1) / areas.count_nonzero(1).clamp(min=1)).mean()


def dense_loss(
    logits: Tensor, labels: Tensor, ignored: int = IGNORED, smoothing: float = 0.0, weights: Tensor | None = None
) -> Tensor:
    """Cross-entropy of (batch, classes, ...) logits, averaged over each image's counted positions, then over images."""
    targets = labels
    if logits.stride(1) == 1:  # classes are last in memory, where the softmax needs no copy
        logits, targets = logits.movedim(1, -1).flatten(0, -2), labels.flatten()
    losses = F.cross_entropy(
        logits.float(), targets, weights, ignore_index=ignored, reduction="none", label_smoothing=smoothing
    ).view_as(labels)
    counted = (labels != ignored).flatten(1).sum(1)
    return (losses.flatten(1).sum(1) / counted.clamp(min=1)).mean()
