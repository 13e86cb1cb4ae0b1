"""A stack of blocks that starts from tokens, run by ONNX Runtime: an iGPT's, or a masked autoencoder's encoder."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from onnx import TensorProto
from torch import Tensor

from ..convert.runtime import onnxruntime
from ..models.base_model import VisionPreTrainedModel
from ..models.errors import InputError
from ..models.layers import run_blocks
from .graph_layers import LayerGraph, build_session
from .scheduling import fills_a_call, plan_calls


@dataclass(frozen=True)
class _GraphOptions:
    int8: bool
    per_tensor_scale: bool  # see `LayerGraph`
    causal: bool


class _StackGraph(LayerGraph):
    """From `tokens` to the last block's output."""

    def __init__(self, backbone: VisionPreTrainedModel, options: _GraphOptions) -> None:
        config = backbone.config
        super().__init__(config.hidden_act, options.int8, options.per_tensor_scale)
        self.num_heads = config.num_attention_heads
        self.width = config.hidden_size

        hidden = self.input("tokens", np.float32, ["batch", "tokens", self.width])
        for block in backbone.blocks:
            hidden = self.attention(hidden, block, self._attend_causally if options.causal else self._attend)
            hidden = self.feed_forward(hidden, block)
        self.outputs = [hidden]

    def _attend(self, qkv: str) -> str:
        query, key, value = self.multi_output_node(3, "Split", qkv, axis=2, num_outputs=3)
        return self.node("MultiHeadAttention", query, key, value, num_heads=self.num_heads)

    def _attend_causally(self, qkv: str) -> str:
        """Of ONNX Runtime's attention operators, only `GroupQueryAttention` skips the masked half."""
        length = self.node("Gather", self.node("Shape", qkv), 1)
        length = self.node("Cast", length, to=TensorProto.INT32)
        last_index = self.node("Sub", length, np.array(1, np.int32))
        last_indices = self.node("Expand", last_index, self.node("Shape", qkv, end=1))  # (batch,)
        operands = [qkv, None, None, None, None, last_indices, length]  # no separate keys and values, and no cache
        attended, _, _ = self.multi_output_node(
            3, "GroupQueryAttention", *operands, num_heads=self.num_heads, kv_num_heads=self.num_heads
        )
        return self.node("Reshape", attended, [0, 0, self.width])  # some releases infer the fused width for it


class OnnxStack:
    """Sessions are built on first use, one for each number of threads that share a call."""

    def __init__(self, backbone: VisionPreTrainedModel, int8: bool) -> None:
        self.backbone = backbone
        self.int8 = int8
        self.sessions: dict[tuple[_GraphOptions, int], onnxruntime.InferenceSession] = {}
        self.num_calls = 0

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "sessions": {}}  # a session cannot be copied

    def __call__(self, hidden: Tensor, causal: bool = False, num_needed: int | None = None, **others: Any) -> Tensor:
        if others:  # a mask or rotary angles, which the graph has no input for
            return run_blocks(self.backbone.blocks, hidden, num_needed, causal=causal, **others)
        if not hidden.is_cpu or hidden.dtype != torch.float32:
            raise InputError("an optimized model keeps its device and dtype: move the model first, then optimize it")
        batch_size, num_tokens, _ = hidden.shape
        per_tensor_scale = self.int8 and not causal and fills_a_call(num_tokens)
        options = _GraphOptions(int8=self.int8, per_tensor_scale=per_tensor_scale, causal=causal)
        plan = plan_calls(batch_size, num_tokens)
        session = self._get_session(options, plan.threads_per_call)

        def run(chunk: Tensor) -> Tensor:
            (output,) = session.run(None, {"tokens": chunk.numpy()})
            return torch.from_numpy(output)

        return torch.cat(plan.map(run, hidden))[:, :num_needed]

    def _get_session(self, options: _GraphOptions, num_threads: int) -> onnxruntime.InferenceSession:
        self.num_calls += 1
        session = self.sessions.get((options, num_threads))
        if session is None:
            # The first call was the probe of `optimize`. If real calls need another session, free that one's weights.
            if self.num_calls == 2:
                self.sessions = {}
            make_graph = partial(_StackGraph, self.backbone, options)
            session = build_session(make_graph, self.int8, ["stack", self.backbone, options], num_threads)
            self.sessions[options, num_threads] = session
        return session
