"""From the patches' scores to a heat map of an image."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from ...plots.anomalies import tint_anomalies


def resize_heatmap(patch_scores: Tensor, size: Sequence[int]) -> Tensor:
    """From (rows, columns) to (height, width)."""
    return F.interpolate(patch_scores[None, None].float(), tuple(size), mode="bilinear")[0, 0]


def draw_heatmap(image: Image.Image, patch_scores: np.ndarray) -> Image.Image:
    """`patch_scores` are in units of the threshold."""
    heatmap = resize_heatmap(torch.from_numpy(patch_scores), (image.height, image.width))
    return tint_anomalies(image, heatmap.numpy())
