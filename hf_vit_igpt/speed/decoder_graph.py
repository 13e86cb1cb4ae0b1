"""One decoding step of an iGPT's blocks as an ONNX graph, which updates its key-value cache."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..hardware import int8_overflows
from ..models.base_config import height_and_width
from ..models.base_model import VisionPreTrainedModel
from ..models.igpt_config import RASTER
from ..models.igpt_order import rotary_angles
from .graph_layers import LayerGraph

_CACHE_HEADROOM = 1.25  # real images may give larger keys and values than the trial images do
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


def _cache_magnitudes(backbone: VisionPreTrainedModel) -> list[Tensor]:
    """Bounds on each block's keys and values, (2, heads, head width), from noise and two colour ramps."""
    config = backbone.config
    noise = torch.randint(config.vocab_size, (config.num_pixels,), generator=torch.Generator().manual_seed(0))
    ramp = torch.arange(config.num_pixels) * config.vocab_size // config.num_pixels
    bounds = []

    def record_bounds(layer: torch.nn.Module, inputs: Any, qkv: Tensor) -> None:
        _, keys, values = qkv.flatten(0, 1).unflatten(1, (3, config.num_attention_heads, -1)).unbind(1)
        if config.rotary_base is not None:  # a rotation keeps only the length of each pair of channels
            keys = torch.hypot(*keys.chunk(2, -1)).repeat(1, 1, 2)
        bounds.append(torch.stack([keys, values]).abs().amax(1).clamp(min=1e-6) * _CACHE_HEADROOM)

    hooks = [block.attention.qkv.register_forward_hook(record_bounds) for block in backbone.blocks]
    backbone.features(torch.stack([noise, ramp, ramp.flip(0)]))
    for hook in hooks:
        hook.remove()
    return bounds


class DecoderGraph(LayerGraph):
    """From a step's `tokens` to the last block's output, and then the updated caches `cache0`, `cache1` and so on.

    ONNX Runtime adds several tokens at once only to a single sequence. So the batch is folded into the heads, and
    hidden states are (tokens, batch, width).
    """

    def __init__(self, backbone: VisionPreTrainedModel, int8: bool, batch_size: int) -> None:
        config = backbone.config
        # A step has no later tokens, and its images are random anyway, so they can share their scales in int8.
        super().__init__(config.hidden_act, int8, per_tensor_scale=True)
        self.config = config
        self.batch_size = batch_size
        self.num_heads = batch_size * config.num_attention_heads
        self.head_width = config.hidden_size // config.num_attention_heads
        self.caches: list[str] = []
        self.updated_caches: list[str] = []

        hidden = self.input("tokens", np.float32, ["tokens", batch_size, config.hidden_size])
        self._declare_inputs(backbone)
        for index, block in enumerate(backbone.blocks):
            hidden = self.attention(hidden, block, partial(self._split_and_attend, layer=index))
            hidden = self.feed_forward(hidden, block)
        self.outputs = [hidden, *self.updated_caches]

    def _split_and_attend(self, qkv: str, layer: int) -> str:
        parts = self.multi_output_node(3, "Split", qkv, axis=2, num_outputs=3)
        query, key, value = (self.node("Reshape", part, [1, -1, self.num_heads * self.head_width]) for part in parts)
        attended = self._attend(query, key, value, layer)
        return self.node("Reshape", attended, [-1, self.batch_size, self.config.hidden_size])

    def _split_heads(self, tokens: str) -> str:
        heads = self.node("Reshape", tokens, [1, -1, self.num_heads, self.head_width])
        return self.node("Transpose", heads, perm=[0, 2, 1, 3])  # (1, heads, tokens, head width)

    def _declare_rotation(self) -> list[Tensor | str]:
        """The operands that rotate the tokens at the input `positions`, if the model has rotary positions."""
        config = self.config
        if config.rotary_base is None:
            return []
        angles = rotary_angles(config, torch.arange(config.num_pixels), height_and_width(config.image_size))["angles"][
            0
        ]
        return [angles.cos(), angles.sin(), self.input("positions", np.int64, [1, "tokens"])]

    def _cache(self, dtype: type = np.float32, is_transposed: bool = False) -> str:
        sides: list[str | int] = [self.head_width, "slots"] if is_transposed else ["slots", self.head_width]
        name = self.input(f"cache{len(self.caches)}", dtype, [1, self.num_heads, *sides])
        self.caches.append(name)
        return name

    def _declare_inputs(self, backbone: VisionPreTrainedModel) -> None:
        raise NotImplementedError

    def _attend(self, query: str, key: str, value: str, layer: int) -> str:
        """Each is (1, tokens, heads * head width), and so is the result."""
        raise NotImplementedError


class GlobalDecoderGraph(DecoderGraph):
    """A step's tokens attend to the whole cache, into which the fused operator writes in place."""

    def _declare_inputs(self, backbone: VisionPreTrainedModel) -> None:
        self.length = self.input("length", np.int32, [1])  # of the cache, with this step's tokens
        self.last_index = self.node("Sub", self.length, np.array(1, np.int32))
        self.rotation = self._declare_rotation()
        self.magnitudes = _cache_magnitudes(backbone) if self.int8 and not self.rotation else []

    def _attend(self, query: str, key: str, value: str, layer: int) -> str:
        cache_dtype = np.int8 if self.magnitudes else np.float32
        operands = [query, key, value, self._cache(cache_dtype), self._cache(cache_dtype), self.last_index, self.length]
        attributes: dict[str, Any] = {"num_heads": self.num_heads, "kv_num_heads": self.num_heads}
        if self.config.pixel_order != RASTER:
            attributes["causal"] = 0
        if self.config.rotary_base is not None:
            attributes["do_rotary"] = 1
        extra_operands: list[Tensor | str | None] = [*self.rotation]
        if self.magnitudes:
            scales = self.magnitudes[layer].repeat(1, self.batch_size, 1) / 127
            key_scales, value_scales = scales[:, None, :, None]  # (1, heads, 1, head width)
            extra_operands = [*[None] * 5, key_scales, value_scales]  # no rotation, attention bias or sinks
            attributes.update(k_quant_type="PER_CHANNEL", v_quant_type="PER_CHANNEL", kv_cache_bit_width=8)
        attended, *updated = self.multi_output_node(3, "GroupQueryAttention", *operands, *extra_operands, **attributes)
        self.updated_caches += updated
        return attended


class Int8DiagonalGraph(DecoderGraph):
    """For the wavefront order: attention in int8 products too, which takes a third of the fused operator's time.

    Its caches have no empty slots, so each step returns longer ones. The keys' cache is transposed.
    """

    def _declare_inputs(self, backbone: VisionPreTrainedModel) -> None:
        self.rotation = self._declare_rotation()
        max_integer = 64 if int8_overflows() else 127
        self.scales = [each.repeat(1, self.batch_size, 1) / max_integer for each in _cache_magnitudes(backbone)]
        self.clip_limits = [np.array(sign * max_integer, np.int8) for sign in (-1, 1)] if max_integer < 127 else []
        # Rounding would drop the many small weights beside a large one. Evenly spread noise keeps their sum.
        noise = (torch.arange(self.config.num_pixels).double() * _GOLDEN_RATIO % 1 - 0.5).float()
        self.length = self.input("length", np.int32, [1])  # of the cache, with this step's tokens
        self.dither = self.node("Slice", noise, np.zeros(1, np.int32), self.length)

    def _quantize(self, heads: str, scales: Tensor) -> str:
        integers = self.node("QuantizeLinear", self.node("Mul", heads, 1 / scales), 1.0, np.array(0, np.int8))
        return self.node("Clip", integers, *self.clip_limits) if self.clip_limits else integers

    def _attend(self, query: str, key: str, value: str, layer: int) -> str:
        query, key, value = map(self._split_heads, (query, key, value))
        if self.rotation:
            query, key = (self.node("RotaryEmbedding", part, *self.rotation) for part in (query, key))
        key_scales, value_scales = self.scales[layer][:, None, :, None]  # (1, heads, 1, head width)
        new_keys = self.node("Transpose", self._quantize(key, key_scales), perm=[0, 1, 3, 2])
        keys = self.node("Concat", self._cache(np.int8, is_transposed=True), new_keys, axis=3)
        values = self.node("Concat", self._cache(np.int8), self._quantize(value, value_scales), axis=2)
        self.updated_caches += [keys, values]

        query = self.node("Mul", query, key_scales)
        scores = self.node("DynamicQuantizeMatMul", query, keys, 1 / math.sqrt(self.head_width))
        weights = self.node("Softmax", scores)  # (1, heads, tokens, slots)
        row_scales = self.node("Mul", self.node("ReduceMax", weights, [3]), 1 / 255)
        levels = self.node("Add", self.node("Mul", weights, self.node("Reciprocal", row_scales)), self.dither)
        integer_weights = self.node("QuantizeLinear", levels, 1.0, np.array(0, np.uint8))
        attended = self.node("MatMulIntegerToFloat", integer_weights, values, 1.0, 1.0)
        attended = self.node("Mul", self.node("Mul", attended, row_scales), value_scales)
        return self.node("Transpose", attended, perm=[0, 2, 1, 3])


class WindowDecoderGraph(DecoderGraph):
    """Each token attends to the slots of its own window, which `WindowSlots` names."""

    def _declare_inputs(self, backbone: VisionPreTrainedModel) -> None:
        window_shape: list[str | int] = [2, "tokens", self.config.attention_window**2]
        self.written = self.input("written", np.int64, [1, self.num_heads, "tokens", self.head_width])
        self.read = self.input("read", np.int64, window_shape)
        self.score_bias = self.input("score_bias", np.float32, window_shape)
        self.rotation = []
        if self.config.rotary_base is not None:
            self.rotation = [
                self.input(name, np.float32, [1, "tokens", self.head_width // 2]) for name in ("cos", "sin")
            ]

    def _windows_of(self, new: str, layer: int) -> str:
        """Write to a cache, and return each token's window of it: (1, heads, tokens, window, head width)."""
        updated = self.node("ScatterElements", self._cache(), self.written, new, axis=2)
        self.updated_caches.append(updated)
        return self.node("Gather", updated, self.node("Gather", self.read, layer % 2), axis=2)

    def _attend(self, query: str, key: str, value: str, layer: int) -> str:
        query, key, value = map(self._split_heads, (query, key, value))
        if self.rotation:
            query, key = (self.node("RotaryEmbedding", part, *self.rotation) for part in (query, key))
        query = self.node("Unsqueeze", query, [3])
        scale = 1 / math.sqrt(self.head_width)
        scores = self.node("FusedMatMul", query, self._windows_of(key, layer), transB=1, alpha=scale)
        bias = self.node("Unsqueeze", self.node("Gather", self.score_bias, layer % 2), [1])  # (tokens, 1, window)
        weights = self.node("Softmax", self.node("Add", scores, bias))
        attended = self.node("MatMul", weights, self._windows_of(value, layer))  # (1, heads, tokens, 1, head width)
        return self.node("Transpose", attended, perm=[0, 2, 3, 1, 4])
