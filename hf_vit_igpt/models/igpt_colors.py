"""A full-colour iGPT's ids. Each holds a pixel's 8-bit channels, the first in the highest byte, as in 0xRRGGBB."""

import torch
from torch import Tensor

MAX_LEVEL = 255


def pack_colors(levels: Tensor, dim: int) -> Tensor:
    """Join the channels along `dim` into ids."""
    first, *others = levels.long().unbind(dim)
    ids = first
    for channel in others:
        ids = (ids << 8) | channel
    return ids


def unpack_colors(ids: Tensor, num_channels: int, dim: int) -> Tensor:
    """The inverse of `pack_colors`, as floats from 0 to 255."""
    shifts = [8 * index for index in reversed(range(num_channels))]
    return torch.stack([((ids >> shift) & MAX_LEVEL).float() for shift in shifts], dim)


def decorrelate(values: Tensor) -> Tensor:
    """From (batch, channels, ...) to red, green minus red, and blue minus green. Grey and opacity stay as they are."""
    if values.shape[1] == 1:
        return values
    return torch.cat([values[:, :1], values[:, 1:3] - values[:, :2], values[:, 3:]], dim=1)


def recorrelate(values: Tensor) -> Tensor:
    """The inverse of `decorrelate`."""
    return torch.cat([values[:, :3].cumsum(1), values[:, 3:]], dim=1)
