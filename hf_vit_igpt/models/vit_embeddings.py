"""The ViT's tokens: patches, positions, and the class and register tokens."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import initialization

from .embeddings import GridEmbeddings, check_pixel_values, grid_to_tokens
from .errors import InputError
from .layers import with_std
from .vit_config import ViTLayersConfig


class PatchEmbeddings(GridEmbeddings):
    """`kept`, (batch, count), holds the indices of the patches that become tokens. Without it, all do."""

    def __init__(self, config: ViTLayersConfig, stride: int | None = None, use_mask_token: bool = False) -> None:
        width = config.hidden_size
        patch_size = config.patch_size
        patchify = nn.Conv2d(config.num_channels, width, patch_size, stride or patch_size, bias=config.patch_bias)
        patchify = with_std(patchify, (config.num_channels * patch_size**2) ** -0.5)
        super().__init__(config, patchify, config.class_token, has_table=config.rotary_base is None)
        num_registers = config.num_register_tokens
        self.register_tokens = nn.Parameter(torch.empty(1, num_registers, width)) if num_registers else None
        self.mask_token = nn.Parameter(torch.empty(1, 1, width)) if use_mask_token else None
        self.norm = nn.LayerNorm(width, config.layer_norm_eps) if config.embedding_norm else nn.Identity()

    def initialize(self) -> None:
        super().initialize()
        if self.register_tokens is not None:
            initialization.normal_(self.register_tokens, std=0.02)
        if self.mask_token is not None:
            initialization.zeros_(self.mask_token)

    def forward(
        self, pixel_values: Tensor, kept: Tensor | None = None, bool_masked_pos: Tensor | None = None
    ) -> Tensor:
        check_pixel_values(pixel_values, self.config.num_channels)
        grid = self.config.patch_grid(*pixel_values.shape[-2:])
        dtype = self.patchify.weight.dtype
        patches = grid_to_tokens(self.patchify(pixel_values.to(dtype)))  # (batch, patches, width)
        if bool_masked_pos is not None:
            if self.mask_token is None:
                raise InputError(
                    "bool_masked_pos needs a mask token: make or load PatchViTModel with use_mask_token=True"
                )
            patches = torch.where(bool_masked_pos.bool()[..., None], self.mask_token, patches)
        class_token = self.class_token
        if self.positions is not None:
            positions = self.positions_for(grid)
            patches = patches + positions[:, -math.prod(grid) :]
            if class_token is not None:
                class_token = class_token + positions[:, :1]
        if kept is not None:
            patches = patches.gather(1, kept[..., None].expand(-1, -1, patches.shape[-1]))
        prefix = [tokens for tokens in (class_token, self.register_tokens) if tokens is not None]
        prefix = [tokens.expand(patches.shape[0], -1, -1) for tokens in prefix]
        tokens = torch.cat([*prefix, patches], dim=1)
        # Under autocast the residual stream still has the weights' precision.
        return self.dropout(self.norm(tokens.to(dtype)))

    def block_options(self, pixel_values: Tensor, kept: Tensor | None = None) -> dict[str, Any]:
        """The keyword arguments of the blocks: with DINOv3's rotary positions, each token's angles."""
        if self.config.rotary_base is None:
            return {}
        return self.block_options_for_grid(self.config.patch_grid(*pixel_values.shape[-2:]), pixel_values.device, kept)

    def block_options_for_grid(
        self, grid: tuple[int, int], device: torch.device, kept: Tensor | None = None
    ) -> dict[str, Any]:
        config = self.config
        if config.rotary_base is None:
            return {}
        num_rows, num_columns = grid
        # Each patch's centre, from -1 to 1.
        rows = (torch.arange(num_rows, device=device) + 0.5) * 2 / num_rows - 1
        columns = (torch.arange(num_columns, device=device) + 0.5) * 2 / num_columns - 1
        centres = torch.stack(torch.meshgrid(rows, columns, indexing="ij"), dim=-1).flatten(0, 1)  # (patches, 2)
        num_frequencies = config.hidden_size // config.num_attention_heads // 4
        exponents = torch.arange(num_frequencies, device=device) / num_frequencies
        frequencies = 2 * math.pi * config.rotary_base**-exponents
        angles = (centres[..., None] * frequencies).flatten(1)  # (patches, head width / 2)
        angles = angles[None] if kept is None else angles[kept]
        return {"angles": F.pad(angles, (0, 0, config.num_prefix_tokens, 0))}  # the prefix tokens do not rotate
