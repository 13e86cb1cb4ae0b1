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


def start_from_sines(positions: Tensor, grid: Grid) -> None:
    """The table is learned, but this start spares a short run from discovering the grid."""
    table = sine_positions(*grid, positions.shape[-1])
    initialization.copy_(positions, F.pad(table, (0, 0, positions.shape[1] - len(table), 0))[None])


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


def resized_positions(table: Tensor, old: Grid, new: Grid, mode: str = "bicubic", antialias: bool = False) -> Tensor:
    """`table` is (1, tokens, width). Its last rows are the patches', and any before them stay."""
    if old == new:
        return table
    first = table.shape[1] - math.prod(old)
    grid = F.interpolate(table[:, first:].mT.unflatten(-1, old).float(), new, mode=mode, antialias=antialias)
    return torch.cat([table[:, :first], grid.flatten(2).mT.to(table.dtype)], dim=1)


class GridEmbeddings(PixelReader):
    """With a class token, and a learned position for it and for each patch."""

    def __init__(
        self, config: VisionConfig, patchify: nn.Conv2d, has_class: bool = True, has_table: bool = True
    ) -> None:
        super().__init__(config, patchify)
        width, num_rows = config.hidden_size, has_class + math.prod(self.native_grid)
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
            start_from_sines(self.positions, self.native_grid)

    def positions_for(self, grid: Grid) -> Tensor:
        mode = getattr(self.config, "position_interpolation", "bicubic")
        return resized_positions(self.positions, self.native_grid, grid, mode, self.config.antialias_positions)

    @torch.no_grad()
    def set_grid(self, grid: Grid) -> None:
        """To be called before the config changes."""
        if self.positions is not None:
            self.positions = nn.Parameter(self.positions_for(grid))

    def set_image_size(self, image_size: int | list[int]) -> None:
        self.set_grid(self.config.patch_grid(*height_and_width(image_size)))
        self.config.image_size = image_size
