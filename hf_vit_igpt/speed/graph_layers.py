"""The layers of `models/layers.py` as ONNX nodes, in float32 or with int8 matrix products."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from ..convert.runtime import onnxruntime
from ..hardware import int8_overflows
from ..models.layers import Block, LayerScale, SelfAttention
from .cache import Arrays, load_or_build
from .graph import Graph, start_session
from .memory import release_memory
from .ranges import StaticInput

# The operator and its attributes, by transformers' name.
_ACTIVATIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "gelu": ("Gelu", {}),
    "gelu_new": ("FastGelu", {}),
    "gelu_pytorch_tanh": ("FastGelu", {}),
    "quick_gelu": ("QuickGelu", {"alpha": 1.702}),
    "relu": ("Relu", {}),
    "silu": ("QuickGelu", {"alpha": 1.0}),
    "swish": ("QuickGelu", {"alpha": 1.0}),
}


def supports_activation(name: str) -> bool:
    return name in _ACTIVATIONS


def build_session(
    make_graph: Callable[[], Graph], int8: bool, cache_key: Sequence[object], num_threads: int
) -> onnxruntime.InferenceSession:
    session = start_session(serialize_graph(make_graph, int8, cache_key), num_threads)
    release_memory()
    return session


def serialize_graph(make_graph: Callable[[], Graph], int8: bool, cache_key: Sequence[object]) -> Arrays:
    """Only int8 graphs are cached, because a float32 one is written faster than it is read from disk."""
    if not int8:
        return make_graph().serialize()
    return load_or_build(lambda: make_graph().serialize(), [*cache_key, int8_overflows()], libraries=["onnx"])


def quantize_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """From (outputs, inputs) floats to (inputs, outputs) integers, and a scale for each output channel."""
    max_integer = 64 if int8_overflows() else 127
    scales = weight.abs().amax(1).clamp(min=1e-12) / max_integer
    return (weight.T / scales).round().to(torch.int8), scales


class LayerGraph(Graph):
    """Hidden states are (batch, tokens, width) throughout.

    In dynamic int8, each token has its own activation scale. With `per_tensor_scale`, most layers use one scale for
    the whole call, which is faster. Such a call must hold a single image without a causal mask. Otherwise the rounding
    of a token would depend on other images, or on later tokens.
    """

    def __init__(self, activation: str, int8: bool, per_tensor_scale: bool = False) -> None:
        super().__init__()
        self.activation = activation
        self.int8 = int8
        self.per_tensor_scale = per_tensor_scale
        self.static_inputs: dict[nn.Module, StaticInput] = {}  # by layer; the others are quantized dynamically

    def norm(self, hidden: str, layer: Any) -> str:
        if isinstance(layer, nn.LayerNorm):
            return self.node("LayerNormalization", hidden, layer.weight, layer.bias, epsilon=layer.eps)
        return self.node("RMSNormalization", hidden, layer.weight, epsilon=layer.eps)

    def linear(
        self, hidden: str, layer: nn.Linear, layer_scale: nn.Module | None = None, has_outliers: bool = False
    ) -> str:
        """A `LayerScale` that follows the layer is folded into its weights."""
        weight: Tensor = layer.weight
        bias: Tensor | None = layer.bias
        if isinstance(layer_scale, LayerScale):
            weight = weight * layer_scale.weight[:, None]
            bias = None if bias is None else bias * layer_scale.weight
        static = self.static_inputs.get(layer)
        if static is not None:
            return self.static_linear(self.quantize_input(hidden, static), static, weight, bias)
        if self.int8 and self.per_tensor_scale and not has_outliers:
            integer_weight, weight_scales = quantize_weight(weight)
            return self.node("DynamicQuantizeMatMul", hidden, integer_weight, weight_scales, None, bias)
        product = self._per_token_matmul(hidden, weight) if self.int8 else self.node("MatMul", hidden, weight.T)
        return product if bias is None else self.node("Add", product, bias)

    def quantize_input(self, hidden: str, static: StaticInput) -> str:
        if static.multipliers is not None:
            hidden = self.node("Mul", hidden, static.multipliers)
        return self.node("QuantizeLinear", hidden, static.scale, static.zero_point)

    def static_linear(self, quantized: str, static: StaticInput, weight: Tensor, bias: Any) -> str:
        """A linear layer on the result of `quantize_input`. Its output is in floats."""
        integer_weight, weight_scales = quantize_weight(weight)
        # Rounding the weights shifts the mean output, and the bias shifts it back.
        bias = bias + static.means @ (weight.T - integer_weight * weight_scales)
        return self.integer_linear(quantized, static, integer_weight, weight_scales, bias)

    def integer_linear(self, quantized: str, static: StaticInput, weight: Tensor, scales: Tensor, bias: Tensor) -> str:
        return self.node("MatMulIntegerToFloat", quantized, weight, static.scale, scales, static.zero_point, None, bias)

    def _per_token_matmul(self, hidden: str, weight: Tensor) -> str:
        """An int8 product, with a symmetric scale for each token."""
        rows = self.node("Flatten", hidden, axis=2)  # (batch * tokens, width)
        maxima = self.node("ReduceMax", rows, [1], keepdims=0)
        minima = self.node("ReduceMin", rows, [1], keepdims=0)
        magnitudes = self.node("Max", maxima, self.node("Neg", minima), 1e-12)
        row_scales = self.node("Mul", magnitudes, 1 / 127)  # (batch * tokens,)
        zero_point = np.array(128, np.uint8)
        zero_points = self.node("Expand", zero_point, self.node("Shape", row_scales))
        integer_rows = self.node("QuantizeLinear", rows, row_scales, zero_points, axis=0)

        integer_weight, weight_scales = quantize_weight(weight)
        product = self.node("MatMulIntegerToFloat", integer_rows, integer_weight, 1.0, weight_scales, zero_point)
        product = self.node("Mul", product, self.node("Unsqueeze", row_scales, [1]))
        output_shape = self.node("Concat", self.node("Shape", hidden, end=2), [len(weight)], axis=0)
        return self.node("Reshape", product, output_shape)  # (batch, tokens, outputs)

    def attention(self, hidden: str, block: Block, attend: Callable[[str], str]) -> str:
        """The first half of a block. `attend` turns the fused queries, keys and values into the heads' outputs."""
        attention = cast(SelfAttention, block.attention)
        qkv = self.linear(self.norm(hidden, block.norm1), attention.qkv)  # (batch, tokens, 3 * width)
        update = self.linear(attend(qkv), attention.out, block.scale1)
        return self.node("Add", hidden, update)

    def first_token_attention(self, hidden: str, block: Block, score_bias: str | None) -> str:
        """`attention` for the first token alone, (batch, 1, width).

        With one query, the key matrix can be applied to that query, and the value matrix to the weighted mean of the
        tokens. So no weight matrix is applied to every token. The keys' bias shifts all scores alike, and drops out.
        """
        attention = cast(SelfAttention, block.attention)
        qkv = attention.qkv
        num_heads = attention.num_heads
        # Each is (heads, head width, width).
        query_weight, key_weight, value_weight = qkv.weight.unflatten(0, (3, num_heads, -1))
        qkv_bias = torch.zeros(qkv.out_features) if qkv.bias is None else qkv.bias
        query_bias, _, value_bias = qkv_bias.chunk(3)
        head_width = key_weight.shape[1]

        normed = self.norm(hidden, block.norm1)
        query = self.node("MatMul", self._first_token(normed), query_weight.flatten(0, 1).T)
        query = self.node("Add", query, query_bias)
        query = self.node("Reshape", query, [0, num_heads, 1, -1])  # (batch, heads, 1, head width)
        query = self.node("Squeeze", self.node("MatMul", query, key_weight), [2])  # (batch, heads, width)
        scores = self.node("FusedMatMul", query, normed, transB=1, alpha=head_width**-0.5)  # (batch, heads, tokens)
        if score_bias is not None:
            scores = self.node("Add", scores, score_bias)
        means = self.node("MatMul", self.node("Softmax", scores), normed)  # (batch, heads, width)
        values = self.node("MatMul", self.node("Unsqueeze", means, [2]), value_weight.mT)
        values = self.node("Add", self.node("Reshape", values, [0, 1, -1]), value_bias)  # (batch, 1, width)
        update = self.linear(values, attention.out, block.scale1)
        return self.node("Add", self._first_token(hidden), update)

    def _first_token(self, hidden: str) -> str:
        return self.node("Slice", hidden, [0], [1], [1])  # starts, ends, axes

    def feed_forward(self, hidden: str, block: Block) -> str:
        """The second half of a block."""
        operator, attributes = _ACTIVATIONS[self.activation]
        inner = self.linear(self.norm(hidden, block.norm2), block.mlp.fc1)
        inner = self.node(operator, inner, **attributes)
        # Here a few tokens of a trained ViT are far larger than the rest.
        update = self.linear(inner, block.mlp.fc2, block.scale2, has_outliers=True)
        return self.node("Add", hidden, update)
