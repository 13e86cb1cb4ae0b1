"""Token merging (Bolya et al., 2023): a few blocks average the pairs of patches whose keys are most alike.

Patches take turns as sources and targets. A merged token stands for several patches, so attention adds the log of that
number to its scores. The same steps are written for PyTorch and for the ONNX graph.
"""

from typing import Any, NamedTuple

import torch
from onnx import TensorProto
from torch import Tensor
from torch.nn import functional as F

from .graph import Graph

_END = torch.iinfo(torch.int64).max
# How far up the stack, and the fraction of the patches that leaves there. Merging in every block costs more to run.
_STAGES = ((0.3, 0.2), (0.6, 0.25))


class Merging(NamedTuple):
    first: int  # the class token and the registers come before this, and are never merged
    num_needed: int | None  # what the classifier asks of the blocks; other calls are not merged


def merge_counts(num_patches: int, depth: int) -> list[int]:
    """The tokens that each block drops. The last drops none."""
    counts = [0] * depth
    for height, fraction in _STAGES if depth > 1 else ():
        index = min(int(height * depth), depth - 2)
        counts[index] = min(counts[index] + int(fraction * num_patches), (num_patches - sum(counts[:index])) // 2)
    return counts


def assignment(keys: Tensor, first: int, count: int) -> Tensor:
    """From (batch, tokens, head width): ones where a token goes, (batch, tokens - count, tokens). The `first` stay."""
    keys, places = F.normalize(keys, dim=-1), torch.arange(int(keys.shape[1]), device=keys.device)
    likeness, nearest = (keys[:, first::2] @ keys[:, first + 1 :: 2].mT).max(-1)  # (batch, sources)
    order = likeness.topk(int(likeness.shape[1])).indices
    leaving, staying = first + 2 * order[:, :count], first + 2 * order[:, count:]
    owners = places.expand(keys.shape[0], -1)
    kept = torch.cat([owners[:, :first], staying, owners[:, first + 1 :: 2]], dim=1)
    owners = owners.scatter(1, leaving, first + 1 + 2 * nearest.gather(1, order[:, :count]))
    return (kept[:, :, None] == owners[:, None]).to(keys.dtype)


def run_merging(blocks: Any, hidden: Tensor, first: int, num_needed: int | None) -> Tensor:
    """The first `num_needed` tokens' outputs or, without that, all: each patch gets that of its merged token."""
    sizes: Tensor | None = None  # (batch, tokens, 1)
    steps = []
    for block, count in zip(blocks, merge_counts(int(hidden.shape[1]) - first, len(blocks)), strict=True):
        attention = block.attention
        query, key, value = attention.project(block.norm1(hidden))
        if block is blocks[-1]:
            hidden, query = hidden[:, :num_needed], query[:, :, :num_needed]
        bias = None if sizes is None else sizes.log().mT[:, None].to(query.dtype)
        mixed = F.scaled_dot_product_attention(query, key, value, bias)
        hidden = hidden + block.scale1(attention.out(mixed.transpose(1, 2).flatten(2)))
        if count:
            with torch.autocast(hidden.device.type, enabled=False):  # bf16 would tie most of the cosines
                steps.append(assignment(key.to(hidden.dtype).mean(1), first, count))
                weights = steps[-1] if sizes is None else steps[-1] * sizes.mT
                sizes = weights.sum(-1, keepdim=True)
                hidden = weights / sizes @ hidden
        hidden = block.feed_forward(hidden)
    for step in reversed(steps) if num_needed is None else ():
        hidden = step.mT @ hidden
    return hidden


def assignment_in_graph(g: Graph, keys: str, first: int, count: str) -> str:
    """`assignment` as nodes."""

    def part(tokens: str, start: int) -> str:
        return g("Slice", tokens, [start], [_END], [1], [2])

    def places(indices: str, start: int) -> str:
        return g("Add", g("Mul", indices, 2), start)

    keys = g("LpNormalization", keys)
    cosines = g("FusedMatMul", part(keys, first), part(keys, first + 1), transB=1)  # (batch, sources, targets)
    _, order = g.several(2, "TopK", g("ReduceMax", cosines, [2], keepdims=0), g("Shape", cosines, start=1, end=2))
    leaving, staying = g("Slice", order, [0], count, [1]), g("Slice", order, count, [_END], [1])
    nearest = g("GatherElements", g("ArgMax", cosines, axis=2, keepdims=0), leaving, axis=1)
    owners = g("Expand", g("Range", 0, g("Gather", g("Shape", keys), 1), 1), g("Shape", keys, end=2))
    kept = g("Concat", g("Slice", owners, [0], [first], [1]), places(staying, first), part(owners, first + 1), axis=1)
    owners = g("ScatterElements", owners, places(leaving, first), places(nearest, first + 1), axis=1)
    return g("Cast", g("Equal", g("Unsqueeze", kept, [2]), g("Unsqueeze", owners, [1])), to=TensorProto.FLOAT)
