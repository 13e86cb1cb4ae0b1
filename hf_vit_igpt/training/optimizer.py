"""Layer-wise learning rate decay, and the Muon optimizer."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from ..hardware import has_fast_bf16
from ..models.base_model import VisionPreTrainedModel
from ..models.layers import Block
from .arguments import VisionTrainingArguments

ParameterGroup = dict[str, Any]

_MUON_MOMENTUM = 0.95
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_STEPS = 5
_ADAMW_STEP_RMS = 0.2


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


def _orthogonalize(matrix: Tensor) -> Tensor:
    """Bring all singular values near 1, by Muon's Newton-Schulz iteration."""
    is_tall = matrix.shape[0] > matrix.shape[1]
    # PyTorch's own Muon always takes bf16, which is many times slower on a CPU that lacks it.
    dtype = torch.float32 if matrix.is_cpu and not has_fast_bf16(on_cpu=True) else torch.bfloat16
    wide = (matrix.T if is_tall else matrix).to(dtype)
    wide = wide / wide.norm().clamp(min=1e-7)
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = wide @ wide.T
        polynomial = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        wide = torch.addmm(wide, polynomial, wide, beta=linear)
    return wide.T if is_tall else wide


class MuonAndAdamW(torch.optim.Optimizer):
    """Muon (Jordan et al., 2024) for `matrices` and AdamW for the rest, with one schedule and one state.

    Muon's steps are scaled to the size of AdamW's, so that both take the same learning rate. A convolution counts as
    a matrix with a row for each filter.
    """

    def __init__(self, adamw: torch.optim.Optimizer, matrices: set[nn.Parameter]) -> None:
        self.adamw = adamw
        groups = []
        for group in adamw.param_groups:
            adamw_parameters = [parameter for parameter in group["params"] if parameter not in matrices]
            if adamw_parameters:
                groups.append(group | {"params": adamw_parameters, "is_muon": False})
            muon_parameters = [parameter for parameter in group["params"] if parameter in matrices]
            if muon_parameters:
                settings = {"lr": group["lr"], "weight_decay": group["weight_decay"], "momentum": _MUON_MOMENTUM}
                groups.append(settings | {"params": muon_parameters, "is_muon": True})
        super().__init__(groups, {"lr": adamw.defaults["lr"]})

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        # `load_state_dict` replaces our state and groups, so they are handed to AdamW at every step.
        self.adamw.state = self.state
        self.adamw.param_groups = [group for group in self.param_groups if not group["is_muon"]]
        self.adamw.step()
        for group in self.param_groups:
            if group["is_muon"]:
                self._step_with_muon(group)

    @torch.no_grad()
    def _step_with_muon(self, group: ParameterGroup) -> None:
        momentum = group["momentum"]
        for parameter in group["params"]:
            if parameter.grad is None:
                continue
            state = self.state[parameter]
            if "momentum_buffer" not in state:
                state["momentum_buffer"] = torch.zeros_like(parameter)
            state["momentum_buffer"].lerp_(parameter.grad, 1 - momentum)
            nesterov = parameter.grad.lerp(state["momentum_buffer"], momentum)
            update = _orthogonalize(nesterov.flatten(1))
            step_size = group["lr"] * (_ADAMW_STEP_RMS * math.sqrt(max(update.shape)))
            parameter.mul_(1 - group["lr"] * group["weight_decay"])
            parameter.add_(update.reshape_as(parameter), alpha=-step_size)


def block_matrices(model: nn.Module) -> set[nn.Parameter]:
    """Return the trainable weights of hidden layers, which are what Muon is meant for.

    They are the matrices of the transformer blocks, and those of the layers that a head lists as `hidden_layers`.
    """
    matrices = set()
    for module in model.modules():
        if isinstance(module, Block):
            matrices |= {parameter for parameter in module.parameters() if parameter.ndim == 2}
        for layer in getattr(module, "hidden_layers", ()):
            matrices |= {parameter for parameter in layer.parameters() if parameter.ndim >= 2}
    return {parameter for parameter in matrices if parameter.requires_grad}
