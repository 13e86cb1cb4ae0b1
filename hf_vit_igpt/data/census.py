"""The keys by which format 2 recorded a split."""

import hashlib
import io
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset

from .rows import without_decoding

_BYTES_HASHED = 1 << 15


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
