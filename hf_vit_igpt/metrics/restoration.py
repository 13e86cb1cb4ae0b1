"""PSNR and SSIM, by scikit-image."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from datasets import List, Value
from skimage.color import rgb2ycbcr
from skimage.metrics import structural_similarity
from torch import Tensor

from ..models.errors import InputError
from ..models.ipt_config import Restoration
from .base import LocalMetric

_SSIM_WINDOW = 11
_MAX_PSNR = 100.0  # one perfect image would otherwise make the mean infinite


def psnr_and_ssim(image: Tensor, clean: Tensor, restoration: Restoration) -> list[float]:
    """As in the literature: denoising on RGB, and the rest on luma, with super-resolution's border left out."""
    border = restoration.scale if restoration.scale > 1 else 0
    if min(clean.shape[-2:]) < _SSIM_WINDOW + 2 * border:
        raise InputError(
            f"scoring {restoration.name} needs images of {_SSIM_WINDOW + 2 * border} pixels a side or more"
        )
    height, width = clean.shape[-2:]
    pair = [each[:, border : height - border, border : width - border].cpu().numpy() for each in (image, clean)]
    if len(clean) == 3 and not restoration.noise:
        pair = [rgb2ycbcr(each, channel_axis=0)[:1] / 255 for each in pair]
    error = max(np.square(pair[0] - pair[1]).mean(dtype=np.float64), 10 ** (-_MAX_PSNR / 10))
    ssim = structural_similarity(
        *pair, data_range=1, channel_axis=0, gaussian_weights=True, use_sample_covariance=False
    )
    return [float(-10 * np.log10(error)), float(ssim)]


class RestorationScores(LocalMetric):
    """Means over images. A row has the PSNR and SSIM of each restoration in turn: the model's, and its input's."""

    inputs = {"predictions": List(Value("float64")), "references": List(Value("float64"))}

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__()
        self.names = names

    def _compute(self, predictions: Any, references: Any) -> dict[str, float]:
        columns = {}
        for prefix, rows in (("", predictions), ("input_", references)):
            means = np.mean(rows, axis=0).reshape(-1, 2)  # (restorations, PSNR and SSIM)
            columns[f"{prefix}psnr"] = means[:, 0]
            columns[f"{prefix}ssim"] = means[:, 1]
        scores = {key: float(values.mean()) for key, values in columns.items()}
        for index, name in enumerate(self.names):
            scores |= {f"{key}/{name}": float(values[index]) for key, values in columns.items()}
        return scores


class MaskedError(LocalMetric):
    """The mean of each image's squared error on its hidden patches (predictions), by its weight (references)."""

    inputs = {"predictions": Value("float64"), "references": Value("float64")}

    def _compute(self, predictions: Any, references: Any) -> dict[str, float]:
        return {"masked_mse": float(np.average(predictions, weights=references))}
