"""Learning rates by depth."""

from collections import defaultdict
from typing import Any

from torch import nn

from ..models.base_model import VisionPreTrainedModel
from .arguments import VisionTrainingArguments


def layered_groups(model: VisionPreTrainedModel, groups: list[dict], args: VisionTrainingArguments) -> list[dict]:
    """Split an optimiser's parameter groups by learning rate. The head's comes first, as Trainer logs that one."""
    learning_rates: dict[nn.Parameter, Any] = dict.fromkeys(model.parameters(), args.learning_rate)
    if args.backbone_learning_rate is not None:
        learning_rates.update(dict.fromkeys(model.pretrained_part().parameters(), args.backbone_learning_rate))
    parts = model.depth_groups()
    steps_down = {parameter: len(parts) - index for index, part in enumerate(parts) for parameter in part.parameters()}
    learning_rates.update(
        {parameter: learning_rates[parameter] * args.layer_decay**steps for parameter, steps in steps_down.items()}
    )
    if args.head_learning_rate is not None:
        for part in model.head_modules():
            learning_rates.update(dict.fromkeys(part.parameters(), args.head_learning_rate))

    layered = []
    for group in groups:
        by_rate = defaultdict(list)
        for parameter in group["params"]:
            by_rate[learning_rates[parameter]].append(parameter)
        layered += [{**group, "params": parameters, "lr": own_rate} for own_rate, parameters in by_rate.items()]
    return sorted(layered, key=lambda group: -group["lr"])
