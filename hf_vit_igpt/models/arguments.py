"""The keyword arguments of `forward` that stock models have and ours do not need."""

from typing import Any

from torch import nn

from .errors import InputError

# Where one of these reaches a model that has no use for it, a stock model's output would not change either.
_HARMLESS_ARGUMENTS = frozenset(
    {
        "interpolate_pos_encoding",  # positions are always interpolated
        "labels",
        "num_items_in_batch",
        "output_router_logits",
        "pooled_only",  # our own hint, which only permits a model to skip work
        "return_loss",
        "use_cache",
    }
)


def refuse_unused_arguments(model: nn.Module, kwargs: dict[str, Any]) -> None:
    """Each backbone calls this with its leftover arguments, so that none is ignored in silence."""
    for name, value in kwargs.items():
        if value is not None and name not in _HARMLESS_ARGUMENTS:
            raise InputError(f"{type(model).__name__} does not support the argument {name}")
