"""Learning rates by depth, and Muon."""

from collections import defaultdict
from typing import Any

import torch
from torch import nn

from ..models.base_model import VisionPreTrainedModel
from ..models.layers import Block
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


class MuonAndAdamW(torch.optim.Optimizer):
    """PyTorch's Muon for `matrices` and AdamW for the rest, as one optimiser with one schedule and one state.

    Muon's steps are scaled to the size of AdamW's, so that both take the same learning rate.
    """

    def __init__(self, adamw: torch.optim.Optimizer, matrices: set[nn.Parameter]) -> None:
        self.parts = adamw, torch.optim.Muon(list(matrices), adjust_lr_fn="match_rms_adamw")
        groups = []
        for group in adamw.param_groups:
            for is_muon in (False, True):
                own = (
                    self.parts[1].defaults | {name: group[name] for name in ("lr", "weight_decay")}
                    if is_muon
                    else group
                )
                if parameters := [each for each in group["params"] if (each in matrices) == is_muon]:
                    groups.append(own | {"params": parameters, "is_muon": is_muon})
        super().__init__(groups, {"lr": adamw.defaults["lr"]})

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for is_muon, part in enumerate(self.parts):  # anew each time, as loading a state replaces both
            part.state, part.param_groups = (
                self.state,
                [each for each in self.param_groups if each["is_muon"] == is_muon],
            )
            part.step()


def block_matrices(model: nn.Module) -> set[nn.Parameter]:
    blocks = [part for part in model.modules() if isinstance(part, Block)]
    return {each for block in blocks for each in block.parameters() if each.ndim == 2 and each.requires_grad}
