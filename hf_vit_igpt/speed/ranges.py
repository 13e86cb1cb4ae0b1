"""Static int8 for a ViT: the ranges of its activations, and blocks whose activations fit those of int8."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_SMOOTHING = 0.5  # SmoothQuant's alpha: the part of a channel's magnitude that moves into the weights
_MIN_RELATIVE_RANGE = 1e-2  # a channel that was quieter than this in a few images may be louder in others


def quantized_layers(blocks: Sequence[Any]) -> list[nn.Linear]:
    return [layer for each in blocks for layer in (each.attention.qkv, each.attention.out, each.mlp.fc1, each.mlp.fc2)]


class RangeRecorder:
    """Records the minimum, mean and maximum of each input channel of the blocks' linear layers."""

    def __init__(self, blocks: Sequence[Any]) -> None:
        self.calls: dict[nn.Module, list[Tensor]] = {layer: [] for layer in quantized_layers(blocks)}

    @contextmanager
    def recording(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for layer in self.calls:
                hooks.enter_context(layer.register_forward_pre_hook(self._record))
            yield

    def _record(self, layer: nn.Module, inputs: tuple[Tensor]) -> None:
        rows = inputs[0].flatten(0, -2)  # (batch * tokens, channels)
        self.calls[layer].append(torch.stack([rows.amin(0), rows.mean(0), rows.amax(0)]).float().cpu())

    def ranges(self) -> Tensor:
        """(3, channels of all layers), in the order of `quantized_layers`."""
        by_layer = []
        for calls in self.calls.values():
            minima, means, maxima = torch.stack(calls).unbind(1)  # each (calls, channels)
            by_layer.append(torch.stack([minima.amin(0), means.mean(0), maxima.amax(0)]))
        return torch.cat(by_layer, dim=1)


@dataclass(frozen=True)
class StaticInput:
    """How a linear layer's input becomes bytes: `round(input * multipliers / scale) + zero_point`."""

    scale: float
    zero_point: np.ndarray  # one byte
    means: Tensor  # of the channels, after the multipliers
    multipliers: Tensor | None  # for each channel; None if the layer before applies them


def smooth_blocks(blocks: Sequence[Any], ranges: Tensor) -> Iterator[tuple[Any, dict[nn.Module, StaticInput]]]:
    """Yield a copy of each block with evener activations, and how to scale and round its linear layers' inputs.

    This is SmoothQuant (Xiao et al., 2023): a loud channel is divided by a factor, and the weights that read it are
    multiplied by it. Channels are also centred. Ranges are not clipped, as a trained ViT needs its largest activations.
    """
    layer_ranges = iter(ranges.split([layer.in_features for layer in quantized_layers(blocks)], dim=1))
    for original in blocks:
        block = copy.deepcopy(original)
        attention = block.attention
        if attention.qkv.bias is None:
            attention.qkv.bias = nn.Parameter(torch.zeros(attention.qkv.out_features), requires_grad=False)
        values = slice(2 * attention.out.in_features, None)
        smooth = partial(_smooth_layer, layer_ranges)
        inputs = {
            attention.qkv: smooth(attention.qkv, block.norm1.weight, block.norm1.bias),
            # Attention averages the values, so scaling and shifting them does the same to its output.
            attention.out: smooth(attention.out, attention.qkv.weight[values], attention.qkv.bias[values]),
            block.mlp.fc1: smooth(block.mlp.fc1, block.norm2.weight, block.norm2.bias),
            block.mlp.fc2: smooth(block.mlp.fc2),  # nothing can be folded through the activation function
        }
        yield block, inputs


@torch.no_grad()
def _smooth_layer(
    layer_ranges: Iterator[Tensor],
    layer: nn.Linear,
    source_weight: Tensor | None = None,
    source_bias: Tensor | None = None,
) -> StaticInput:
    """Change `layer` in place, and the weight and bias that produce its input, if they are given."""
    ranges = next(layer_ranges)  # (3, channels)
    if source_bias is not None:
        centres = (ranges[0] + ranges[2]) / 2
        ranges = ranges - centres
        source_bias -= centres
        layer.bias.add_(layer.weight @ centres)

    magnitudes = _raise_smallest(ranges.abs().amax(0))
    weight_magnitudes = _raise_smallest(layer.weight.abs().amax(0))
    multipliers = weight_magnitudes ** (1 - _SMOOTHING) / magnitudes**_SMOOTHING
    minima, means, maxima = ranges * multipliers
    layer.weight /= multipliers
    if source_weight is not None and source_bias is not None:
        source_weight.view(len(multipliers), -1).mul_(multipliers[:, None])
        source_bias *= multipliers

    lowest = min(float(minima.min()), 0.0)
    highest = max(float(maxima.max()), 0.0)
    scale = max(highest - lowest, 1e-6) / 255
    return StaticInput(
        scale=scale,
        zero_point=np.array(round(-lowest / scale), np.uint8),
        means=means,
        multipliers=multipliers if source_weight is None else None,
    )


def _raise_smallest(magnitudes: Tensor) -> Tensor:
    return magnitudes.clamp(min=max(_MIN_RELATIVE_RANGE * float(magnitudes.max()), 1e-6))
