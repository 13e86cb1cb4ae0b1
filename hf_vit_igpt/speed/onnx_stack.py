"""A stack of blocks, run by ONNX Runtime."""

from concurrent.futures import ThreadPoolExecutor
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
from .merging import Merging, match_tokens_in_graph, merge_counts

# Enough rows to keep a matrix product busy, and few enough that a block's tensors stay in the CPU's cache.
_TOKENS_PER_CALL = 256


@dataclass(frozen=True)
class _GraphOptions:
    int8: bool
    per_tensor_scale: bool  # see `LayerGraph`
    causal: bool
    first_token_only: bool  # the last block computes no other token
    num_prefix_tokens: int  # these are never merged
    block_merges: tuple[bool, ...]  # whether each block merges tokens


class _StackGraph(LayerGraph):
    """From `tokens`, and the number of tokens that each block merges, to the last block's output."""

    def __init__(self, backbone: VisionPreTrainedModel, options: _GraphOptions) -> None:
        config = backbone.config
        super().__init__(config.hidden_act, options.int8, options.per_tensor_scale)
        self.num_heads = config.num_attention_heads
        self.width = config.hidden_size
        self.latest_keys = ""  # of the block that was added last, (batch, tokens, width)

        hidden = self.input("tokens", np.float32, ["batch", "tokens", self.width])
        counts = self.input("counts", np.int64, [len(backbone.blocks)])
        sizes_shape = self.node("Concat", self.node("Shape", hidden, end=2), [1], axis=0)
        sizes = self.node("Expand", 1.0, sizes_shape)  # the number of patches in each token, (batch, tokens, 1)
        score_bias = None
        assignments = []
        for index, block in enumerate(backbone.blocks):
            if options.first_token_only and block is backbone.blocks[-1]:
                hidden = self.first_token_attention(hidden, block, score_bias)
            elif options.causal:
                hidden = self.attention(hidden, block, self._attend_causally)
            else:
                hidden = self.attention(hidden, block, partial(self._attend, score_bias=score_bias))
            if options.block_merges[index]:
                count = self.node("Gather", counts, [index])
                assignment = match_tokens_in_graph(
                    self, self._keys_summed_over_heads(), options.num_prefix_tokens, count
                )
                assignments.append(assignment)
                weights = self.node("Mul", assignment, self.node("Reshape", sizes, [0, 1, -1]))
                sizes = self.node("ReduceSum", weights, [2])
                hidden = self.node("MatMul", self.node("Div", weights, sizes), hidden)
                score_bias = self.node("Reshape", self.node("Log", sizes), [0, 1, -1])  # (batch, 1, tokens)
            hidden = self.feed_forward(hidden, block)
        if not options.first_token_only:
            for assignment in reversed(assignments):  # each patch gets the output of its group
                hidden = self.node("FusedMatMul", assignment, hidden, transA=1)
        self.outputs = [hidden]

    def _keys_summed_over_heads(self) -> str:
        keys = self.node("Reshape", self.latest_keys, [0, 0, self.num_heads, -1])
        return self.node("ReduceSum", keys, [2], keepdims=0)  # (batch, tokens, head width)

    def _attend(self, qkv: str, score_bias: str | None) -> str:
        query, key, value = self.multi_output_node(3, "Split", qkv, axis=2, num_outputs=3)
        self.latest_keys = key
        if score_bias is not None:
            length = self.node("Shape", qkv, start=1, end=2)
            square = self.node("Concat", length, length, axis=0)
            score_bias = self.node("Unsqueeze", score_bias, [1])
            score_bias = self.node("Expand", score_bias, square)  # (batch, 1, tokens, tokens)
        return self.node("MultiHeadAttention", query, key, value, None, None, score_bias, num_heads=self.num_heads)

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
    """If a batch divides among the threads, each thread takes whole images and never waits for another.

    Otherwise the threads share each operator. Each way has its own session, which is built on first use.
    """

    def __init__(self, backbone: VisionPreTrainedModel, int8: bool, merging: Merging | None) -> None:
        self.backbone = backbone
        self.int8 = int8
        self.merging = merging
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
        counts = self._merge_counts(num_tokens, num_needed)
        image_fills_a_call = 2 * num_tokens > _TOKENS_PER_CALL
        options = _GraphOptions(
            int8=self.int8,
            per_tensor_scale=self.int8 and not causal and image_fills_a_call,
            causal=causal,
            first_token_only=num_needed == 1,
            num_prefix_tokens=self.merging.num_prefix_tokens if self.merging else 0,
            block_merges=tuple(count > 0 for count in counts),
        )
        num_threads = torch.get_num_threads()
        divides_well = batch_size % num_threads == 0 or batch_size >= 8 * num_threads
        num_workers = num_threads if divides_well else 1
        threads_per_call = num_threads // num_workers
        session = self._get_session(options, threads_per_call)

        def run(chunk: Tensor) -> Tensor:
            (output,) = session.run(None, {"tokens": chunk.numpy(), "counts": np.array(counts, np.int64)})
            return torch.from_numpy(output)

        images_per_call = min(_TOKENS_PER_CALL * threads_per_call // num_tokens, batch_size // num_workers)
        if options.per_tensor_scale or images_per_call == 0:
            images_per_call = 1
        chunks = hidden.detach().split(images_per_call)
        if num_workers == 1:
            outputs = [run(chunk) for chunk in chunks]
        else:
            with ThreadPoolExecutor(num_workers) as workers:
                outputs = list(workers.map(run, chunks))
        return torch.cat(outputs)[:, :num_needed]

    def _merge_counts(self, num_tokens: int, num_needed: int | None) -> list[int]:
        depth = len(self.backbone.blocks)
        if self.merging is None or num_needed != self.merging.num_needed:
            return [0] * depth
        return merge_counts(num_tokens - self.merging.num_prefix_tokens, depth)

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
