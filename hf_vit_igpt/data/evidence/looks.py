"""What a file's pixels say it is: a photo, a mask, or a version of another image."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from ...models.errors import InputError
from ...models.images import open_image

PHOTO, MASK, BLANK, UNSURE = "photo", "mask", "blank", "unsure"

_SIDE = 128
_FILES_SEEN = 4


def spread(files: Sequence[Path], count: int = _FILES_SEEN) -> Sequence[Path]:
    return files[:: max(1, len(files) // count)][:count]


def _look(file: Path) -> str:
    try:
        image = open_image(file, _SIDE)
    except InputError:
        return UNSURE
    pixels = np.atleast_3d(
        np.asarray(image.resize([min(side, _SIDE) for side in image.size], Image.Resampling.NEAREST))
    )
    values = pixels[..., :3].astype(np.int64) @ (256 ** np.arange(min(3, pixels.shape[-1])))
    count, is_grey = len(np.unique(values)), pixels.shape[-1] < 3 or np.ptp(pixels[..., :3], axis=-1).max() < 16
    extreme = np.mean((pixels[..., 0] < 32) | (pixels[..., 0] > 223)) if is_grey and image.mode != "P" else 0
    flat = np.mean(values[1:] == values[:-1]) if len(values) > 1 else 1
    if count == 1:
        return BLANK
    if count <= min(24, max(4, values.size // 16)) or (flat > 0.9 and count < 256) or (extreme > 0.8 and flat > 0.45):
        return MASK
    return PHOTO if flat < 0.45 else UNSURE


def look_of(files: Sequence[Path]) -> str:
    looks = set()
    for file in spread(files):
        if (look := _look(file)) == PHOTO:
            return PHOTO
        looks.add(look)
    return next(look for look in (UNSURE, MASK, BLANK) if look in looks)


def show_the_same(pairs: Sequence[tuple[Path, Path]]) -> bool:
    """Whether the two images of each pair are more alike than those of different pairs."""
    try:
        small = [[open_image(file, 16).convert("L").resize((16, 16)) for file in pair] for pair in pairs]
    except InputError:
        return False
    values = np.array(small, float).reshape(len(pairs), 2, -1)
    values -= values.mean(-1, keepdims=True)
    values /= np.linalg.norm(values, axis=-1, keepdims=True) + 1e-9
    alike = values[:, 0] @ values[:, 1].T
    return bool(alike.diagonal().mean() > max(0.7, np.roll(alike, 1, 0).diagonal().mean() + 0.2))
