"""The degradations that a restoration model learns to undo. Images are (channels, height, width), from 0 to 1."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ..models.ipt_config import Restoration


def round_to_8_bits(image: Tensor) -> Tensor:
    """Clip and round as saving to an 8-bit file would."""
    return (image.clamp(0, 1) * 255).round() / 255


def resize_bicubic(image: Tensor, factor: float) -> Tensor:
    """Antialiasing gives PyTorch the bicubic kernel of Pillow and MATLAB, which published scores use."""
    size = [round(side * factor) for side in image.shape[-2:]]
    return round_to_8_bits(F.interpolate(image[None], size, mode="bicubic", antialias=True)[0])


def degrade(clean: Tensor, restoration: Restoration) -> Tensor:
    """The sides of `clean` must be multiples of the restoration's scale."""
    if restoration.scale > 1:
        return resize_bicubic(clean, 1 / restoration.scale)
    return round_to_8_bits(clean + restoration.noise / 255 * torch.randn_like(clean))
