"""The ViT's tokens: patches, positions, and the class and register tokens."""

import torch
from torch import Tensor, nn
from transformers import initialization

from .embeddings import GridEmbeddings, check_pixel_values
from .layers import with_std
from .vit_config import ViTLayersConfig


class PatchEmbeddings(GridEmbeddings):
    def __init__(self, config: ViTLayersConfig, stride: int | None = None) -> None:
        width, patch = config.hidden_size, config.patch_size
        patchify = nn.Conv2d(config.num_channels, width, kernel_size=patch, stride=stride or patch)
        super().__init__(config, with_std(patchify, (config.num_channels * patch**2) ** -0.5))
        registers = config.num_register_tokens
        self.register_tokens = nn.Parameter(torch.empty(1, registers, width)) if registers else None

    def initialize(self) -> None:
        super().initialize()
        if self.register_tokens is not None:
            initialization.normal_(self.register_tokens, std=0.02)

    def forward(self, pixel_values: Tensor, may_drop_patches: bool = False) -> Tensor:
        check_pixel_values(pixel_values, self.config.num_channels)
        positions = self.positions_for(self.config.patch_grid(*pixel_values.shape[-2:]))
        grid = self.patchify(pixel_values.to(self.positions.dtype))  # (batch, width, rows, columns)
        patches = grid.flatten(2).mT + positions[:, 1:]  # (batch, rows * columns, width)
        if may_drop_patches and self.training and self.config.patch_dropout:
            num_kept = max(1, round(patches.shape[1] * (1 - self.config.patch_dropout)))
            kept = torch.rand(patches.shape[:2], device=patches.device).argsort(1)[:, :num_kept]
            patches = patches.take_along_dim(kept[..., None], dim=1)
        prefix = self.class_token + positions[:, :1]
        if self.register_tokens is not None:
            prefix = torch.cat([prefix, self.register_tokens], dim=1)
        return self.dropout(torch.cat([prefix.expand(patches.shape[0], -1, -1), patches], dim=1))
