"""A ViT as an ONNX graph, from the pixels to the tokens of chosen layers. It serves every image size.

ONNX Runtime and OpenVINO both read it. They differ in the operators that they compute quickly, so each has a class.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..models.vit import PatchViTModel
from .graph_layers import LayerGraph
from .merging import match_tokens_in_graph
from .ranges import StaticInput, smooth_blocks
from .reduction import NO_REDUCTION, TokenReduction


@dataclass(frozen=True, kw_only=True)
class ViTOutputs:
    """What a call asks of the blocks."""

    layers: tuple[int, ...]  # in rising order; layer n is the output of n blocks, before any norm
    num_needed: int | None = None  # the last layer may lack all but this many of its first tokens
    reduction: TokenReduction = NO_REDUCTION


class OnnxRuntimeViT(LayerGraph):
    """The inputs are `pixel_values`, and the patches' `positions` as (1, rows, columns, width).

    If the image is to shrink, the positions are those of the smaller grid. With `ranges`, int8 is static.
    """

    def __init__(
        self, vit: PatchViTModel, outputs: ViTOutputs, int8: bool, ranges: Tensor | None, per_tensor_scale: bool
    ) -> None:
        config = vit.config
        super().__init__(config.hidden_act, int8, per_tensor_scale)
        self.config = config
        self.num_heads = config.num_attention_heads
        self.latest_keys = ""  # of the block that was added last, (batch, tokens, width)
        self.sizes: str | None = None  # the number of patches in each token, (batch, 1, tokens), once some are merged
        self.assignments: list[str] = []

        depth = outputs.layers[-1]
        merge_percents = outputs.reduction.merge_percents(depth)
        originals: list[Any] = list(vit.blocks)
        blocks = ((block, {}) for block in originals) if ranges is None else smooth_blocks(originals, ranges)
        states = [self._embed(vit.embeddings, shrinks=outputs.reduction.side_percent < 100)]
        for number, (block, static_inputs) in zip(range(1, depth + 1), blocks, strict=False):
            self.static_inputs = static_inputs
            score_bias = None if self.sizes is None else self.node("Log", self.sizes)
            if number == depth and outputs.num_needed == 1:
                hidden = self.first_token_attention(states[-1], block, score_bias)
            else:
                hidden = self._self_attention(states[-1], block, score_bias)
            if merge_percents[number - 1]:
                hidden = self._merge(hidden, merge_percents[number - 1])
            states.append(self.feed_forward(hidden, block))
        if outputs.num_needed != 1:
            for assignment in reversed(self.assignments):  # each patch gets the output of its group
                states[-1] = self.node("FusedMatMul", assignment, states[-1], transA=1)
        self.outputs = [states[number] for number in outputs.layers]

    def _embed(self, embeddings: Any, shrinks: bool) -> str:
        config = self.config
        width = config.hidden_size
        patch_size = config.patch_size
        pixels = self.input("pixel_values", np.float32, ["batch", config.num_channels, "image_height", "image_width"])
        positions = self.input("positions", np.float32, [1, "rows", "columns", width])
        rows = self.node("Shape", positions, start=1, end=2)
        columns = self.node("Shape", positions, start=2, end=3)
        image_size = self.node("Mul", self.node("Concat", rows, columns, axis=0), patch_size)
        if shrinks:
            shape = self.node("Concat", self.node("Shape", pixels, end=2), image_size, axis=0)
            pixels = self.node("Resize", pixels, None, None, shape, mode="linear")
        elif config.drop_partial_patches:
            pixels = self.node("Slice", pixels, [0, 0], image_size, [2, 3])  # starts, ends, axes

        # A matrix product is faster than a convolution with so large a kernel.
        shape = self.node("Concat", [0, 0], rows, [patch_size], columns, [patch_size], axis=0)
        patches = self.node("Transpose", self.node("Reshape", pixels, shape), perm=[0, 2, 4, 1, 3, 5])
        patches = self.node("Reshape", patches, [0, -1, config.num_channels * patch_size**2])
        tokens = self.node("MatMul", patches, embeddings.patchify.weight.flatten(1).T)  # (batch, patches, width)
        if embeddings.patchify.bias is not None:
            tokens = self.node("Add", tokens, embeddings.patchify.bias)
        tokens = self.node("Add", tokens, self.node("Reshape", positions, [1, -1, width]))

        prefix = []
        if embeddings.class_token is not None:
            prefix.append(embeddings.class_token + embeddings.positions[:, :1])
        if embeddings.register_tokens is not None:
            prefix.append(embeddings.register_tokens)
        batch_shape = self.node("Concat", self.node("Shape", pixels, end=1), [1, 1], axis=0)
        tokens = self.node("Concat", *(self.node("Expand", each, batch_shape) for each in prefix), tokens, axis=1)
        return tokens if isinstance(embeddings.norm, nn.Identity) else self.norm(tokens, embeddings.norm)

    def _merge(self, hidden: str, percent: int) -> str:
        num_prefix_tokens = self.config.num_prefix_tokens  # these are never merged
        num_patches = self.node("Sub", self.node("Shape", hidden, start=1, end=2), num_prefix_tokens)
        count = self.node("Div", self.node("Mul", num_patches, percent), 100)
        keys = self.node("Reshape", self.latest_keys, [0, 0, self.num_heads, -1])
        keys = self.node("ReduceSum", keys, [2], keepdims=0)  # (batch, tokens, head width)
        assignment = match_tokens_in_graph(self, keys, num_prefix_tokens, count)  # (batch, tokens - count, tokens)
        self.assignments.append(assignment)
        weights = assignment if self.sizes is None else self.node("Mul", assignment, self.sizes)
        sizes = self.node("ReduceSum", weights, [2])
        self.sizes = self.node("Reshape", sizes, [0, 1, -1])
        return self.node("MatMul", self.node("Div", weights, sizes), hidden)

    def _self_attention(self, hidden: str, block: Any, score_bias: str | None) -> str:
        """The first half of a block."""
        query, key, value = self._project(self.norm(hidden, block.norm1), block.attention.qkv)
        self.latest_keys = key
        if score_bias is not None:
            score_bias = self.node("Unsqueeze", score_bias, [1])  # (batch, 1, 1, tokens)
        attended = self._multi_head_attention(query, key, value, score_bias)
        return self.node("Add", hidden, self.linear(attended, block.attention.out, block.scale1))

    def _project(self, hidden: str, qkv: nn.Linear) -> list[str]:
        return self.multi_output_node(3, "Split", self.linear(hidden, qkv), axis=2, num_outputs=3)

    def _multi_head_attention(self, query: str, key: str, value: str, score_bias: str | None) -> str:
        if score_bias is not None:
            length = self.node("Shape", query, start=1, end=2)
            score_bias = self.node("Expand", score_bias, self.node("Concat", length, length, axis=0))
        return self.node("MultiHeadAttention", query, key, value, None, None, score_bias, num_heads=self.num_heads)


class OpenVinoViT(OnnxRuntimeViT):
    """OpenVINO finds attention and int8 products among plain operators, and fuses them with their neighbours.

    Its int8 is always static.
    """

    def _project(self, hidden: str, qkv: nn.Linear) -> list[str]:
        """Three products, because OpenVINO would copy the parts of one."""
        bias = torch.zeros(qkv.out_features) if qkv.bias is None else qkv.bias
        parts = zip(qkv.weight.chunk(3), bias.chunk(3), strict=True)
        static = self.static_inputs.get(qkv)
        if static is None:
            return [self.node("Add", self.node("MatMul", hidden, weight.T), bias) for weight, bias in parts]
        quantized = self.quantize_input(hidden, static)
        return [self.static_linear(quantized, static, weight, bias) for weight, bias in parts]

    def _multi_head_attention(self, query: str, key: str, value: str, score_bias: str | None) -> str:
        head_width = self.config.hidden_size // self.num_heads

        def split_heads(tokens: str, order: list[int]) -> str:
            return self.node("Transpose", self.node("Reshape", tokens, [0, 0, self.num_heads, head_width]), perm=order)

        scores = self.node("MatMul", split_heads(query, [0, 2, 1, 3]), split_heads(key, [0, 2, 3, 1]))
        scores = self.node("Mul", scores, head_width**-0.5)  # (batch, heads, tokens, tokens)
        if score_bias is not None:
            scores = self.node("Add", scores, score_bias)
        attended = self.node("MatMul", self.node("Softmax", scores, axis=3), split_heads(value, [0, 2, 1, 3]))
        attended = self.node("Transpose", attended, perm=[0, 2, 1, 3])
        return self.node("Reshape", attended, [0, 0, self.config.hidden_size])

    def quantize_input(self, hidden: str, static: StaticInput) -> str:
        return self.node("DequantizeLinear", super().quantize_input(hidden, static), static.scale, static.zero_point)

    def integer_linear(self, quantized: str, static: StaticInput, weight: Tensor, scales: Tensor, bias: Tensor) -> str:
        product = self.node("MatMul", quantized, self.node("DequantizeLinear", weight, scales, axis=1))
        return self.node("Add", product, bias)
