"""Differentiable augmentation (Zhao et al., 2020): gradients reach the generator through it."""

import torch
from torch import Tensor
from torch.nn import functional as F

_FURTHEST_SHIFT = 0.2
_CUTOUT_CHANCE = 0.3


def _shifted(images: Tensor) -> Tensor:
    side = images.shape[-1]
    reach = round(_FURTHEST_SHIFT * side)
    starts = torch.randint(2 * reach + 1, (2, len(images), 1), device=images.device)
    rows, columns = starts + torch.arange(side, device=images.device)  # each (batch, side)
    padded = F.pad(images, [reach] * 4)
    return padded.take_along_dim(rows[:, None, :, None], 2).take_along_dim(columns[:, None, None, :], 3)


def _cut_out(images: Tensor) -> Tensor:
    side = images.shape[-1]
    starts = torch.randint(side, (2, len(images), 1), device=images.device) - side // 4
    offsets = torch.arange(side, device=images.device) - starts
    rows, columns = (offsets >= 0) & (offsets < side // 2)
    return images.masked_fill(rows[:, None, :, None] & columns[:, None, None, :], 0)


def _recolored(images: Tensor) -> Tensor:
    brightness, saturation, contrast = torch.rand(3, len(images), 1, 1, 1, device=images.device).to(images.dtype)
    images = images + brightness - 0.5
    images = torch.lerp(images.mean(1, keepdim=True), images, 2 * saturation)
    return torch.lerp(images.mean((1, 2, 3), keepdim=True), images, contrast + 0.5)


def augmented(images: Tensor) -> Tensor:
    """Square images from -1 to 1, each changed at random."""
    images = _shifted(images)
    return _recolored(_cut_out(images) if torch.rand(()) < _CUTOUT_CHANCE else images)
