"""Learning a palette, and mapping pixels to it."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from .errors import InputError

MAX_SAMPLED_PIXELS = 200_000
_DISTANCES_PER_CHUNK = 1 << 16  # 512 kB, which stays in the CPU's cache


def sample_pixels(images: Iterable[Tensor], seed: int, limit: int = MAX_SAMPLED_PIXELS) -> np.ndarray:
    """A uniform sample of at most `limit` pixels, as (pixels, channels), holding about twice that many at a time."""
    random = np.random.default_rng(seed)
    parts: list[np.ndarray] = []  # each row is a random key, then a colour; the lowest keys stay

    def keep_lowest_keys() -> np.ndarray:
        rows = np.concatenate(parts)
        return rows[np.argsort(rows[:, 0])[:limit]]

    num_held = 0
    for image in images:
        colors = image.flatten(1).T.numpy()
        parts.append(np.column_stack([random.random(len(colors)), colors]))
        num_held += len(colors)
        if num_held > 2 * limit:
            parts = [keep_lowest_keys()]
            num_held = limit
    if not parts:
        raise InputError("a palette needs at least one image")
    return keep_lowest_keys()[:, 1:]


def fit_palette(pixels: np.ndarray, num_colors: int, seed: int) -> np.ndarray:
    """k-means centres as whole 0-255 values, dark to bright. Pixels with fewer colours give just those."""
    try:  # guarded, so that saved models load where scikit-learn is absent
        from sklearn.cluster import KMeans
    except ImportError as error:
        raise ImportError("fitting a palette needs scikit-learn") from error
    if num_colors < 1:
        raise InputError(f"num_colors={num_colors} must be at least 1")
    colors, counts = np.unique(pixels, axis=0, return_counts=True)
    if len(colors) > num_colors:
        kmeans = KMeans(num_colors, n_init=1, random_state=seed).fit(colors, sample_weight=counts)
        # Whole values make decoding and encoding exact inverses.
        colors = np.unique(kmeans.cluster_centers_.round(), axis=0)
    return colors[np.argsort(colors.sum(1), kind="stable")]


def nearest_colors(pixels: Tensor, palette: Tensor) -> Tensor:
    """For (pixels, channels), the index of the nearest palette row; of two equally near, the first."""
    # In float32 the expanded square loses the digits that decide near ties.
    palette = palette.double()
    terms = torch.cat([-2 * palette.T, palette.square().sum(1)[None]])  # (channels + 1, colours)
    chunks = F.pad(pixels, (0, 1), value=1).double().split(max(1, _DISTANCES_PER_CHUNK // len(palette)))
    # NumPy's argmin is vectorised, and PyTorch's is not.
    return torch.from_numpy(np.concatenate([(chunk @ terms).numpy().argmin(1) for chunk in chunks]))
