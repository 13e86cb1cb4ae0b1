"""One pass over a dataset's images: their sizes and modes, those that cannot be read, and their hashes."""

import hashlib
import io
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import imagehash
import numpy as np
import torch
from datasets import Dataset
from PIL import Image
from tqdm.auto import tqdm

from ..models.errors import InputError
from ..models.images import open_image, read_image, to_pil
from .objects import upright_size
from .rows import download_if_remote, without_decoding

MAX_DECODED = 20_000
_BYTES_HASHED = 1 << 15
_SIDE = 64  # that the finer hash reads
_MIN_SIDE = 16  # smaller images differ in too few ways
_MIN_CONTRAST = 2  # in grey levels; the hash of a blank image is noise

# `exact` is 0 for an image that cannot be read, and `coarse` for one that only its exact copies are like.
HASHES = np.dtype([("exact", "u8"), ("coarse", "u8", 2), ("fine", "u8", (2, 4))])
# The first holds under small crops, and the second on blurry images, whose higher frequencies are noise.
_HASH_FUNCTIONS = imagehash.phash, imagehash.dhash


class _Facts(NamedTuple):
    size: tuple[int, int]
    mode: str
    hashes: tuple


def _bits(grey: Image.Image, side: int) -> np.ndarray:
    return np.stack([np.packbits(function(grey, side).hash).view("u8") for function in _HASH_FUNCTIONS])


def _facts(record: Any) -> _Facts | InputError:
    try:
        source = download_if_remote(record)
        image = open_image(source, _SIDE) if isinstance(source, dict) else to_pil(read_image(source))
        is_plain = image.mode in ("L", "RGB") and not image.has_transparency_data
        shown = image if is_plain else to_pil(read_image(image))
    except InputError as error:
        return error
    size = (upright_size(source) if isinstance(source, dict) and min(image.size) >= _SIDE else None) or image.size
    exact = int.from_bytes(hashlib.blake2b(b"%r" % (size,) + shown.tobytes(), digest_size=8).digest())
    grey = shown.convert("L").resize((_SIDE, _SIDE), Image.Resampling.BILINEAR)
    if min(size) < _MIN_SIDE or np.asarray(grey).std() < _MIN_CONTRAST:
        return _Facts(size, image.mode, (exact, 0, 0))
    return _Facts(size, image.mode, (exact, _bits(grey, 8)[:, 0], _bits(grey, 16)))


@dataclass
class DatasetStatistics:
    hashes: np.ndarray  # HASHES, for the images of all the datasets in a row
    sizes: Counter[tuple[int, int]] = field(default_factory=Counter)  # width and height
    modes: Counter[str] = field(default_factory=Counter)
    errors: list[str] = field(default_factory=list)


def collect_statistics(datasets: Sequence[Dataset]) -> DatasetStatistics:
    census, row = DatasetStatistics(np.zeros(sum(map(len, datasets)), HASHES)), 0
    batches = (batch["image"] for each in datasets for batch in without_decoding(each.select_columns("image")).iter(64))
    bar = tqdm(desc="Looking at the images", total=len(census.hashes), unit="image", leave=False, delay=2, disable=None)
    with ThreadPoolExecutor(min(8, torch.get_num_threads())) as readers, bar:
        for images in batches:
            for facts in readers.map(_facts, images):
                if isinstance(facts, InputError):
                    census.errors.append(str(facts))
                else:
                    census.hashes[row] = facts.hashes
                    census.sizes[facts.size] += 1
                    census.modes[facts.mode] += 1
                row += 1
            bar.update(len(images))
    return census


def _content(image: Any) -> bytes:
    """Enough to know an image by, under any name: a file's size and its middle."""
    if not isinstance(image, dict):
        return np.asarray(image).tobytes()
    try:
        with Path(image["path"]).open("rb") if image["bytes"] is None else io.BytesIO(image["bytes"]) as file:
            size = file.seek(0, 2)
            file.seek(max(0, size - _BYTES_HASHED) // 2)
            return b"%d" % size + file.read(_BYTES_HASHED)
    except OSError:  # a remote file, or one that decoding will report
        return image["path"].encode()


def image_keys(dataset: Dataset | None) -> np.ndarray:
    batches = without_decoding(dataset.select_columns("image")).iter(256) if isinstance(dataset, Dataset) else ()
    digests = [hashlib.blake2b(_content(each), digest_size=8).digest() for batch in batches for each in batch["image"]]
    return np.frombuffer(b"".join(digests), "<i8")


def hashes_of(datasets: Sequence[Dataset], most: float = MAX_DECODED) -> np.ndarray:
    """For training, which should start soon: of many images, only copies of whole files are found."""
    if sum(map(len, datasets)) <= min(most, MAX_DECODED):
        return collect_statistics(datasets).hashes
    hashes = np.zeros(sum(map(len, datasets)), HASHES)
    hashes["exact"] = np.concatenate(list(map(image_keys, datasets))).view("u8")
    return hashes
