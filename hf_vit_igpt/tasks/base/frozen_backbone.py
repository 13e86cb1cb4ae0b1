"""What the user's flags mean for a task that by default trains a head on the cached tokens of a frozen backbone."""

from dataclasses import fields

from ...data.augmentation import Augmentation
from .data import TaskData
from .training import RunRequest

_TUNING_ARGUMENTS = ("frozen_blocks", "lora_rank", "layer_decay", "backbone_learning_rate", "head_learning_rate")


def asks_to_tune_backbone(request: RunRequest) -> bool:
    """Whether the user gave an argument that would do nothing if the backbone were frozen."""
    given = request.training_arguments
    if "freeze_backbone" in given:
        return not given["freeze_backbone"]
    return any(given.get(name) is not None for name in _TUNING_ARGUMENTS)


def bypasses_token_cache(request: RunRequest, data_class: type[TaskData]) -> bool:
    """Whether even a frozen backbone has to run in every step."""
    given = request.training_arguments
    uncached = [field for field in fields(Augmentation) if field.name not in data_class.cached_augmentations]
    changes_pixels = any(given.get(field.name, field.default) != field.default for field in uncached)
    return changes_pixels or request.is_streaming or bool(given.get("lora_rank"))
