"""Dataset statistics from one pass over the images: sizes, colour modes, unreadable files and duplicates."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from datasets import Dataset
from PIL import Image

from ..models.errors import InputError
from ..models.images import read_header
from .duplicate_search import Duplicates, find_duplicates
from .fingerprints import FINGERPRINT, UNREADABLE, make_fingerprint, map_images, read_pixels
from .objects import upright_size
from .rows import download_if_remote

_MODE_OF_CHANNELS = {1: "L", 3: "RGB"}


@dataclass(frozen=True)
class DatasetStatistics:
    sizes: Counter[tuple[int, int]]  # width and height
    modes: Counter[str]
    errors: list[str]
    duplicates: Duplicates


@dataclass(frozen=True)
class _ImageSummary:
    size: tuple[int, int]
    mode: str
    fingerprint: tuple


def _stored_mode(image: Any) -> str | None:
    """Pillow's name for how the pixels are stored. None for an array."""
    if isinstance(image, Image.Image):
        return image.mode
    if not isinstance(image, dict):
        return None
    return read_header(image).mode


def _summarize(image: Any) -> _ImageSummary | InputError:
    try:
        image = download_if_remote(image)
        pixels = read_pixels(image)
    except InputError as error:
        return error
    channels, height, width = pixels.shape
    # A large JPEG file was decoded at a reduced size, so its header has the true one.
    stored_size = upright_size(image) if isinstance(image, dict) else None
    return _ImageSummary(
        size=stored_size or (width, height),
        mode=_stored_mode(image) or _MODE_OF_CHANNELS.get(channels, f"{channels} channels"),
        fingerprint=make_fingerprint(pixels),
    )


def collect_statistics(datasets: Sequence[Dataset]) -> DatasetStatistics:
    sizes: Counter[tuple[int, int]] = Counter()
    modes: Counter[str] = Counter()
    errors = []
    fingerprints = np.zeros(sum(map(len, datasets)), FINGERPRINT)
    for row, summary in enumerate(map_images(_summarize, datasets, "Looking at the images")):
        if isinstance(summary, InputError):
            errors.append(str(summary))
            fingerprints[row] = UNREADABLE
        else:
            sizes[summary.size] += 1
            modes[summary.mode] += 1
            fingerprints[row] = summary.fingerprint
    return DatasetStatistics(
        sizes=sizes, modes=modes, errors=errors, duplicates=find_duplicates(datasets, fingerprints)
    )
