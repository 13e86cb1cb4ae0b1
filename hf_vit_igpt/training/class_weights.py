"""The `class_weights` argument as a tensor."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..models.base_config import VisionConfig
from ..models.errors import InputError
from ..models.losses import MULTI_LABEL


def resolve_class_weights(
    given: str | Sequence[Any], config: VisionConfig, frequencies: Callable[[], Tensor]
) -> Tensor:
    values = [given] if isinstance(given, str) else list(given)
    if values == ["balanced"]:
        fractions = frequencies()
        if config.problem_type == MULTI_LABEL:  # weighs each class's positives against its negatives
            return torch.where((fractions > 0) & (fractions < 1), (1 - fractions) / fractions, 1.0)
        return torch.where(fractions > 0, 1 / (fractions * fractions.count_nonzero()), 1.0)
    try:
        weights = torch.tensor([float(value) for value in values])
    except ValueError:
        weights = torch.empty(0)
    if len(weights) != config.num_labels or not (weights >= 0).all():
        raise InputError(f"class_weights must be `balanced` or {config.num_labels} numbers of at least 0, not {given}")
    return weights
