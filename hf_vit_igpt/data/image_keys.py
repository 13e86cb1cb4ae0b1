"""An image's identity: a 64-bit hash of its whole file, which stays the same under any name and on any machine."""

import hashlib
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from datasets import Dataset
from datasets.utils.file_utils import xopen
from PIL import Image
from tqdm.auto import tqdm

from .rows import without_decoding

_BATCH_SIZE = 64


def hash_bytes(content: bytes) -> int:
    """A signed 64-bit hash, which fits NumPy's int64."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little", signed=True)


def hash_array(array: np.ndarray) -> int:
    return hash_bytes(f"{array.shape} {array.dtype}".encode() + array.tobytes())


def _hash_file(path: str) -> int:
    try:
        with xopen(path, "rb") as file:  # also opens the URLs that a Hub dataset may hold
            return hash_bytes(file.read())
    except OSError:  # decoding reports the file by name
        return hash_bytes(os.fsencode(path))


def image_key(image: Any) -> int:
    """The key of a path, a file's bytes or a `datasets` record. An image that is in no file is known by its pixels."""
    if isinstance(image, dict):
        image = image["path"] if image.get("bytes") is None else image["bytes"]
    if image is None:  # decoding reports the empty row
        return hash_bytes(b"")
    if isinstance(image, str | os.PathLike):
        return _hash_file(os.fspath(image))
    if isinstance(image, bytes | bytearray):
        return hash_bytes(bytes(image))
    if isinstance(image, Image.Image) and image.palette is not None:
        image = image.convert("RGBA")  # the indices alone leave out the colours
    return hash_array(np.asarray(image))


def path_or_key(image: Any) -> str | int:
    """An identity that holds within one run, and takes no reading of a file."""
    is_file = isinstance(image, dict) and image.get("bytes") is None
    return image["path"] if is_file else image_key(image)


def iterate_images(dataset: Dataset) -> Iterator[Any]:
    """The image of each row, not yet decoded."""
    for batch in without_decoding(dataset.select_columns("image")).iter(_BATCH_SIZE):
        yield from batch["image"]


def image_keys(dataset: Dataset | None) -> np.ndarray:
    """The int64 key of each row's image. A stream has no keys."""
    if not isinstance(dataset, Dataset):
        return np.zeros(0, np.int64)
    images = tqdm(iterate_images(dataset), "Hashing", len(dataset), unit="image", leave=False, delay=2, disable=None)
    return np.fromiter(map(image_key, images), np.int64)
