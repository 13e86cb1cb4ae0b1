"""One decoding step of an iGPT's blocks as an ONNX graph, which writes into its key-value cache in place."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..models.base_config import height_and_width
from ..models.base_model import VisionPreTrainedModel
from ..models.igpt_config import RASTER
from ..models.igpt_order import rotary_angles
from .graph_layers import LayerGraph

_CACHE_HEADROOM = 1.25  # real images may give larger keys and values than the trial images do


def _calibrate_cache_scales(backbone: VisionPreTrainedModel) -> list[Tensor]:
    """The scales of each block's int8 key-value cache, (2, heads, head width), from noise and two colour ramps."""
    config = backbone.config
    noise = torch.randint(config.num_colors, (config.num_pixels,), generator=torch.Generator().manual_seed(0))
    ramp = torch.arange(config.num_pixels) * config.num_colors // config.num_pixels
    scales = []

    def record_scales(layer: torch.nn.Module, inputs: Any, qkv: Tensor) -> None:
        magnitudes = qkv.abs().amax((0, 1)).view(3, config.num_attention_heads, -1)
        scales.append(magnitudes[1:].clamp(min=1e-6) * _CACHE_HEADROOM / 127)

    hooks = [block.attention.qkv.register_forward_hook(record_scales) for block in backbone.blocks]
    backbone.features(torch.stack([noise, ramp, ramp.flip(0)]))
    for hook in hooks:
        hook.remove()
    return scales


class DecoderGraph(LayerGraph):
    """From a step's `tokens` to the last block's output, and then the updated caches `cache0`, `cache1` and so on.

    ONNX Runtime adds several tokens at once only to a single sequence. So the batch is folded into the heads, and
    hidden states are (tokens, batch, width).
    """

    def __init__(self, backbone: VisionPreTrainedModel, int8: bool, batch_size: int) -> None:
        config = backbone.config
        super().__init__(config.hidden_act, int8)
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

    def _cache(self, dtype: type = np.float32) -> str:
        name = self.input(f"cache{len(self.caches)}", dtype, [1, self.num_heads, "capacity", self.head_width])
        self.caches.append(name)
        return name

    def _declare_inputs(self, backbone: VisionPreTrainedModel) -> None:
        raise NotImplementedError

    def _attend(self, query: str, key: str, value: str, layer: int) -> str:
        """Each is (1, tokens, heads * head width), and so is the result."""
        raise NotImplementedError


class GlobalDecoderGraph(DecoderGraph):
    """A step's tokens attend to the whole cache, so there is no mask."""

    def _declare_inputs(self, backbone: VisionPreTrainedModel) -> None:
        config = self.config
        self.length = self.input("length", np.int32, [1])  # of the cache, with this step's tokens
        self.last_index = self.node("Sub", self.length, np.array(1, np.int32))
        self.rotary_operands: list[Tensor | str | None] = [None] * 3
        if config.rotary_base is not None:
            size = height_and_width(config.image_size)
            angles = rotary_angles(config, torch.arange(config.num_pixels), size)["angles"][0]
            self.rotary_operands = [angles.cos(), angles.sin(), self.input("positions", np.int64, [1, "tokens"])]
        # With one token a step, the time goes to reading the cache. A diagonal's goes to arithmetic.
        self.cache_scales = _calibrate_cache_scales(backbone) if self.int8 and config.is_original else None

    def _attend(self, query: str, key: str, value: str, layer: int) -> str:
        cache_dtype = np.float32 if self.cache_scales is None else np.int8
        operands = [query, key, value, self._cache(cache_dtype), self._cache(cache_dtype), self.last_index, self.length]
        attributes: dict[str, Any] = {"num_heads": self.num_heads, "kv_num_heads": self.num_heads}
        if self.config.pixel_order != RASTER:
            attributes["causal"] = 0
        if self.config.rotary_base is not None:
            attributes["do_rotary"] = 1
        extra_operands = self.rotary_operands
        if self.cache_scales is not None:
            scales = self.cache_scales[layer].repeat(1, self.batch_size, 1)
            key_scales, value_scales = scales[:, None, :, None]  # (1, heads, 1, head width)
            extra_operands = [*extra_operands, None, None, key_scales, value_scales]  # no bias, and no attention sinks
            attributes.update(k_quant_type="PER_CHANNEL", v_quant_type="PER_CHANNEL", kv_cache_bit_width=8)
        attended, *updated = self.multi_output_node(3, "GroupQueryAttention", *operands, *extra_operands, **attributes)
        self.updated_caches += updated
        return attended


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

    def _split_heads(self, tokens: str) -> str:
        heads = self.node("Reshape", tokens, [1, -1, self.num_heads, self.head_width])
        return self.node("Transpose", heads, perm=[0, 2, 1, 3])  # (1, heads, tokens, head width)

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
