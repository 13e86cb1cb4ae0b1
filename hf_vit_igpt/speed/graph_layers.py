"""The layers of `models/layers.py` as ONNX nodes, in float32 or with int8 matrix products."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..hardware import int8_overflows
from .cache import cached
from .graph import Graph, start_session
from .memory import release_memory

_ACTIVATIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "gelu": ("Gelu", {}),
    "gelu_new": ("FastGelu", {}),
    "gelu_pytorch_tanh": ("FastGelu", {}),
    "quick_gelu": ("QuickGelu", {"alpha": 1.702}),
    "relu": ("Relu", {}),
    "silu": ("QuickGelu", {"alpha": 1.0}),
    "swish": ("QuickGelu", {"alpha": 1.0}),
}


def has_activation(name: str) -> bool:
    return name in _ACTIVATIONS


def _largest_weight() -> int:
    return 64 if int8_overflows() else 127


def _in_int8(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Whole numbers, (inputs, outputs), and each output's step."""
    steps = weight.abs().amax(1).clamp(min=1e-12) / _largest_weight()
    return (weight.T / steps).round().to(torch.int8), steps


class LayerGraph(Graph):
    """Tokens are (batch, tokens, width) throughout.

    With `shared_step`, tokens of like size are rounded to int8 by one step for the whole call, which is faster. Such a
    call must hold one image whose tokens all see each other, or results would depend on what they must not.
    """

    def __init__(self, activation: str, int8: bool, shared_step: bool = False) -> None:
        super().__init__()
        self.activation, self.int8, self.shared_step = activation, int8, shared_step
        self.outputs: list[str] = []

    @classmethod
    def session(cls, model: nn.Module, int8: bool, *options: Any, num_threads: int) -> Any:
        """For a subclass, which takes these arguments. A float32 graph is written faster than it is read from disk."""

        def build() -> dict[str, np.ndarray]:
            graph = cls(model, int8, *options)  # type: ignore[arg-type]
            return graph.arrays(graph.outputs)

        key = cls.__name__, model, options, int8_overflows()
        session = start_session(cached(build, ("onnx",), *key) if int8 else build(), num_threads)
        release_memory()
        return session

    def norm(self, hidden: str, layer: Any) -> str:
        if isinstance(layer, nn.LayerNorm):
            return self("LayerNormalization", hidden, layer.weight, layer.bias, epsilon=layer.eps)
        return self("RMSNormalization", hidden, layer.weight, epsilon=layer.eps)

    def linear(self, hidden: str, layer: Any, scale: nn.Module | None = None, spiky: bool = False) -> str:
        """A LayerScale that follows is folded into the weights."""
        factors = getattr(scale, "weight", torch.ones(layer.out_features))
        weight = layer.weight * factors[:, None] if hasattr(scale, "weight") else layer.weight
        bias = None if layer.bias is None else layer.bias * factors
        if self.int8 and self.shared_step and not spiky:
            return self("DynamicQuantizeMatMul", hidden, *_in_int8(weight), None, bias)
        product = self._product_by_token(hidden, weight) if self.int8 else self("MatMul", hidden, weight.T)
        return product if bias is None else self("Add", product, bias)

    def _product_by_token(self, hidden: str, weight: Tensor) -> str:
        whole_weight, steps = _in_int8(weight)
        rows = self("Flatten", hidden, axis=2)  # (batch * tokens, width)
        highest, lowest = (self(name, rows, [1], keepdims=0) for name in ("ReduceMax", "ReduceMin"))
        row_steps = self("Mul", self("Max", highest, self("Neg", lowest), 1e-12), 1 / 127)
        middle = np.array(128, np.uint8)
        whole_rows = self("QuantizeLinear", rows, row_steps, self("Expand", middle, self("Shape", row_steps)), axis=0)
        product = self("MatMulIntegerToFloat", whole_rows, whole_weight, 1.0, steps, middle)
        product = self("Mul", product, self("Unsqueeze", row_steps, [1]))
        return self("Reshape", product, self("Concat", self("Shape", hidden, end=2), [len(weight)], axis=0))

    def attend(self, hidden: str, block: Any, mix: Callable[[str], str]) -> str:
        """`mix` turns the fused queries, keys and values into the heads' outputs."""
        mixed = mix(self.linear(self.norm(hidden, block.norm1), block.attention.qkv))
        return self("Add", hidden, self.linear(mixed, block.attention.out, block.scale1))

    def attend_from_first(self, hidden: str, block: Any, bias: str | None) -> str:
        """The first token's output alone.

        With one query, the key matrix can be applied to that query and the value matrix to the weighted mean of the
        tokens, so no matrix meets every token. The keys' bias shifts all scores alike, and drops out.
        """
        attention = block.attention
        # Each is (heads, head width, width).
        query, key, value = attention.qkv.weight.unflatten(0, (3, attention.num_heads, -1))
        biases = torch.zeros(attention.qkv.out_features) if attention.qkv.bias is None else attention.qkv.bias
        query_bias, _, value_bias = biases.chunk(3)
        normed = self.norm(hidden, block.norm1)
        asked = self("Add", self("MatMul", self("Slice", normed, [0], [1], [1]), query.flatten(0, 1).T), query_bias)
        asked = self("Reshape", asked, [0, attention.num_heads, 1, -1])
        sought = self("Squeeze", self("MatMul", asked, key), [2])  # (batch, heads, width)
        scores = self("FusedMatMul", sought, normed, transB=1, alpha=key.shape[1] ** -0.5)  # (batch, heads, tokens)
        means = self("MatMul", self("Softmax", scores if bias is None else self("Add", scores, bias)), normed)
        mixed = self("Reshape", self("MatMul", self("Unsqueeze", means, [2]), value.mT), [0, 1, -1])
        attended = self.linear(self("Add", mixed, value_bias), attention.out, block.scale1)
        return self("Add", self("Slice", hidden, [0], [1], [1]), attended)

    def feed_forward(self, hidden: str, block: Any) -> str:
        operator, attributes = _ACTIVATIONS[self.activation]
        inner = self(operator, self.linear(self.norm(hidden, block.norm2), block.mlp.fc1), **attributes)
        # Here a few tokens of a trained ViT are far larger than the rest.
        return self("Add", hidden, self.linear(inner, block.mlp.fc2, block.scale2, spiky=True))
