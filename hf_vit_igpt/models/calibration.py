"""What a run fits to a model's held-out predictions: thresholds for labels, or intervals for values."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn
from transformers import initialization

DEFAULT_THRESHOLD = 0.5


class Float32Buffers(nn.Module):
    """A module whose buffers stay in float32 when the model is cast to half precision."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def keep_dtype(buffer: Tensor) -> Tensor:
            converted = fn(buffer)
            return converted if converted.dtype == buffer.dtype else buffer.to(converted.device)

        return super()._apply(keep_dtype, recurse)


class LabelThresholds(Float32Buffers):
    """For each label of a multi-label model, the score over which it is present."""

    def __init__(self, num_labels: int) -> None:
        super().__init__()
        self.thresholds = nn.Buffer(torch.full((num_labels,), DEFAULT_THRESHOLD, dtype=torch.float32))

    def initialize(self) -> None:
        initialization.constant_(self.thresholds, DEFAULT_THRESHOLD)


class PredictionIntervals(Float32Buffers):
    """An interval around each predicted value. Its width may change with the value, as errors often grow with it.

    `knots` has a low and a high value for each target, and `margins` the interval's half width at both. Between the
    knots the margin is interpolated, and beyond them it is constant. Both are (targets, 2).
    """

    def __init__(self, num_targets: int) -> None:
        super().__init__()
        self.knots = nn.Buffer(torch.zeros(num_targets, 2, dtype=torch.float32))
        self.margins = nn.Buffer(torch.zeros(num_targets, 2, dtype=torch.float32))

    def initialize(self) -> None:
        initialization.zeros_(self.knots)
        initialization.zeros_(self.margins)

    def forward(self, values: Tensor) -> Tensor:
        """From (batch, targets) to the low and the high ends, (batch, targets, 2)."""
        values = values.to(self.knots)
        low, high = self.knots.unbind(1)
        span = torch.where(high > low, high - low, 1.0)
        position = ((values - low) / span).clamp(0, 1)
        margins = self.margins[:, 0] * (1 - position) + self.margins[:, 1] * position
        return torch.stack([values - margins, values + margins], dim=-1)
