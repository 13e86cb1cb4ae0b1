"""The ViT's tokens: patches, positions, and the class and register tokens."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import initialization

from .embeddings import GridEmbeddings, check_pixel_values
from .layers import with_std
from .vit_config import ViTLayersConfig


class PatchEmbeddings(GridEmbeddings):
    """`kept`, (batch, count), numbers the patches that become tokens. Without it, all do."""

    def __init__(self, config: ViTLayersConfig, stride: int | None = None) -> None:
        width, patch = config.hidden_size, config.patch_size
        patchify = nn.Conv2d(config.num_channels, width, patch, stride or patch, bias=config.patch_bias)
        patchify = with_std(patchify, (config.num_channels * patch**2) ** -0.5)
        super().__init__(config, patchify, config.class_token, has_table=config.rotary_base is None)
        registers = config.num_register_tokens
        self.register_tokens = nn.Parameter(torch.empty(1, registers, width)) if registers else None
        self.norm = nn.LayerNorm(width, config.layer_norm_eps) if config.embedding_norm else nn.Identity()

    def initialize(self) -> None:
        super().initialize()
        if self.register_tokens is not None:
            initialization.normal_(self.register_tokens, std=0.02)

    def forward(self, pixel_values: Tensor, kept: Tensor | None = None) -> Tensor:
        check_pixel_values(pixel_values, self.config.num_channels)
        grid, class_token = self.config.patch_grid(*pixel_values.shape[-2:]), self.class_token
        patches = self.patchify(pixel_values.to(self.patchify.weight.dtype)).flatten(2).mT  # (batch, patches, width)
        if self.positions is not None:
            positions = self.positions_for(grid)
            patches = patches + positions[:, -math.prod(grid) :]
            class_token = None if class_token is None else class_token + positions[:, :1]
        if kept is not None:
            patches = patches.gather(1, kept[..., None].expand(-1, -1, patches.shape[-1]))
        prefix = [
            each.expand(patches.shape[0], -1, -1) for each in (class_token, self.register_tokens) if each is not None
        ]
        tokens = torch.cat([*prefix, patches], dim=1)
        # Under autocast the residual stream still has the weights' precision.
        return self.dropout(self.norm(tokens.to(self.patchify.weight.dtype)))

    def block_options(self, pixel_values: Tensor, kept: Tensor | None = None) -> dict[str, Any]:
        """What the blocks must know of the tokens: for rotary positions, their angles. The image spans two turns."""
        config, device = self.config, pixel_values.device
        if config.rotary_base is None:
            return {}
        rows, columns = (
            (torch.arange(count, device=device) + 0.5) * 2 / count - 1
            for count in config.patch_grid(*pixel_values.shape[-2:])
        )
        count = config.hidden_size // config.num_attention_heads // 4
        frequencies = 2 * math.pi * config.rotary_base ** -(torch.arange(count, device=device) / count)
        centres = torch.stack(torch.meshgrid(rows, columns, indexing="ij"), dim=-1).flatten(0, 1)  # (patches, 2)
        angles = (centres[..., None] * frequencies).flatten(1)
        return {"angles": F.pad(angles[None] if kept is None else angles[kept], (0, 0, config.num_prefix_tokens, 0))}
