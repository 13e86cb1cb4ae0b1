"""iGPT's decoding step as one ONNX Runtime call, which writes into its key-value cache in place."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from onnx import TensorProto
from torch import Tensor

from ..convert.runtime import onnxruntime
from ..models.base_model import VisionPreTrainedModel
from .graph_layers import LayerGraph
from .predictive import Step

_CACHE_HEADROOM = 1.25


def _cache_steps(model: VisionPreTrainedModel) -> list[Tensor]:
    """For an int8 cache: each block's (keys and values, heads, head width) steps, from noise and from flat images."""
    config, largest = model.config, []
    noise = torch.randint(config.num_colors, (2, config.num_pixels), generator=torch.Generator().manual_seed(0))
    ramp = torch.arange(config.num_pixels) * config.num_colors // config.num_pixels
    trial = torch.stack([noise[0], ramp, ramp.flip(0)])
    hooks = [
        block.attention.qkv.register_forward_hook(lambda _, __, fused: largest.append(fused.abs().amax((0, 1))))
        for block in model.igpt.blocks
    ]
    model.igpt.features(trial)
    for hook in hooks:
        hook.remove()
    by_head = [fused.view(3, config.num_attention_heads, -1)[1:] for fused in largest]
    return [values.clamp(min=1e-6) * _CACHE_HEADROOM / 127 for values in by_head]


class _StepGraph(LayerGraph):
    def __init__(self, model: VisionPreTrainedModel, int8: bool) -> None:
        config, embeddings = model.config, model.igpt.embeddings
        super().__init__(config.hidden_act, int8)
        self.config, self.new_caches = config, list[str]()
        ids = self.input("ids", np.int64, ["batch", "tokens"])
        starts = self.input("starts", np.int64, ["batch"])
        condition = self.input("condition", np.float32, ["batch", 1, config.hidden_size])
        length = self("Gather", self("Shape", ids), 1)
        positions = self("Add", self("Unsqueeze", starts, [1]), self("Range", 0, length, 1))  # (batch, tokens)
        places = self("Gather", embeddings.positions.weight, self("Min", positions, config.num_pixels - 1))
        hidden = self("Add", self("Add", self("Gather", embeddings.colors.weight, ids), places), condition)
        ends = self("Add", starts, length)
        counts = self("Sub", ends, 1), self("ReduceMax", ends, keepdims=0)
        self.last, self.longest = (self("Cast", count, to=TensorProto.INT32) for count in counts)
        cache_steps = _cache_steps(model) if int8 else [None] * len(model.igpt.blocks)
        for block, steps in zip(model.igpt.blocks, cache_steps, strict=True):
            hidden = self.feed_forward(self.attend(hidden, block, partial(self._mix, steps=steps)), block)
        self.outputs = [self("MatMul", self.norm(hidden, model.igpt.norm), model.lm_head.weight.T), *self.new_caches]

    def _mix(self, fused: str, steps: Tensor | None) -> str:
        heads = self.config.num_attention_heads
        shape: list[str | int] = ["batch", heads, "capacity", self.config.hidden_size // heads]
        names = (f"cache{len(self.new_caches) + index}" for index in range(2))
        caches = [self.input(name, np.int8 if self.int8 else np.float32, shape) for name in names]
        attributes: dict[str, Any] = {"num_heads": heads, "kv_num_heads": heads}
        scales: list[Tensor | None] = [None, None]
        if steps is not None:
            attributes.update(k_quant_type="PER_CHANNEL", v_quant_type="PER_CHANNEL", kv_cache_bit_width=8)
            scales = list(steps[:, None, :, None])
        operands = [fused, None, None, *caches, self.last, self.longest, *[None] * 5, *scales]
        mixed, *new_caches = self.several(3, "GroupQueryAttention", *operands, **attributes)
        self.new_caches += new_caches
        return self("Reshape", mixed, [0, 0, self.config.hidden_size])  # some releases infer the fused width for it


def bound_caches(session: Any, config: Any, batch: int, capacity: int) -> Callable[..., Tensor]:
    """The session on an empty cache of its own, as a function from the tokens' shape and other inputs to logits."""
    (logits, *new_caches), binding = session.get_outputs(), session.io_binding()
    *_, heads, _, head_width = session.get_inputs()[-1].shape
    shape = batch * config.num_attention_heads // heads, heads, capacity, head_width
    caches = binding.caches = []  # the binding does not keep them alive
    for index, output in enumerate(new_caches):
        cache = onnxruntime.OrtValue.ortvalue_from_numpy(
            np.zeros(shape, "int8" if "int8" in output.type else "float32")
        )
        binding.bind_ortvalue_input(f"cache{index}", cache)
        binding.bind_ortvalue_output(output.name, cache)
        caches.append(cache)

    def run(size: tuple[int, ...], **inputs: Tensor) -> Tensor:
        result, arrays = torch.empty(*size, config.num_colors), [each.contiguous().numpy() for each in inputs.values()]
        for name, array in zip(inputs, arrays, strict=True):
            binding.bind_cpu_input(name, array)
        binding.bind_output(logits.name, "cpu", 0, np.float32, result.shape, result.data_ptr())
        session.run_with_iobinding(binding)
        return result

    return run


class OnnxDecoder:
    def __init__(self, model: VisionPreTrainedModel, int8: bool) -> None:
        self.model, self.int8 = model, int8
        self.sessions: dict[int, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "sessions": {}}

    def window(self, batch: int) -> int:
        return 3 if batch == 1 else 1  # the runtime adds several tokens at once to one sequence only

    def start(self, condition: Tensor, capacity: int) -> Step:
        if (num_threads := torch.get_num_threads()) not in self.sessions:
            self.sessions[num_threads] = _StepGraph.session(self.model, self.int8, num_threads=num_threads)
        run = bound_caches(self.sessions[num_threads], self.model.config, len(condition), capacity)
        return lambda ids, starts: run(ids.shape, ids=ids, starts=starts, condition=condition[:, None])
