"""The degradations that a restoration model learns to undo. Images are (channels, height, width), from 0 to 1."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ..models.ipt_config import Restoration


def as_saved(image: Tensor) -> Tensor:
    """Clipped and rounded as an 8-bit file would be."""
    return (image.clamp(0, 1) * 255).round() / 255


def bicubic(image: Tensor, factor: float) -> Tensor:
    """Antialiasing gives PyTorch the bicubic kernel of Pillow and MATLAB, which published scores use."""
    size = [round(side * factor) for side in image.shape[-2:]]
    return as_saved(F.interpolate(image[None], size, mode="bicubic", antialias=True)[0])


def degraded(clean: Tensor, restoration: Restoration) -> Tensor:
    """The sides of `clean` must be multiples of the restoration's scale."""
    if restoration.scale > 1:
        return bicubic(clean, 1 / restoration.scale)
    return as_saved(clean + restoration.noise / 255 * torch.randn_like(clean))
