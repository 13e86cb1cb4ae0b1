"""Token merging (Bolya et al., 2023): each block averages the few pairs of patches whose keys are most alike.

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


class Merging(NamedTuple):
    num_prefix_tokens: int  # the class token and registers, which are never merged
    fraction: float  # of the patches, gone by the last block

    def per_block(self, num_tokens: int, depth: int) -> int:
        return int(self.fraction * (num_tokens - self.num_prefix_tokens) / depth)


def merge(hidden: Tensor, sizes: Tensor, keys: Tensor, first: int, count: int) -> tuple[Tensor, Tensor]:
    """Drop `count` tokens after the `first`. `sizes` is (batch, tokens, 1), and `keys` (batch, tokens, head width)."""
    keys = F.normalize(keys, dim=-1)
    likeness, nearest = (keys[:, first::2] @ keys[:, first + 1 :: 2].mT).max(-1)  # (batch, sources)
    order = likeness.argsort(dim=-1, descending=True, stable=True)
    leaving, staying = first + 2 * order[:, :count, None], first + 2 * order[:, count:, None]
    targets = first + 1 + 2 * nearest.gather(1, order[:, :count])[..., None]
    sums = torch.cat([hidden * sizes, sizes], dim=-1)
    sums = sums.scatter_add(1, targets.expand(-1, -1, sums.shape[-1]), sums.take_along_dim(leaving, 1))
    sums = torch.cat([sums[:, :first], sums.take_along_dim(staying, 1), sums[:, first + 1 :: 2]], dim=1)
    return sums[..., :-1] / sums[..., -1:], sums[..., -1:]


def run_merging(blocks: Any, hidden: Tensor, merging: Merging) -> Tensor:
    """The class token's output, (batch, 1, width)."""
    count, sizes = merging.per_block(hidden.shape[1], len(blocks)), torch.ones_like(hidden[..., :1])
    for block in blocks:
        is_last, attention = block is blocks[-1], block.attention
        fused = attention.qkv(block.norm1(hidden)).unflatten(-1, (3, attention.num_heads, -1))
        query, key, value = fused.permute(2, 0, 3, 1, 4)  # each (batch, heads, tokens, head width)
        if is_last:
            hidden, query = hidden[:, :1], query[:, :, :1]
        mixed = F.scaled_dot_product_attention(query, key, value, sizes.log().mT[:, None].to(query.dtype))
        hidden = hidden + block.scale1(attention.out(mixed.transpose(1, 2).flatten(2)))
        if count and not is_last:
            with torch.autocast(hidden.device.type, enabled=False):  # bf16 would tie most of the cosines
                hidden, sizes = merge(hidden, sizes, key.float().mean(1), merging.num_prefix_tokens, count)
        hidden = block.feed_forward(hidden)
    return hidden


def merge_in_graph(g: Graph, hidden: str, sizes: str, keys: str, first: int, count: str) -> tuple[str, str]:
    """`merge` as nodes. ONNX Runtime scatters slowly, so a small matrix product carries sources to their targets."""

    def part(tokens: str, start: int) -> str:
        return g("Slice", tokens, [start], [_END], [1], [2])

    def pick(tokens: str, indices: str) -> str:
        return g("GatherND", tokens, g("Unsqueeze", indices, [2]), batch_dims=1)

    def places(sources: str) -> str:
        return g("Add", g("Mul", sources, 2), first)

    def joined(tokens: str, targets: str) -> str:
        return g("Concat", g("Slice", tokens, [0], [first], [1]), pick(tokens, places(staying)), targets, axis=1)

    keys = g("LpNormalization", keys)
    cosines = g("FusedMatMul", part(keys, first), part(keys, first + 1), transB=1)  # (batch, sources, targets)
    _, order = g.several(2, "TopK", g("ReduceMax", cosines, [2], keepdims=0), g("Shape", cosines, start=1, end=2))
    leaving, staying = g("Slice", order, [0], count, [1]), g("Slice", order, count, [_END], [1])
    nearest = g("ArgMax", pick(cosines, leaving), axis=2)  # (batch, count, 1)
    every_target = g("Range", 0, g("Squeeze", g("Shape", cosines, start=2)), 1)
    goes_to = g("Cast", g("Equal", nearest, every_target), to=TensorProto.FLOAT)  # (batch, count, targets)
    arriving = g("Transpose", g("Mul", goes_to, pick(sizes, places(leaving))), perm=[0, 2, 1])
    old_sizes = part(sizes, first + 1)
    new_sizes = g("Add", old_sizes, g("ReduceSum", arriving, [2]))
    own = g("Mul", part(hidden, first + 1), g("Div", old_sizes, new_sizes))
    added = g("MatMul", g("Div", arriving, new_sizes), pick(hidden, places(leaving)))
    return joined(hidden, g("Add", own, added)), joined(sizes, new_sizes)
