"""Learning rates by depth."""

from collections import defaultdict
from typing import Any

from torch import nn


def layered_groups(model: Any, groups: list[dict], args: Any) -> list[dict]:
    """Split an optimiser's parameter groups by learning rate. The head's comes first, as Trainer logs that one."""
    rates: dict[nn.Parameter, float] = dict.fromkeys(model.parameters(), args.learning_rate)
    if args.backbone_learning_rate is not None:
        rates.update(dict.fromkeys(model.pretrained_part().parameters(), args.backbone_learning_rate))
    parts = model.depth_groups()
    steps_down = {parameter: len(parts) - index for index, part in enumerate(parts) for parameter in part.parameters()}
    rates.update({parameter: rates[parameter] * args.layer_decay**steps for parameter, steps in steps_down.items()})
    if args.head_learning_rate is not None:
        for part in model.head_modules():
            rates.update(dict.fromkeys(part.parameters(), args.head_learning_rate))

    layered = []
    for group in groups:
        by_rate = defaultdict(list)
        for parameter in group["params"]:
            by_rate[rates[parameter]].append(parameter)
        layered += [{**group, "params": parameters, "lr": own_rate} for own_rate, parameters in by_rate.items()]
    return sorted(layered, key=lambda group: -group["lr"])
