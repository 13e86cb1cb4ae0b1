"""Learning rates by depth."""

from collections import defaultdict
from typing import Any

from torch import nn


def layered_groups(model: Any, groups: list[dict], decay: float, rate: float, head_rate: float | None) -> list[dict]:
    """Split an optimiser's parameter groups by learning rate. The head's comes first, as Trainer logs that one."""
    rates: dict[nn.Parameter, float] = {}
    for steps_down, part in enumerate(reversed(model.depth_groups()), start=1):
        rates.update(dict.fromkeys(part.parameters(), rate * decay**steps_down))
    for part in model.head_modules():
        rates.update(dict.fromkeys(part.parameters(), rate if head_rate is None else head_rate))

    layered = []
    for group in groups:
        by_rate = defaultdict(list)
        for parameter in group["params"]:
            by_rate[rates.get(parameter, rate)].append(parameter)
        layered += [{**group, "params": parameters, "lr": own_rate} for own_rate, parameters in by_rate.items()]
    return sorted(layered, key=lambda group: -group["lr"])
