"""Token merging (Bolya et al., 2023): a few blocks average the pairs of patches whose keys are most alike.

Patches are alternately sources and targets, and a source may merge into its most similar target. A merged token stands
for several patches, so attention adds the log of that number to its scores. The same steps are written here for
PyTorch and for the ONNX graph.
"""

from collections.abc import Sequence
from typing import cast

import torch
from onnx import TensorProto
from torch import Tensor
from torch.nn import functional as F

from ..models.layers import Block, SelfAttention
from .graph import Graph

_SLICE_END = torch.iinfo(torch.int64).max


def match_tokens(keys: Tensor, num_prefix_tokens: int, count: int) -> Tensor:
    """Choose `count` tokens to merge into others, by their keys, (batch, tokens, head width).

    Returns an assignment matrix, (batch, tokens - count, tokens), whose rows have a one for each token that they hold.
    """
    batch_size = keys.shape[0]
    first_source = num_prefix_tokens
    first_target = num_prefix_tokens + 1
    keys = F.normalize(keys, dim=-1)
    cosines = keys[:, first_source::2] @ keys[:, first_target::2].mT  # (batch, sources, targets)
    best_cosines, best_targets = cosines.max(-1)  # (batch, sources)
    order = best_cosines.argsort(dim=1, descending=True, stable=True)
    merged_sources = order[:, :count]
    kept_sources = order[:, count:]

    indices = torch.arange(keys.shape[1], device=keys.device).expand(batch_size, -1)  # (batch, tokens)
    kept = torch.cat([indices[:, :first_source], first_source + 2 * kept_sources, indices[:, first_target::2]], dim=1)
    merged_targets = best_targets.gather(1, merged_sources)
    destinations = indices.scatter(1, first_source + 2 * merged_sources, first_target + 2 * merged_targets)
    return (kept[:, :, None] == destinations[:, None]).to(keys.dtype)


def match_tokens_in_graph(graph: Graph, keys: str, num_prefix_tokens: int, count: str) -> str:
    """`match_tokens` as ONNX nodes."""
    node = graph.node
    first_source = num_prefix_tokens
    first_target = num_prefix_tokens + 1

    def every_other(tokens: str, start: int) -> str:
        return node("Slice", tokens, [start], [_SLICE_END], [1], [2])  # starts, ends, axes, steps

    def token_indices(indices: str, start: int) -> str:
        return node("Add", node("Mul", indices, 2), start)

    keys = node("LpNormalization", keys, axis=2)
    sources = every_other(keys, first_source)
    targets = every_other(keys, first_target)
    cosines = node("FusedMatMul", sources, targets, transB=1)  # (batch, sources, targets)
    best_cosines = node("ReduceMax", cosines, [2], keepdims=0)
    best_targets = node("ArgMax", cosines, axis=2, keepdims=0)
    _, order = graph.multi_output_node(2, "TopK", best_cosines, node("Shape", cosines, start=1, end=2))
    merged_sources = node("Slice", order, [0], count, [1])
    kept_sources = node("Slice", order, count, [_SLICE_END], [1])

    num_tokens = node("Gather", node("Shape", keys), 1)
    indices = node("Expand", node("Range", 0, num_tokens, 1), node("Shape", keys, end=2))  # (batch, tokens)
    prefix = node("Slice", indices, [0], [first_source], [1])
    kept = node("Concat", prefix, token_indices(kept_sources, first_source), every_other(indices, first_target), axis=1)
    merged_targets = node("GatherElements", best_targets, merged_sources, axis=1)
    destinations = node(
        "ScatterElements",
        indices,
        token_indices(merged_sources, first_source),
        token_indices(merged_targets, first_target),
        axis=1,
    )
    assignment = node("Equal", node("Unsqueeze", kept, [2]), node("Unsqueeze", destinations, [1]))
    return node("Cast", assignment, to=TensorProto.FLOAT)


def run_blocks_with_merging(
    blocks: Sequence[Block], hidden: Tensor, percents: Sequence[int], num_prefix_tokens: int, num_needed: int | None
) -> Tensor:
    """Return the outputs of the first `num_needed` tokens. If all are needed, each patch gets that of its group."""
    sizes: Tensor | None = None  # the number of patches in each token, (batch, tokens, 1)
    assignments = []
    for block, percent in zip(blocks, percents, strict=True):
        attention = cast(SelfAttention, block.attention)
        query, key, value = attention.project(block.norm1(hidden))  # (batch, heads, tokens, head width)
        if block is blocks[-1]:
            hidden = hidden[:, :num_needed]
            query = query[:, :, :num_needed]
        score_bias = None
        if sizes is not None:
            score_bias = sizes.log().mT[:, None].to(query.dtype)  # (batch, 1, 1, tokens)
        attended = F.scaled_dot_product_attention(query, key, value, score_bias)
        hidden = hidden + block.scale1(attention.out(attended.transpose(1, 2).flatten(2)))
        if percent:
            count = (hidden.shape[1] - num_prefix_tokens) * percent // 100
            with torch.autocast(hidden.device.type, enabled=False):  # bf16 would tie most of the cosines
                assignment = match_tokens(key.to(hidden.dtype).mean(1), num_prefix_tokens, count)
                assignments.append(assignment)
                weights = assignment if sizes is None else assignment * sizes.mT
                sizes = weights.sum(-1, keepdim=True)
                hidden = (weights / sizes) @ hidden  # (batch, tokens - count, width)
        hidden = block.feed_forward(hidden)
    if num_needed is None:
        with torch.autocast(hidden.device.type, enabled=False):  # the head expects the model's own precision
            for assignment in reversed(assignments):
                hidden = assignment.mT @ hidden
    return hidden
