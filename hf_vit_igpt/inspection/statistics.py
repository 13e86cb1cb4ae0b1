"""Dataset statistics from one pass over the images: sizes, colour modes, unreadable files and duplicates."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from datasets import Dataset
from PIL import Image

from ..data.duplicate_search import Duplicates, find_duplicates
from ..data.fingerprints import FINGERPRINT, UNREADABLE, make_fingerprint, map_images, read_pixels
from ..data.rows import download_if_remote
from ..models.errors import InputError
from ..models.images import read_header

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


def _summarize(image: Any) -> _ImageSummary | InputError:
    try:
        image = download_if_remote(image)
        pixels = read_pixels(image)
    except InputError as error:
        return error
    fingerprint = make_fingerprint(pixels)
    if isinstance(image, dict):  # a large JPEG file was decoded at a reduced size, so the header has the true one
        header = read_header(image)
        return _ImageSummary(size=(header.width, header.height), mode=header.mode, fingerprint=fingerprint)
    channels, height, width = pixels.shape
    mode = image.mode if isinstance(image, Image.Image) else _MODE_OF_CHANNELS.get(channels, f"{channels} channels")
    return _ImageSummary(size=(width, height), mode=mode, fingerprint=fingerprint)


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
