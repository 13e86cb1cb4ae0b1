"""Differentiable augmentation (Zhao et al., 2020): gradients reach the generator through it."""

import torch
from torch import Tensor
from torch.nn import functional as F

_MAX_SHIFT = 0.2
_CUTOUT_PROBABILITY = 0.3


def _translate(images: Tensor) -> Tensor:
    side = images.shape[-1]
    reach = round(_MAX_SHIFT * side)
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


def _jitter_colors(images: Tensor) -> Tensor:
    brightness, saturation, contrast = torch.rand(3, len(images), 1, 1, 1, device=images.device).to(images.dtype)
    images = images + brightness - 0.5
    images = torch.lerp(images.mean(1, keepdim=True), images, 2 * saturation)
    return torch.lerp(images.mean((1, 2, 3), keepdim=True), images, contrast + 0.5)


def augment(images: Tensor) -> Tensor:
    """Translate, cut out and colour-jitter square images with values from -1 to 1, each at random."""
    images = _translate(images)
    if torch.rand(()) < _CUTOUT_PROBABILITY:
        images = _cut_out(images)
    return _jitter_colors(images)
