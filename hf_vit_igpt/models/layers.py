"""Transformer parts that the architectures share."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig, initialization
from transformers.activations import ACT2FN
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutputWithPooling

Layer = TypeVar("Layer", bound=nn.Module)

_QUICK_GELU_SLOPE = 1.702
_MAX_KEYS_IN_BF16 = 320
_MAX_SEQUENCES = 65_535  # in one call of a GPU's fused attention; TNT has one for each patch


def with_std(layer: Layer, std: float | None) -> Layer:
    """Mark a layer for normal initialisation. Unmarked layers start Xavier-uniform."""
    layer.init_std = std  # type: ignore[assignment]
    return layer


def output_layer(width: int, num_outputs: int, bias: bool = True) -> nn.Linear:
    """Starts with nearly even logits. Exact zeros would give the layers below no gradient in the first step."""
    return with_std(nn.Linear(width, num_outputs, bias=bias), 0.02 / width**0.5)


class RMSNorm(nn.Module):
    """Scales without centring or shifting. Works in float32, since squares overflow float16."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, hidden: Tensor) -> Tensor:
        return F.rms_norm(hidden.float(), self.weight.shape, self.weight.float(), self.eps).to(hidden.dtype)


class LayerScale(nn.Module):
    def __init__(self, width: int, initial_value: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width))
        self.initial_value = initial_value

    def initialize(self) -> None:
        initialization.constant_(self.weight, self.initial_value)

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden * self.weight


class DropPath(nn.Module):
    """Drops a whole residual branch for a random fraction of the images."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, branch: Tensor) -> Tensor:
        if not self.training or not self.rate:
            return branch
        return branch * F.dropout(branch.new_ones(len(branch), 1, 1), self.rate)


def attend(
    query: Tensor, key: Tensor, value: Tensor, *, mask: Tensor | None, causal: bool, dropout: float, explicit: bool
) -> tuple[Tensor, Tensor | None]:
    """Attention over (batch, heads, tokens, head width). `mask` is true where a query may look, or a bias.

    `causal` holds only where queries and keys are the same tokens. The weights are returned when `explicit`.
    """
    is_cpu_bf16 = not explicit and query.is_cpu and query.dtype == torch.bfloat16
    if is_cpu_bf16 and key.shape[2] <= _MAX_KEYS_IN_BF16 and mask is None and not causal:
        # Plain products beat the fused kernel until their scores fill the cache.
        return F.dropout((query * query.shape[-1] ** -0.5 @ key.mT).softmax(-1), dropout) @ value, None
    if is_cpu_bf16 and query.requires_grad:
        # The kernel's backward pass is slower in bf16 than in float32.
        with torch.autocast("cpu", enabled=False):
            mask = mask.float() if mask is not None and mask.is_floating_point() else mask
            mixed = F.scaled_dot_product_attention(query.float(), key.float(), value.float(), mask, dropout, causal)
        return mixed.to(query.dtype), None
    # While a graph is traced, the size is a symbol.
    if not explicit and mask is None and isinstance(query.shape[0], int) and query.shape[0] > _MAX_SEQUENCES:
        parts = zip(*(each.split(_MAX_SEQUENCES) for each in (query, key, value)), strict=True)
        return torch.cat([F.scaled_dot_product_attention(q, k, v, None, dropout, causal) for q, k, v in parts]), None
    if not explicit:
        return F.scaled_dot_product_attention(query, key, value, mask, dropout, is_causal=causal), None
    scores = query @ key.mT * query.shape[-1] ** -0.5  # (batch, heads, queries, keys)
    if causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if mask is not None:
        scores = scores + mask if mask.is_floating_point() else scores.masked_fill(~mask, -torch.inf)
    weights = scores.softmax(-1, dtype=torch.float32).to(value.dtype)
    return F.dropout(weights, dropout) @ value, weights


def rotate(vectors: Tensor, angles: Tensor) -> Tensor:
    """Rotary positions. Each channel of the first half turns with its twin in the second, by its own angle."""
    (first, second), cos, sin = vectors.chunk(2, -1), angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(vectors.dtype)


class SelfAttention(nn.Module):
    def __init__(
        self,
        width: int,
        num_heads: int,
        *,
        qkv_bias: bool = True,
        out_bias: bool = True,
        dropout: float = 0.0,
        qkv_std: float | None = None,
        out_std: float | None = None,
        cache_index: int = 0,
        make_qk_norm: Callable[[int], nn.Module] = nn.Identity,
    ) -> None:
        super().__init__()
        self.qkv = with_std(nn.Linear(width, 3 * width, bias=qkv_bias), qkv_std)
        self.out = with_std(nn.Linear(width, width, bias=out_bias), out_std)
        self.query_norm, self.key_norm = (make_qk_norm(width // num_heads) for _ in range(2))
        self.num_heads = num_heads
        self.dropout = dropout
        self.cache_index = cache_index

    def project(self, hidden: Tensor) -> list[Tensor]:
        """Queries, keys and values, each (batch, heads, tokens, head width)."""
        qkv = self.qkv
        if torch.jit.is_tracing() and type(qkv) is nn.Linear and not (qkv._forward_hooks or qkv._forward_pre_hooks):
            # PyTorch splits one product for free, but OpenVINO would copy it.
            biases = [None] * 3 if qkv.bias is None else qkv.bias.chunk(3)
            parts = [F.linear(hidden, *each) for each in zip(qkv.weight.chunk(3), biases, strict=True)]
        else:
            parts = qkv(hidden).chunk(3, dim=-1)
        return [part.unflatten(-1, (self.num_heads, -1)).transpose(1, 2) for part in parts]

    def forward(
        self,
        hidden: Tensor,
        mask: Tensor | None = None,
        causal: bool = False,
        cache: Any = None,
        explicit: bool = False,
        num_queries: int | None = None,
        angles: Tensor | None = None,  # (batch or 1, tokens, head width / 2)
    ) -> tuple[Tensor, Tensor | None]:
        query, key, value = self.project(hidden)
        query, key = self.query_norm(query).to(value.dtype), self.key_norm(key).to(value.dtype)
        if angles is not None:
            query, key = rotate(query, angles[:, None]), rotate(key, angles[:, None])
        if cache is not None:
            key, value = cache.update(key, value, self.cache_index)
        dropout = self.dropout if self.training else 0.0
        query = query[:, :, :num_queries]
        mixed, weights = attend(query, key, value, mask=mask, causal=causal, dropout=dropout, explicit=explicit)
        return self.out(mixed.transpose(1, 2).flatten(2)), weights


class Attention(nn.Module):
    """Attention whose queries, keys and values come from different tokens, each (batch, tokens, width)."""

    def __init__(
        self,
        width: int,
        num_heads: int,
        *,
        bias: bool = True,
        out_bias: bool = True,
        dropout: float = 0.0,
        std: float | None = None,
    ) -> None:
        super().__init__()
        self.query, self.key, self.value = (with_std(nn.Linear(width, width, bias=bias), std) for _ in range(3))
        self.out = with_std(nn.Linear(width, width, bias=out_bias), std)
        self.num_heads, self.dropout = num_heads, dropout

    def forward(
        self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None, explicit: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        return self._mix(self.query(queries), self.key(keys), self.value(values), mask, explicit)

    def _mix(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, explicit: bool
    ) -> tuple[Tensor, Tensor | None]:
        by_head = (part.unflatten(-1, (self.num_heads, -1)).transpose(1, 2) for part in (query, key, value))
        dropout = self.dropout if self.training else 0.0
        mixed, weights = attend(*by_head, mask=mask, causal=False, dropout=dropout, explicit=explicit)
        return self.out(mixed.transpose(1, 2).flatten(2)), weights


class MLP(nn.Module):
    def __init__(self, width: int, inner: int, activation: str, *, bias: bool = True, std: float | None = None) -> None:
        super().__init__()
        self.fc1 = with_std(nn.Linear(width, inner, bias=bias), std)
        self.activation = ACT2FN[activation]
        self.fc2 = with_std(nn.Linear(inner, width, bias=bias), std)
        self.is_scaled_silu = activation == "quick_gelu" and not bias

    def forward(self, hidden: Tensor) -> Tensor:
        if self.is_scaled_silu:
            # x * sigmoid(ax) is silu(ax) / a. Without biases the factors can move to the narrow tensors.
            inner = self.fc1(hidden * _QUICK_GELU_SLOPE)
            if self.training and inner.requires_grad:
                # Saves a wide tensor. Only the activation runs again: the product needs just its inputs.
                return checkpoint(lambda x: self.fc2(F.silu(x)), inner, use_reentrant=False) / _QUICK_GELU_SLOPE
            return self.fc2(F.silu(inner)) / _QUICK_GELU_SLOPE
        return self.fc2(self.activation(self.fc1(hidden)))


class GatedMLP(MLP):
    """SwiGLU and its kin: the first half of `fc1`'s outputs is activated, and gates the second."""

    def __init__(self, width: int, inner: int, activation: str) -> None:
        super().__init__(width, inner, activation)
        self.fc1 = nn.Linear(width, 2 * inner)

    def forward(self, hidden: Tensor) -> Tensor:
        gate, value = self.fc1(hidden).chunk(2, -1)
        return self.fc2(self.activation(gate) * value)


class Block(GradientCheckpointingLayer):
    """A pre-norm block: attention, then an MLP, each on a residual branch."""

    def __init__(
        self,
        attention: nn.Module,
        mlp: MLP,
        make_norm: Callable[[], nn.Module],
        *,
        dropout: float = 0.0,
        drop_path: float = 0.0,
        layer_scale: float | None = None,
    ) -> None:
        super().__init__()
        width = mlp.fc1.in_features
        self.norm1 = make_norm()
        self.attention = attention
        self.scale1 = nn.Identity() if layer_scale is None else LayerScale(width, layer_scale)
        self.norm2 = make_norm()
        self.mlp = mlp
        self.scale2 = nn.Identity() if layer_scale is None else LayerScale(width, layer_scale)
        self.dropout = nn.Dropout(dropout)
        self.drop_path = DropPath(drop_path)

    def forward(self, hidden: Tensor, num_queries: int | None = None, **options: Any) -> tuple[Tensor, Tensor | None]:
        """With `num_queries`, all tokens are read but only the first few come out."""
        attended, weights = self.attention(self.norm1(hidden), num_queries=num_queries, **options)
        return self.feed_forward(hidden[:, :num_queries] + self.drop_path(self.scale1(self.dropout(attended)))), weights

    def feed_forward(self, hidden: Tensor) -> Tensor:
        return hidden + self.drop_path(self.scale2(self.dropout(self.mlp(self.norm2(hidden)))))


class BlockRunner:
    """Runs a model's blocks for one call, and keeps the hidden states and attention weights that the call asks for."""

    def __init__(
        self, config: PreTrainedConfig | None = None, hidden_states: bool | None = None, attentions: bool | None = None
    ) -> None:
        if config is not None:
            hidden_states = config.output_hidden_states if hidden_states is None else hidden_states
            attentions = config.output_attentions if attentions is None else attentions
        self.keeps_any = bool(hidden_states or attentions)
        # The fused kernel returns no weights.
        self.explicit = bool(attentions) or getattr(config, "_attn_implementation", None) == "eager"
        self.hidden_states: tuple[Tensor, ...] | None = () if hidden_states else None  # the input, then each output
        self.attentions: tuple[Tensor, ...] | None = () if attentions else None

    def keep(self, hidden: Tensor, weights: Tensor | None = None) -> None:
        if self.hidden_states is not None:
            self.hidden_states += (hidden,)
        if self.attentions is not None and weights is not None:
            self.attentions += (weights,)

    def __call__(self, blocks: Any, hidden: Tensor, num_needed: int | None = None, **options: Any) -> Tensor:
        """Where a head reads only the first `num_needed` tokens, the last block leaves the others out."""
        if not self.hidden_states:
            self.keep(hidden)
        for number, block in enumerate(blocks, start=1):
            num_queries = num_needed if number == len(blocks) and not self.keeps_any else None
            hidden, weights = block(hidden, num_queries=num_queries, explicit=self.explicit, **options)
            self.keep(hidden, weights)
        return hidden

    def output(self, tokens: Tensor, pooled: Tensor) -> BaseModelOutputWithPooling:
        return BaseModelOutputWithPooling(tokens, pooled, self.hidden_states, self.attentions)


def run_blocks(blocks: Any, hidden: Tensor, num_needed: int | None = None, **options: Any) -> Tensor:
    return BlockRunner()(blocks, hidden, num_needed, **options)
