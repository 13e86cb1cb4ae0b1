"""The stages that TransGAN's generator and discriminator are made of."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import initialization

from .embeddings import grid_to_tokens, sine_positions, tokens_to_grid
from .layers import MLP, Block, BlockRunner, SelfAttention, with_std
from .transgan_config import StageShape, TransGANConfig


def make_norm(config: TransGANConfig, width: int) -> nn.Module:
    return nn.RMSNorm(width, 1e-8, elementwise_affine=False) if config.pixel_norm else nn.LayerNorm(width)


class GridAttention(SelfAttention):
    """Attention with a relative position bias, over `side` by `side` tokens. If `side` is None, it has no bias."""

    def __init__(self, width: int, num_heads: int, side: int | None, is_noisy: bool) -> None:
        super().__init__(width, num_heads, qkv_bias=False)
        self.side = side
        self.offsets = with_std(nn.Embedding((2 * side - 1) ** 2, num_heads), 0.02) if side else None
        self.noise_strength = nn.Parameter(torch.empty(1)) if is_noisy else None

    def initialize(self) -> None:
        if self.noise_strength is not None:
            initialization.zeros_(self.noise_strength)

    def position_bias(self) -> Tensor | None:
        if self.offsets is None or self.side is None:
            return None
        steps = torch.arange(self.side, device=self.offsets.weight.device)
        places = torch.stack(torch.meshgrid(steps, steps, indexing="ij"), -1).flatten(0, 1)
        rows, columns = (places[:, None] - places + self.side - 1).unbind(-1)  # query minus key
        return self.offsets(rows * (2 * self.side - 1) + columns).permute(2, 0, 1)  # (heads, queries, keys)

    def forward(self, hidden: Tensor, *args: Any, **options: Any) -> tuple[Tensor, Tensor | None]:
        if self.training and self.noise_strength is not None:
            hidden = hidden + self.noise_strength * torch.randn_like(hidden[..., :1])
        return super().forward(hidden, self.position_bias(), **options)


def grid_block(config: TransGANConfig, width: int, side: int | None, is_noisy: bool) -> Block:
    attention = GridAttention(width, config.num_attention_heads, side, is_noisy)
    return Block(attention, MLP(width, 4 * width, "gelu"), partial(make_norm, config, width))


class GridStage(nn.Module):
    """Adds positions to a grid, then runs blocks inside each of its windows."""

    def __init__(self, config: TransGANConfig, shape: StageShape, is_discriminator: bool) -> None:
        super().__init__()
        self.positions = nn.Parameter(torch.empty(1, shape.side**2, shape.width))
        self.blocks = nn.ModuleList(
            grid_block(config, shape.width, shape.window, is_noisy=is_discriminator) for _ in range(shape.depth)
        )
        self.side = shape.side
        self.window = shape.window
        self.is_discriminator = is_discriminator

    def initialize(self) -> None:
        # With faint positions, a short run's discriminator sees a bag of patches. Strong ones would show in images.
        table = sine_positions(self.side, self.side, self.positions.shape[-1])[None]
        initialization.copy_(self.positions, table if self.is_discriminator else 0.02 * table)

    def forward(self, grid: Tensor, explicit: bool = False, run: BlockRunner | None = None) -> Tensor:
        """`run` keeps each block's output and attention weights, with a row for each window."""
        across = self.side // self.window  # windows
        width = grid.shape[1]
        hidden = grid_to_tokens(grid) + self.positions
        hidden = hidden.reshape(-1, across, self.window, across, self.window, width)
        hidden = hidden.transpose(2, 3).reshape(-1, self.window**2, width)  # (batch * windows, tokens, width)
        for block in self.blocks:
            hidden, weights = block(hidden, explicit=explicit)
            if run is not None:
                run.keep(hidden, weights)
        hidden = hidden.reshape(-1, across, across, self.window, self.window, width).transpose(2, 3)
        return tokens_to_grid(hidden.reshape(-1, self.side**2, width), (self.side, self.side))
