"""A stack of blocks, run by ONNX Runtime."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch
from onnx import TensorProto
from torch import Tensor

from ..models.base_model import VisionPreTrainedModel
from ..models.errors import InputError
from ..models.layers import run_blocks
from .graph_layers import LayerGraph
from .merging import Merging, assignment_in_graph, merge_counts

# Enough rows to keep a matrix product busy, and few enough that a block's tensors stay in the CPU's cache.
_TOKENS_PER_CALL = 256


class _StackGraph(LayerGraph):
    def __init__(
        self,
        backbone: VisionPreTrainedModel,
        int8: bool,
        first_merged: int,
        merges: tuple[bool, ...],  # in each block
        causal: bool,
        first_only: bool,
        shared_step: bool,
    ) -> None:
        super().__init__(backbone.config.hidden_act, int8, shared_step)
        self.num_heads, self.width = backbone.config.num_attention_heads, backbone.config.hidden_size
        hidden = self.input("tokens", np.float32, ["batch", "tokens", backbone.config.hidden_size])
        counts = self.input("counts", np.int64, [len(merges)])
        sizes = self("Expand", 1.0, self("Concat", self("Shape", hidden, end=2), [1], axis=0))  # (batch, tokens, 1)
        bias, steps = None, []
        for index, block in enumerate(backbone.blocks):
            if first_only and block is backbone.blocks[-1]:
                hidden = self.attend_from_first(hidden, block, bias)
            else:
                hidden = self.attend(hidden, block, self._mix_causally if causal else partial(self._mix, bias=bias))
            if merges[index]:
                keys = self("ReduceSum", self("Reshape", self.last_keys, [0, 0, self.num_heads, -1]), [2], keepdims=0)
                steps.append(assignment_in_graph(self, keys, first_merged, self("Gather", counts, [index])))
                weights = self("Mul", steps[-1], self("Reshape", sizes, [0, 1, -1]))
                sizes = self("ReduceSum", weights, [2])
                hidden = self("MatMul", self("Div", weights, sizes), hidden)
                bias = self("Reshape", self("Log", sizes), [0, 1, -1])
            hidden = self.feed_forward(hidden, block)
        for step in () if first_only else reversed(steps):
            hidden = self("FusedMatMul", step, hidden, transA=1)
        self.outputs = [hidden]

    def _mix(self, fused: str, bias: str | None) -> str:
        query, self.last_keys, value = self.several(3, "Split", fused, axis=2, num_outputs=3)
        if bias is not None:
            length = self("Shape", fused, start=1, end=2)
            bias = self("Expand", self("Unsqueeze", bias, [1]), self("Concat", length, length, axis=0))
        return self("MultiHeadAttention", query, self.last_keys, value, None, None, bias, num_heads=self.num_heads)

    def _mix_causally(self, fused: str) -> str:
        """Of the runtime's attention operators, only this one skips the masked half."""
        length = self("Cast", self("Gather", self("Shape", fused), 1), to=TensorProto.INT32)
        last = self("Expand", self("Sub", length, np.array(1, np.int32)), self("Shape", fused, end=1))
        heads = {"num_heads": self.num_heads, "kv_num_heads": self.num_heads}
        mixed, *_ = self.several(3, "GroupQueryAttention", fused, None, None, None, None, last, length, **heads)
        return self("Reshape", mixed, [0, 0, self.width])  # some releases infer the fused width for it


class OnnxStack:
    """Where a batch divides among the threads, each takes whole images and never waits for another.

    Otherwise the threads share each operator. The two ways are separate sessions, each built on first use.
    """

    def __init__(self, backbone: VisionPreTrainedModel, int8: bool, merging: Merging | None) -> None:
        self.backbone, self.int8, self.merging = backbone, int8, merging
        self.sessions: dict[tuple, Any] = {}
        self.num_calls = 0

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "sessions": {}}

    def _session(self, *options: Any, num_threads: int) -> Any:
        self.num_calls += 1
        if (session := self.sessions.get(key := (*options, num_threads))) is None:
            if self.num_calls == 2:  # the first was the probe's, whose session would hold the weights for nothing
                self.sessions = {}
            session = _StackGraph.session(self.backbone, self.int8, *options, num_threads=num_threads)
            self.sessions[key] = session
        return session

    def __call__(self, hidden: Tensor, causal: bool = False, num_needed: int | None = None, **others: Any) -> Tensor:
        if others:  # a mask or rotary angles, which the graph has no input for
            return run_blocks(self.backbone.blocks, hidden, num_needed, causal=causal, **others)
        if not hidden.is_cpu or hidden.dtype != torch.float32:
            raise InputError("an optimized model keeps its device and dtype: move the model first, then optimize it")
        batch, num_tokens, _ = hidden.shape
        first = self.merging.first if self.merging and num_needed == self.merging.num_needed else num_tokens
        counts = np.array(merge_counts(num_tokens - first, len(self.backbone.blocks)), np.int64)
        num_threads = torch.get_num_threads()
        num_workers = num_threads if batch % num_threads == 0 or batch >= 8 * num_threads else 1
        shared_step = self.int8 and not causal and 2 * num_tokens > _TOKENS_PER_CALL  # one image fills a call
        options = first if counts.any() else 0, tuple(map(bool, counts)), causal, num_needed == 1, shared_step
        session = self._session(*options, num_threads=num_threads // num_workers)

        def run(chunk: Tensor) -> Tensor:
            return torch.from_numpy(session.run(None, {"tokens": chunk.numpy(), "counts": counts})[0])

        per_call = min(_TOKENS_PER_CALL * num_threads // num_workers // num_tokens, batch // num_workers)
        chunks = hidden.detach().split(1 if shared_step else max(1, per_call))
        if num_workers == 1:
            return torch.cat([run(chunk) for chunk in chunks])[:, :num_needed]
        with ThreadPoolExecutor(num_workers) as workers:
            return torch.cat(list(workers.map(run, chunks)))[:, :num_needed]
