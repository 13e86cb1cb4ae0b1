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
from .merging import Merging, merge_in_graph

# Enough rows to keep a matrix product busy, and few enough that a block's tensors stay in the CPU's cache.
_TOKENS_PER_CALL = 256


class _StackGraph(LayerGraph):
    def __init__(
        self,
        backbone: VisionPreTrainedModel,
        int8: bool,
        merging: Merging | None,
        causal: bool,
        first_only: bool,
        shared_step: bool,
    ) -> None:
        super().__init__(backbone.config.hidden_act, int8, shared_step)
        self.num_heads = backbone.config.num_attention_heads
        hidden = self.input("tokens", np.float32, ["batch", "tokens", backbone.config.hidden_size])
        count = self.input("count", np.int64, [1])
        sizes = self("Expand", 1.0, self("Concat", self("Shape", hidden, end=2), [1], axis=0))  # (batch, tokens, 1)
        bias = None
        for block in backbone.blocks:
            if first_only and block is backbone.blocks[-1]:
                hidden = self.attend_from_first(hidden, block, bias)
            else:
                hidden = self.attend(hidden, block, self._mix_causally if causal else partial(self._mix, bias=bias))
                if merging is not None:
                    by_head = self("Reshape", self.last_keys, [0, 0, self.num_heads, -1])
                    keys = self("ReduceSum", by_head, [2], keepdims=0)
                    hidden, sizes = merge_in_graph(self, hidden, sizes, keys, merging.num_prefix_tokens, count)
                    bias = self("Reshape", self("Log", sizes), [0, 1, -1])
            hidden = self.feed_forward(hidden, block)
        self.output = hidden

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
        return self.several(3, "GroupQueryAttention", fused, None, None, None, None, last, length, **heads)[0]


class OnnxStack:
    """Where a batch divides among the threads, each takes whole images and never waits for another.

    Otherwise the threads share each operator. The two ways are separate sessions, each built on first use.
    """

    def __init__(self, backbone: VisionPreTrainedModel, int8: bool, merging: Merging | None) -> None:
        self.backbone, self.int8, self.merging = backbone, int8, merging
        self.sessions: dict[tuple[bool, bool, bool, bool, int], Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "sessions": {}}

    def _session(self, causal: bool, first_only: bool, merges: bool, shared_step: bool, num_threads: int) -> Any:
        if (key := (causal, first_only, merges, shared_step, num_threads)) not in self.sessions:
            merging = self.merging if merges else None
            graph = _StackGraph(self.backbone, self.int8, merging, causal, first_only, shared_step)
            self.sessions[key] = graph.session([graph.output], num_threads)
        return self.sessions[key]

    def __call__(self, hidden: Tensor, causal: bool = False, num_needed: int | None = None, **others: Any) -> Tensor:
        if others:  # a mask or rotary angles, which the graph has no input for
            return run_blocks(self.backbone.blocks, hidden, num_needed, causal=causal, **others)
        if not hidden.is_cpu or hidden.dtype != torch.float32:
            raise InputError("an optimized model keeps its device and dtype: move the model first, then optimize it")
        batch, num_tokens, _ = hidden.shape
        count = self.merging.per_block(num_tokens, len(self.backbone.blocks)) if self.merging else 0
        num_threads = torch.get_num_threads()
        num_workers = num_threads if batch % num_threads == 0 or batch >= 8 * num_threads else 1
        first_only = num_needed == 1
        shared_step = self.int8 and not causal and 2 * num_tokens > _TOKENS_PER_CALL  # one image fills a call
        session = self._session(causal, first_only, first_only and count > 0, shared_step, num_threads // num_workers)

        def run(chunk: Tensor) -> Tensor:
            return torch.from_numpy(session.run(None, {"tokens": chunk.numpy(), "count": np.array([count])})[0])

        per_call = min(_TOKENS_PER_CALL * num_threads // num_workers // num_tokens, batch // num_workers)
        chunks = hidden.detach().split(1 if shared_step else max(1, per_call))
        if num_workers == 1:
            return torch.cat([run(chunk) for chunk in chunks])[:, :num_needed]
        with ThreadPoolExecutor(num_workers) as workers:
            return torch.cat(list(workers.map(run, chunks)))[:, :num_needed]
