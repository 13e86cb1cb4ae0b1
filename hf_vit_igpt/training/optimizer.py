"""Layer-wise learning rate decay, and the Muon optimizer."""

from collections import defaultdict
from typing import Any

import torch
from torch import nn

from ..models.base_model import VisionPreTrainedModel
from ..models.layers import Block
from .arguments import VisionTrainingArguments

ParameterGroup = dict[str, Any]


def split_by_learning_rate(
    model: VisionPreTrainedModel, groups: list[ParameterGroup], args: VisionTrainingArguments
) -> list[ParameterGroup]:
    """Split an optimizer's groups so that each has one learning rate. The highest is first, as Trainer logs that."""
    learning_rates = _assign_learning_rates(model, args)
    split_groups = []
    for group in groups:
        parameters_by_rate = defaultdict(list)
        for parameter in group["params"]:
            parameters_by_rate[learning_rates[parameter]].append(parameter)
        for learning_rate, parameters in parameters_by_rate.items():
            split_groups.append({**group, "params": parameters, "lr": learning_rate})
    return sorted(split_groups, key=lambda group: group["lr"], reverse=True)


def _assign_learning_rates(model: VisionPreTrainedModel, args: VisionTrainingArguments) -> dict[nn.Parameter, float]:
    learning_rates = dict.fromkeys(model.parameters(), float(args.learning_rate))
    if args.backbone_learning_rate is not None:
        for parameter in model.pretrained_part().parameters():
            learning_rates[parameter] = args.backbone_learning_rate

    layers = model.depth_groups()  # from the embeddings upwards
    distances_from_head = {}
    for index, layer in enumerate(layers):
        for parameter in layer.parameters():
            distances_from_head[parameter] = len(layers) - index
    for parameter, distance in distances_from_head.items():
        learning_rates[parameter] *= args.layer_decay**distance

    if args.head_learning_rate is not None:
        for module in model.head_modules():
            for parameter in module.parameters():
                learning_rates[parameter] = args.head_learning_rate
    return learning_rates


class MuonAndAdamW(torch.optim.Optimizer):
    """PyTorch's Muon for `matrices` and AdamW for the rest, as one optimizer with one schedule and one state.

    Muon's steps are scaled to the size of AdamW's, so that both take the same learning rate.
    """

    def __init__(self, adamw: torch.optim.Optimizer, matrices: set[nn.Parameter]) -> None:
        self.adamw = adamw
        self.muon = torch.optim.Muon(list(matrices), adjust_lr_fn="match_rms_adamw")
        groups = []
        for group in adamw.param_groups:
            adamw_parameters = [parameter for parameter in group["params"] if parameter not in matrices]
            if adamw_parameters:
                groups.append(group | {"params": adamw_parameters, "is_muon": False})
            muon_parameters = [parameter for parameter in group["params"] if parameter in matrices]
            if muon_parameters:
                settings = self.muon.defaults | {"lr": group["lr"], "weight_decay": group["weight_decay"]}
                groups.append(settings | {"params": muon_parameters, "is_muon": True})
        super().__init__(groups, {"lr": adamw.defaults["lr"]})

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        # `load_state_dict` replaces our state and groups, so they are handed to the two optimizers at every step.
        for optimizer, is_muon in ((self.adamw, False), (self.muon, True)):
            optimizer.state = self.state
            optimizer.param_groups = [group for group in self.param_groups if group["is_muon"] == is_muon]
            optimizer.step()


def block_matrices(model: nn.Module) -> set[nn.Parameter]:
    """Return the trainable weight matrices of the transformer blocks, which are what Muon is meant for."""
    blocks = [module for module in model.modules() if isinstance(module, Block)]
    parameters = (parameter for block in blocks for parameter in block.parameters())
    return {parameter for parameter in parameters if parameter.ndim == 2 and parameter.requires_grad}
