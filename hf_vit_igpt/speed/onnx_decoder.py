"""The paper's iGPT's decoding step as one ONNX Runtime call, which writes into its key-value cache in place."""

from functools import partial
from typing import Any

import numpy as np
import torch
from onnx import TensorProto
from torch import Tensor

from ..convert.runtime import onnxruntime
from ..models.base_model import VisionPreTrainedModel
from ..models.igpt_config import IGPTConfig
from .graph_layers import LayerGraph, build_session
from .predictive import Step

_CACHE_HEADROOM = 1.25  # real images may give larger keys and values than the trial images do


def _calibrate_cache_scales(model: VisionPreTrainedModel) -> list[Tensor]:
    """The scales of each block's int8 key-value cache, (2, heads, head width), from noise and two colour ramps."""
    config = model.config
    noise = torch.randint(config.num_colors, (config.num_pixels,), generator=torch.Generator().manual_seed(0))
    ramp = torch.arange(config.num_pixels) * config.num_colors // config.num_pixels
    scales = []

    def record_scales(layer: torch.nn.Module, inputs: Any, qkv: Tensor) -> None:
        magnitudes = qkv.abs().amax((0, 1)).view(3, config.num_attention_heads, -1)
        scales.append(magnitudes[1:].clamp(min=1e-6) * _CACHE_HEADROOM / 127)

    hooks = [block.attention.qkv.register_forward_hook(record_scales) for block in model.igpt.blocks]
    model.igpt.features(torch.stack([noise, ramp, ramp.flip(0)]))
    for hook in hooks:
        hook.remove()
    return scales


class _DecoderGraph(LayerGraph):
    """From new tokens and the cache to logits, (batch, tokens, colours), and the updated cache."""

    def __init__(self, model: VisionPreTrainedModel, int8: bool) -> None:
        config = model.config
        super().__init__(config.hidden_act, int8)
        self.config = config
        self.updated_caches: list[str] = []
        ids = self.input("ids", np.int64, ["batch", "tokens"])
        starts = self.input("starts", np.int64, ["batch"])
        condition = self.input("condition", np.float32, ["batch", 1, config.hidden_size])

        num_tokens = self.node("Gather", self.node("Shape", ids), 1)
        offsets = self.node("Range", 0, num_tokens, 1)
        positions = self.node("Add", self.node("Unsqueeze", starts, [1]), offsets)  # (batch, tokens)
        positions = self.node("Min", positions, config.num_pixels - 1)  # guesses may reach past the last pixel
        colors = self.node("Gather", model.igpt.embeddings.colors.weight, ids)
        hidden = self.node("Add", colors, self.node("Gather", model.igpt.embeddings.positions.weight, positions))
        hidden = self.node("Add", hidden, condition)

        lengths = self.node("Add", starts, num_tokens)  # (batch,)
        self.last_indices = self.node("Cast", self.node("Sub", lengths, 1), to=TensorProto.INT32)
        self.max_length = self.node("Cast", self.node("ReduceMax", lengths, keepdims=0), to=TensorProto.INT32)
        all_cache_scales = _calibrate_cache_scales(model) if int8 else [None] * len(model.igpt.blocks)
        for block, cache_scales in zip(model.igpt.blocks, all_cache_scales, strict=True):
            hidden = self.attention(hidden, block, partial(self._attend, cache_scales=cache_scales))
            hidden = self.feed_forward(hidden, block)
        logits = self.node("MatMul", self.norm(hidden, model.igpt.norm), model.lm_head.weight.T)
        self.outputs = [logits, *self.updated_caches]

    def _attend(self, qkv: str, cache_scales: Tensor | None) -> str:
        num_heads = self.config.num_attention_heads
        cache_shape: list[str | int] = ["batch", num_heads, "capacity", self.config.hidden_size // num_heads]
        cache_dtype = np.int8 if self.int8 else np.float32
        key_cache = self.input(f"cache{len(self.updated_caches)}", cache_dtype, cache_shape)
        value_cache = self.input(f"cache{len(self.updated_caches) + 1}", cache_dtype, cache_shape)
        operands: list[str | Tensor | None] = [qkv, None, None, key_cache, value_cache]
        operands += [self.last_indices, self.max_length]
        attributes: dict[str, Any] = {"num_heads": num_heads, "kv_num_heads": num_heads}
        if cache_scales is not None:
            key_scales, value_scales = cache_scales[:, None, :, None]  # (1, heads, 1, head width)
            unused_inputs = [None] * 5  # for rotary positions, an attention bias and attention sinks
            operands += [*unused_inputs, key_scales, value_scales]
            attributes.update(k_quant_type="PER_CHANNEL", v_quant_type="PER_CHANNEL", kv_cache_bit_width=8)
        attended, *updated_caches = self.multi_output_node(3, "GroupQueryAttention", *operands, **attributes)
        self.updated_caches += updated_caches
        # Some releases infer the fused width for the output.
        return self.node("Reshape", attended, [0, 0, self.config.hidden_size])


class SessionWithCache:
    """A session bound to an empty key-value cache, which each call updates in place.

    The graph's cache inputs are `cache0`, `cache1` and so on. Its outputs are the logits, and then the caches.
    """

    def __init__(
        self, session: onnxruntime.InferenceSession, config: IGPTConfig, batch_size: int, capacity: int
    ) -> None:
        self.session = session
        self.num_colors = config.num_colors
        self.binding = session.io_binding()
        self.logits_output, *cache_outputs = session.get_outputs()
        self.caches = []  # the binding does not keep them alive

        _, graph_heads, _, head_width = session.get_inputs()[-1].shape
        num_sequences = batch_size * config.num_attention_heads // graph_heads  # a graph may treat images as heads
        for index, output in enumerate(cache_outputs):
            dtype = np.int8 if "int8" in output.type else np.float32
            zeros = np.zeros((num_sequences, graph_heads, capacity, head_width), dtype)
            cache = onnxruntime.OrtValue.ortvalue_from_numpy(zeros)
            self.binding.bind_ortvalue_input(f"cache{index}", cache)
            self.binding.bind_ortvalue_output(output.name, cache)
            self.caches.append(cache)

    def run(self, tokens_shape: tuple[int, ...], **inputs: Tensor) -> Tensor:
        """Return logits of shape (*tokens_shape, colours)."""
        arrays = {name: tensor.contiguous().numpy() for name, tensor in inputs.items()}  # must outlive the call
        for name, array in arrays.items():
            self.binding.bind_cpu_input(name, array)
        logits = torch.empty(*tokens_shape, self.num_colors)
        self.binding.bind_output(self.logits_output.name, "cpu", 0, np.float32, logits.shape, logits.data_ptr())
        self.session.run_with_iobinding(self.binding)
        return logits


class OnnxDecoder:
    """A `Decoder` for `PredictiveSampler`."""

    def __init__(self, model: VisionPreTrainedModel, int8: bool) -> None:
        self.model = model
        self.int8 = int8
        self.sessions: dict[int, onnxruntime.InferenceSession] = {}  # by the number of threads

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "sessions": {}}  # a session cannot be copied

    def window(self, batch_size: int) -> int:
        return 3 if batch_size == 1 else 1  # ONNX Runtime adds several tokens at once only to a single sequence

    def start(self, condition: Tensor, capacity: int) -> Step:
        num_threads = torch.get_num_threads()
        if num_threads not in self.sessions:
            make_graph = partial(_DecoderGraph, self.model, self.int8)
            self.sessions[num_threads] = build_session(make_graph, self.int8, ["decoder", self.model], num_threads)
        session = SessionWithCache(self.sessions[num_threads], self.model.config, len(condition), capacity)

        def step(ids: Tensor, starts: Tensor) -> Tensor:
            return session.run(ids.shape, ids=ids, starts=starts, condition=condition[:, None])

        return step
