"""Transformer parts that the architectures share."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig, initialization
from transformers.activations import ACT2FN
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

Layer = TypeVar("Layer", bound=nn.Module)

_QUICK_GELU_SLOPE = 1.702
_MAX_KEYS_IN_BF16 = 320
_MAX_SEQUENCES = 65_535  # in one call of a GPU's fused attention; TNT has one for each patch


def with_std(layer: Layer, std: float | None) -> Layer:
    """Mark a layer for normal initialisation. Unmarked layers start Xavier-uniform."""
    layer.init_std = std  # type: ignore[assignment]
    return layer


def output_layer(width: int, num_outputs: int, bias: bool = True) -> nn.Linear:
    """A linear layer whose logits start nearly equal. Zeros would give the layers below no first gradient."""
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
    """Stochastic depth: drops a whole residual branch for a random fraction of the images."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, branch: Tensor) -> Tensor:
        if not self.training or not self.rate:
            return branch
        return branch * F.dropout(branch.new_ones(len(branch), 1, 1), self.rate)


def has_custom_attention(config: PreTrainedConfig | None) -> bool:
    """Whether the config names a function that the user registered with transformers' `AttentionInterface`."""
    return config is not None and config._attn_implementation not in (None, "sdpa", "eager")


def _additive_mask(query: Tensor, key: Tensor, mask: Tensor | None, causal: bool) -> Tensor | None:
    """What to add to the attention scores: a bias, or minus infinity where a query may not look."""
    if causal:
        mask = torch.ones(1, 1, query.shape[2], key.shape[2], dtype=torch.bool, device=query.device).tril()
    if mask is None or mask.is_floating_point():
        return mask
    return torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, -torch.inf)


def attend(
    query: Tensor, key: Tensor, value: Tensor, *, mask: Tensor | None, causal: bool, dropout: float, explicit: bool
) -> tuple[Tensor, Tensor | None]:
    """Attention over (batch, heads, tokens, head width). `mask` is true where a query may look, or is a bias.

    `causal` needs queries and keys to be the same tokens. With `explicit`, the weights are computed and returned.
    """
    if not explicit:
        return _attend_quickly(query, key, value, mask, causal, dropout), None
    scores = query @ key.transpose(2, 3) * query.shape[-1] ** -0.5  # (batch, heads, queries, keys)
    bias = _additive_mask(query, key, mask, causal)
    if bias is not None:
        scores = scores + bias
    weights = scores.softmax(-1, dtype=torch.float32).to(value.dtype)
    return F.dropout(weights, dropout) @ value, weights


def _attend_quickly(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, dropout: float
) -> Tensor:
    """PyTorch's fused attention (SDPA), except where it is slow or fails."""
    is_cpu_bf16 = query.is_cpu and query.dtype == torch.bfloat16
    if is_cpu_bf16 and key.shape[2] <= _MAX_KEYS_IN_BF16 and mask is None and not causal:
        # Plain products beat the fused kernel until their scores fill the CPU's cache.
        scores = query * query.shape[-1] ** -0.5 @ key.transpose(2, 3)
        return F.dropout(scores.softmax(-1), dropout) @ value
    if is_cpu_bf16 and query.requires_grad:
        # The kernel's backward pass is slower in bf16 than in float32.
        if mask is not None and mask.is_floating_point():
            mask = mask.float()
        with torch.autocast("cpu", enabled=False):
            mixed = F.scaled_dot_product_attention(query.float(), key.float(), value.float(), mask, dropout, causal)
        return mixed.to(query.dtype)
    batch_size = query.shape[0]  # a symbol, not an int, while a graph is traced
    if mask is None and isinstance(batch_size, int) and batch_size > _MAX_SEQUENCES:
        chunks = zip(query.split(_MAX_SEQUENCES), key.split(_MAX_SEQUENCES), value.split(_MAX_SEQUENCES), strict=True)
        return torch.cat([F.scaled_dot_product_attention(q, k, v, None, dropout, causal) for q, k, v in chunks])
    return F.scaled_dot_product_attention(query, key, value, mask, dropout, is_causal=causal)


def rotate(vectors: Tensor, angles: Tensor) -> Tensor:
    """Rotary positions. Channel i of the first half and channel i of the second rotate together, by angle i."""
    first, second = vectors.chunk(2, -1)
    cos = angles.cos()
    sin = angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(vectors.dtype)


class MultiHeadAttention(nn.Module):
    """What self-attention and cross-attention share: everything after their input projections."""

    out: nn.Linear
    config: PreTrainedConfig | None = None  # the model sets this, so that its `attn_implementation` applies
    is_causal = False  # registered attention functions read this; they get any causal mask as a tensor

    def __init__(self, num_heads: int, dropout: float) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.dropout = dropout

    def _split_heads(self, tokens: Tensor) -> Tensor:
        return tokens.unflatten(-1, (self.num_heads, -1)).transpose(1, 2)  # (batch, heads, tokens, head width)

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, explicit: bool
    ) -> tuple[Tensor, Tensor | None]:
        dropout = self.dropout if self.training else 0.0
        if self.config is not None and has_custom_attention(self.config):
            function = ALL_ATTENTION_FUNCTIONS[self.config._attn_implementation]
            bias = _additive_mask(query, key, mask, causal)
            mixed, weights = function(self, query, key, value, bias, dropout=dropout, scaling=query.shape[-1] ** -0.5)
        else:
            mixed, weights = attend(query, key, value, mask=mask, causal=causal, dropout=dropout, explicit=explicit)
            mixed = mixed.transpose(1, 2)
        return self.out(mixed.flatten(2)), weights  # from (batch, queries, heads, head width)


class SelfAttention(MultiHeadAttention):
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
        super().__init__(num_heads, dropout)
        self.qkv = with_std(nn.Linear(width, 3 * width, bias=qkv_bias), qkv_std)
        self.out = with_std(nn.Linear(width, width, bias=out_bias), out_std)
        self.query_norm = make_qk_norm(width // num_heads)
        self.key_norm = make_qk_norm(width // num_heads)
        self.cache_index = cache_index

    def project(self, hidden: Tensor) -> list[Tensor]:
        """Queries, keys and values, each (batch, heads, tokens, head width)."""
        qkv = self.qkv
        is_plain_layer = type(qkv) is nn.Linear and not qkv._forward_hooks and not qkv._forward_pre_hooks
        if torch.jit.is_tracing() and is_plain_layer:
            # Three products: PyTorch splits one product for free, but OpenVINO would copy it.
            biases = [None] * 3 if qkv.bias is None else qkv.bias.chunk(3)
            parts = [F.linear(hidden, weight, bias) for weight, bias in zip(qkv.weight.chunk(3), biases, strict=True)]
        else:
            parts = qkv(hidden).chunk(3, dim=-1)
        return [self._split_heads(part) for part in parts]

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
        query = self.query_norm(query).to(value.dtype)
        key = self.key_norm(key).to(value.dtype)
        if angles is not None:
            query = rotate(query, angles[:, None])
            key = rotate(key, angles[:, None])
        if cache is not None:
            key, value = cache.update(key, value, self.cache_index)
        if num_queries is not None:
            query = query[:, :, :num_queries]
            mask = None if mask is None else mask[..., :num_queries, :]
        return self._attend(query, key, value, mask, causal, explicit)


class Attention(MultiHeadAttention):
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
        super().__init__(num_heads, dropout)
        self.query = with_std(nn.Linear(width, width, bias=bias), std)
        self.key = with_std(nn.Linear(width, width, bias=bias), std)
        self.value = with_std(nn.Linear(width, width, bias=bias), std)
        self.out = with_std(nn.Linear(width, width, bias=out_bias), std)

    def forward(
        self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None, explicit: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        query = self._split_heads(self.query(queries))
        key = self._split_heads(self.key(keys))
        value = self._split_heads(self.value(values))
        return self._attend(query, key, value, mask, causal=False, explicit=explicit)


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
                # Checkpointing saves a wide tensor, and recomputes only the activation: `fc2` needs just its inputs.
                return checkpoint(lambda x: self.fc2(F.silu(x)), inner, use_reentrant=False) / _QUICK_GELU_SLOPE
            return self.fc2(F.silu(inner)) / _QUICK_GELU_SLOPE
        return self.fc2(self.activation(self.fc1(hidden)))


class GatedMLP(MLP):
    """A gated MLP, such as SwiGLU: the first half of `fc1`'s outputs is activated, and gates the second."""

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
        hidden = hidden[:, :num_queries] + self.drop_path(self.scale1(self.dropout(attended)))
        return self.feed_forward(hidden), weights

    def feed_forward(self, hidden: Tensor) -> Tensor:
        return hidden + self.drop_path(self.scale2(self.dropout(self.mlp(self.norm2(hidden)))))


def select_hidden_states(hidden_states: Sequence[Tensor] | None, selection: Any) -> tuple[Any, ...] | None:
    """Apply `output_hidden_states`: a flag, or the indices to keep, in which case the other entries are None."""
    if hidden_states is None or selection is None or selection is False:
        return None
    if selection is True:
        return tuple(hidden_states)
    indices = [selection] if isinstance(selection, int) else selection
    selected = {index + len(hidden_states) if index < 0 else index for index in indices}
    return tuple(state if index in selected else None for index, state in enumerate(hidden_states))


class BlockRunner:
    """Runs a model's blocks for one call, and keeps the hidden states and attention weights that the call asks for."""

    def __init__(
        self,
        config: PreTrainedConfig | None = None,
        output_hidden_states: Any = None,
        output_attentions: bool | None = None,
    ) -> None:
        if config is not None and output_hidden_states is None:
            output_hidden_states = config.output_hidden_states
        if config is not None and output_attentions is None:
            output_attentions = config.output_attentions
        keeps_hidden_states = output_hidden_states is not None and output_hidden_states is not False
        # Whether every block must run as it is, on every token.
        self.runs_in_full = keeps_hidden_states or bool(output_attentions) or has_custom_attention(config)
        # The fused kernel returns no weights.
        self.explicit = bool(output_attentions) or getattr(config, "_attn_implementation", None) == "eager"
        self.selection = output_hidden_states
        self.all_hidden_states: list[Tensor] | None = [] if keeps_hidden_states else None
        self.attentions: tuple[Tensor, ...] | None = () if output_attentions else None

    @property
    def hidden_states(self) -> tuple[Any, ...] | None:
        """The input of the first block, and then each block's output."""
        return select_hidden_states(self.all_hidden_states, self.selection)

    def keep(self, hidden: Tensor, weights: Tensor | None = None) -> None:
        if self.all_hidden_states is not None:
            self.all_hidden_states.append(hidden)
        if self.attentions is not None and weights is not None:
            self.attentions += (weights,)

    def __call__(self, blocks: Any, hidden: Tensor, num_needed: int | None = None, **options: Any) -> Tensor:
        """Where a head reads only the first `num_needed` tokens, the last block leaves the others out."""
        if not self.all_hidden_states:
            self.keep(hidden)
        for number, block in enumerate(blocks, start=1):
            num_queries = num_needed if number == len(blocks) and not self.runs_in_full else None
            hidden, weights = block(hidden, num_queries=num_queries, explicit=self.explicit, **options)
            self.keep(hidden, weights)
        return hidden

    def output(self, tokens: Tensor, pooled: Tensor | None) -> BaseModelOutputWithPooling:
        return BaseModelOutputWithPooling(
            last_hidden_state=tokens, pooler_output=pooled, hidden_states=self.hidden_states, attentions=self.attentions
        )


def run_blocks(blocks: Any, hidden: Tensor, num_needed: int | None = None, **options: Any) -> Tensor:
    return BlockRunner()(blocks, hidden, num_needed, **options)
