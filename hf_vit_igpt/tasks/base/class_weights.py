"""The `class_weights` argument as a tensor."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...models.base_config import VisionConfig
from ...models.errors import InputError
from ...models.losses import MULTI_LABEL


def resolve_class_weights(
    given: str | Sequence[str | float], config: VisionConfig, count_frequencies: Callable[[], Tensor]
) -> Tensor:
    """`count_frequencies` returns each class's fraction of the training data. Only `balanced` calls it."""
    values = [given] if isinstance(given, str) else list(given)
    if values == ["balanced"]:
        return _balance(count_frequencies(), is_multi_label=config.problem_type == MULTI_LABEL)
    message = f"class_weights must be `balanced` or {config.num_labels} numbers from 0 up and not all 0, not {given}"
    try:
        weights = torch.tensor([float(value) for value in values])
    except ValueError:
        raise InputError(message) from None
    if len(weights) != config.num_labels or not (weights >= 0).all() or not 0 < weights.sum() < torch.inf:
        raise InputError(message)
    return weights


def _balance(frequencies: Tensor, is_multi_label: bool) -> Tensor:
    is_present = frequencies > 0
    if is_multi_label:  # the ratio of each class's negatives to its positives, as in `pos_weight`
        return torch.where(is_present & (frequencies < 1), (1 - frequencies) / frequencies, 1.0)
    return torch.where(is_present, 1 / (frequencies * is_present.sum()), 1.0)
