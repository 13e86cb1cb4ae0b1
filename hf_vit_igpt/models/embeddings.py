"""From pixels to tokens: what the families that read `pixel_values` share."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import initialization

from .base_config import VisionConfig, height_and_width
from .errors import InputError

Grid = tuple[int, int]  # rows and columns of patches


def grid_to_tokens(grid: Tensor) -> Tensor:
    """From (batch, width, rows, columns) to (batch, rows * columns, width)."""
    return grid.flatten(2).transpose(1, 2)  # not `.mT`, which OpenVINO cannot convert


def tokens_to_grid(tokens: Tensor, grid: Grid) -> Tensor:
    """From (batch, rows * columns, width) to (batch, width, rows, columns)."""
    return tokens.transpose(1, 2).unflatten(-1, grid)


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


def init_with_sines(positions: Tensor, grid: Grid) -> None:
    """Initialise a learned position table with sines, so that a short run need not discover the grid."""
    table = sine_positions(*grid, positions.shape[-1])
    num_prefix_tokens = positions.shape[1] - len(table)
    initialization.copy_(positions, F.pad(table, (0, 0, num_prefix_tokens, 0))[None])


class ConvStem(nn.Module):
    """A model's first layer: the convolution `patchify`."""

    def __init__(self, config: VisionConfig, patchify: nn.Conv2d) -> None:
        super().__init__()
        self.config = config
        self.patchify = patchify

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
        self.patchify.in_channels = num_channels
        self.config.num_channels = num_channels


def resize_positions(table: Tensor, old: Grid, new: Grid, mode: str = "bicubic", antialias: bool = False) -> Tensor:
    """Interpolate a (1, tokens, width) table. Its last rows are the patches'; any before them stay as they are."""
    if old == new:
        return table
    first = table.shape[1] - math.prod(old)
    grid = F.interpolate(tokens_to_grid(table[:, first:], old).float(), new, mode=mode, antialias=antialias)
    return torch.cat([table[:, :first], grid_to_tokens(grid).to(table.dtype)], dim=1)


class GridEmbeddings(ConvStem):
    """Patch embeddings with a class token, and a learned position for it and for each patch."""

    def __init__(
        self, config: VisionConfig, patchify: nn.Conv2d, has_class: bool = True, has_table: bool = True
    ) -> None:
        super().__init__(config, patchify)
        width = config.hidden_size
        num_rows = int(has_class) + math.prod(self.native_grid)
        self.class_token: Any = nn.Parameter(torch.empty(1, 1, width)) if has_class else None
        self.positions: Any = nn.Parameter(torch.empty(1, num_rows, width)) if has_table else None  # class token first
        self.dropout = nn.Dropout(config.hidden_dropout_prob)

    @property
    def native_grid(self) -> Grid:
        return self.config.patch_grid(*height_and_width(self.config.image_size))

    def initialize(self) -> None:
        if self.class_token is not None:
            initialization.normal_(self.class_token, std=0.02)
        if self.positions is not None:
            init_with_sines(self.positions, self.native_grid)

    def positions_for(self, grid: Grid) -> Tensor:
        mode = getattr(self.config, "position_interpolation", "bicubic")
        return resize_positions(self.positions, self.native_grid, grid, mode, self.config.antialias_positions)

    @torch.no_grad()
    def set_grid(self, grid: Grid) -> None:
        """Resize the position table. Call this while the config still has the old image size."""
        if self.positions is not None:
            self.positions = nn.Parameter(self.positions_for(grid))

    def set_image_size(self, image_size: int | list[int]) -> None:
        self.set_grid(self.config.patch_grid(*height_and_width(image_size)))
        self.config.image_size = image_size
