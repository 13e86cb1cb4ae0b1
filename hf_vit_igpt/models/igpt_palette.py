"""Learning a palette, and mapping pixels to it."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from .errors import InputError

MAX_SAMPLED_PIXELS = 200_000
_DISTANCES_PER_CHUNK = 1 << 16  # 512 kB, which stays in the CPU's cache
_OPAQUE = 255
_MAX_INSPECTED_SIDE = 128  # a larger image is judged by a grid of its pixels
_MAX_PIXEL_ART_COLORS = 128
_MAX_PIXEL_ART_GREYS = 16


def distinct_colors(image: Tensor) -> np.ndarray:
    """The colours of an RGBA image of bytes, (4, height, width), each as one 32-bit number."""
    return np.unique(image.flatten(1).T.contiguous().numpy().view(np.uint32))


def is_pixel_art(image: Tensor) -> bool:
    """Whether an RGBA image of bytes has so few colours that blending neighbouring pixels would add foreign ones."""
    stride = max(1, max(image.shape) // _MAX_INSPECTED_SIDE)
    colors = distinct_colors(image[:, ::stride, ::stride]).view(np.uint8).reshape(-1, 4)
    is_grey = (colors[:, :3] == colors[:, :1]).all()
    limit = _MAX_PIXEL_ART_GREYS if is_grey else _MAX_PIXEL_ART_COLORS
    return len(colors) <= min(limit, image[0].numel() / 4)


def channels_in_use(colors: np.ndarray) -> int:
    """For RGBA rows: 4 if any is not opaque, 1 if all are grey, and else 3."""
    if (colors[:, 3] < _OPAQUE).any():
        return 4
    return 1 if (colors[:, :3] == colors[:, :1]).all() else 3


class ColorCounter:
    """The distinct colours of RGBA images, for as long as they are no more than `limit`."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._packed = np.empty(0, np.uint32)

    @property
    def is_over_limit(self) -> bool:
        return len(self._packed) > self.limit

    @property
    def colors(self) -> np.ndarray:
        return self._packed.view(np.uint8).reshape(-1, 4)

    def add(self, image: Tensor) -> Tensor:
        """Returns the image, so that `map` can count a stream on its way elsewhere."""
        if not self.is_over_limit:
            self._packed = np.union1d(self._packed, distinct_colors(image))
        return image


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
    """A palette for RGBA pixels, dark to bright, without the channels that they do not use.

    Pixels with no more than `num_colors` colours give just those. Others give k-means centres.
    """
    if num_colors < 1:
        raise InputError(f"num_colors={num_colors} must be at least 1")
    num_channels = channels_in_use(pixels)
    colors, counts = np.unique(pixels[:, :num_channels].astype(float), axis=0, return_counts=True)
    if len(colors) > num_colors:
        cluster = _cluster_by_opacity if num_channels == 4 else _cluster
        colors = cluster(colors, counts, num_colors, seed)
    return colors[np.argsort(colors.sum(1), kind="stable")]


def _cluster(colors: np.ndarray, counts: np.ndarray, num_centres: int, seed: int) -> np.ndarray:
    try:  # guarded, so that saved models load where scikit-learn is absent
        from sklearn.cluster import KMeans
    except ImportError as error:
        raise ImportError("fitting a palette needs scikit-learn") from error
    if len(colors) <= num_centres:
        return colors
    kmeans = KMeans(num_centres, n_init=1, random_state=seed).fit(colors, sample_weight=counts)
    # Whole values make decoding and encoding exact inverses.
    return np.unique(kmeans.cluster_centers_.round(), axis=0)


def _cluster_by_opacity(colors: np.ndarray, counts: np.ndarray, num_centres: int, seed: int) -> np.ndarray:
    """Transparent, translucent and opaque colours are clustered apart. A shared centre would be none of the three."""
    opacity = colors[:, 3]
    kinds = [opacity == 0, (opacity > 0) & (opacity < _OPAQUE), opacity == _OPAQUE]
    # The kinds with few colours come first, and leave what they do not need of their share to the others.
    kinds = sorted((kind for kind in kinds if kind.any()), key=np.count_nonzero)
    if len(kinds) > num_centres:
        return _cluster(colors, counts, num_centres, seed)
    centres = np.empty((0, 4))
    for index, kind in enumerate(kinds):
        later_kinds = kinds[index + 1 :]
        num_pixels = counts[kind].sum()
        fraction = num_pixels / (num_pixels + sum(counts[later].sum() for later in later_kinds))
        num_left = num_centres - len(centres)
        share = int(np.clip(round(fraction * num_left), 1, num_left - len(later_kinds)))
        centres = np.concatenate([centres, _cluster(colors[kind], counts[kind], share, seed)])
    return centres


def nearest_colors(pixels: Tensor, palette: Tensor) -> Tensor:
    """For (pixels, channels), the index of the nearest palette row; of two equally near, the first."""
    # In float32 the expanded square loses the digits that decide near ties.
    palette = palette.double()
    terms = torch.cat([-2 * palette.T, palette.square().sum(1)[None]])  # (channels + 1, colours)
    chunks = F.pad(pixels, (0, 1), value=1).double().split(max(1, _DISTANCES_PER_CHUNK // len(palette)))
    # NumPy's argmin is vectorised, and PyTorch's is not.
    return torch.from_numpy(np.concatenate([(chunk @ terms).numpy().argmin(1) for chunk in chunks]))
