"""From pixels to tokens: what the families that read `pixel_values` share."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import initialization

from .base_config import VisionConfig, height_and_width
from .errors import InputError


def check_pixel_values(pixel_values: Tensor, num_channels: int) -> None:
    if pixel_values.ndim != 4 or pixel_values.shape[1] != num_channels:
        expected = f"(batch, {num_channels}, height, width)"
        raise InputError(f"pixel_values must have shape {expected}, not {tuple(pixel_values.shape)}")
    if not pixel_values.is_floating_point():
        raise InputError(f"pixel_values are {pixel_values.dtype}; pass images through the image processor first")


def sine_positions(rows: int, columns: int, width: int) -> Tensor:
    """A (rows * columns, width) table in which near patches have near vectors."""
    frequencies = 100.0 ** -torch.linspace(0, 1, math.ceil(width / 4))
    coordinates = torch.cartesian_prod(torch.arange(rows), torch.arange(columns))  # (patches, 2)
    angles = (coordinates[:, None, :] * frequencies[:, None]).flatten(1)
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)[:, :width]


class PixelReader(nn.Module):
    """A model's first layer: the convolution `patchify`."""

    def __init__(self, config: VisionConfig, patchify: nn.Conv2d) -> None:
        super().__init__()
        self.config, self.patchify = config, patchify

    @torch.no_grad()
    def set_num_channels(self, num_channels: int) -> None:
        """Reuse the filters for other channels, so that a grey image gives the same tokens as before."""
        old = self.patchify.weight  # (width, channels, patch, patch)
        if num_channels == old.shape[1]:
            return
        if num_channels < old.shape[1]:
            new = old.sum(1, keepdim=True).repeat(1, num_channels, 1, 1) / num_channels
        else:
            sources = torch.arange(num_channels, device=old.device) % old.shape[1]
            new = old[:, sources] / sources.bincount()[sources, None, None]
        self.patchify.weight = nn.Parameter(new)
        self.patchify.in_channels = self.config.num_channels = num_channels


class GridEmbeddings(PixelReader):
    """With a class token, and a learned position for it and for each patch."""

    def __init__(self, config: VisionConfig, patchify: nn.Conv2d) -> None:
        super().__init__(config, patchify)
        width = config.hidden_size
        self.class_token = nn.Parameter(torch.empty(1, 1, width))
        self.positions = nn.Parameter(torch.empty(1, 1 + math.prod(self.native_grid), width))  # class token first
        self.dropout = nn.Dropout(config.hidden_dropout_prob)

    @property
    def native_grid(self) -> tuple[int, int]:
        return self.config.patch_grid(*height_and_width(self.config.image_size))

    def initialize(self) -> None:
        initialization.normal_(self.class_token, std=0.02)
        # The table is learned, but starting it from sines spares a short run from discovering the grid.
        table = sine_positions(*self.native_grid, self.config.hidden_size)
        initialization.copy_(self.positions, F.pad(table, (0, 0, 1, 0))[None])

    def positions_for(self, grid: tuple[int, int]) -> Tensor:
        """The position table for a grid of patches, (1, 1 + rows * columns, width)."""
        if grid == self.native_grid:
            return self.positions
        table = self.positions[:, 1:].mT.unflatten(-1, self.native_grid)  # (1, width, rows, columns)
        table = F.interpolate(table.float(), grid, mode="bicubic", antialias=self.config.antialias_positions)
        return torch.cat([self.positions[:, :1], table.flatten(2).mT.to(self.positions.dtype)], dim=1)

    @torch.no_grad()
    def set_image_size(self, image_size: int | list[int]) -> None:
        self.positions = nn.Parameter(self.positions_for(self.config.patch_grid(*height_and_width(image_size))))
        self.config.image_size = image_size
