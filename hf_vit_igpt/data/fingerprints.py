"""A small summary of each image's pixels, by which its possible copies are found."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from typing import Any, TypeVar

import numpy as np
import torch
from datasets import Dataset
from PIL import Image
from scipy import ndimage
from tqdm.auto import tqdm

from ..models.errors import InputError
from ..models.images import read_image, to_pil
from .image_keys import hash_array, iterate_images
from .rows import download_if_remote

T = TypeVar("T")

DESCRIPTOR_NORM = 250  # descriptors are integers, so that their dot products are the same on every machine
_DESCRIPTOR_SIDE = 16
# A large JPEG file is decoded at a reduced size, which is rounded up. At a smaller one, that would shift the thumbnail.
_DECODED_SIDE = 256
_MIN_CONTRAST = 0.5  # in grey levels
_MAX_THREADS = 8
_BATCH_SIZE = 64

# A descriptor is zero for an image that is blank or tiny, which has only exact copies.
FINGERPRINT = np.dtype([("is_readable", bool), ("pixel_hash", np.int64), ("descriptor", np.int8, _DESCRIPTOR_SIDE**2)])
UNREADABLE = (False, 0, 0)


def make_thread_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(_MAX_THREADS, torch.get_num_threads()))


def map_images(function: Callable[[Any], T], datasets: Sequence[Dataset], description: str) -> Iterator[T]:
    """Apply `function` in threads to the undecoded image of every row, and yield the results in order."""
    images = chain.from_iterable(map(iterate_images, datasets))
    total = sum(map(len, datasets))
    progress = tqdm(desc=description, total=total, unit="image", leave=False, delay=2, disable=None)
    with make_thread_pool() as pool, progress:
        while batch := list(islice(images, _BATCH_SIZE)):
            yield from pool.map(function, batch)
            progress.update(len(batch))


def read_pixels(image: Any, min_side: int = _DECODED_SIDE) -> torch.Tensor:
    return read_image(download_if_remote(image), min_side=min_side)


def to_8_bits(pixels: torch.Tensor) -> Image.Image:
    """(channels, height, width) as a grey or RGB image. Any other number of channels is averaged."""
    if len(pixels) not in (1, 3):
        pixels = pixels.float().mean(dim=0, keepdim=True).to(pixels.dtype)
    return to_pil(pixels)


def _describe(image: Image.Image) -> np.ndarray:
    """Where a thumbnail is lighter or darker than its surroundings, which a change of brightness hardly alters."""
    blank = np.zeros(_DESCRIPTOR_SIDE**2)
    if min(image.size) < _DESCRIPTOR_SIDE:
        return blank
    size = (_DESCRIPTOR_SIDE, _DESCRIPTOR_SIDE)
    thumbnail = np.asarray(image.convert("F").resize(size, Image.Resampling.BILINEAR))
    contrast = thumbnail.std()
    if contrast < _MIN_CONTRAST:
        return blank
    detail = thumbnail - ndimage.uniform_filter(thumbnail, 3)
    # A soft sign. Faint detail then counts as much as the strong edges that a fixed camera's images share.
    signs = (detail / (np.abs(detail) + 0.03 * contrast)).ravel()
    return np.round(signs * DESCRIPTOR_NORM / np.linalg.norm(signs)).clip(-127, 127)


def make_fingerprint(pixels: torch.Tensor) -> tuple:
    """One FINGERPRINT record, from what `read_pixels` gives by default."""
    return True, hash_array(pixels.numpy()), _describe(to_8_bits(pixels))


def _read_fingerprint(image: Any) -> tuple:
    try:
        return make_fingerprint(read_pixels(image))
    except InputError:  # reported by whatever uses the image
        return UNREADABLE


def read_fingerprints(datasets: Sequence[Dataset]) -> np.ndarray:
    """A FINGERPRINT for each row of the datasets, one after another."""
    records = map_images(_read_fingerprint, datasets, "Looking for duplicates")
    return np.fromiter(records, FINGERPRINT)
