"""Decoding images in threads, and grouping them into batches for prediction."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..models.base_processor import VisionImageProcessor
from ..models.errors import InputError

# Large photos are decoded whole before they shrink, so a batch also ends at this many values.
_MAX_VALUES_PER_BATCH = 200_000_000
_MAX_READERS = 8


class Decoded(NamedTuple):
    path: str | None
    pixels: Tensor  # empty if the image cannot be read
    error: InputError | None = None


class NamedBytes(bytes):
    """An uploaded file with its name, which errors quote and from which re-identification reads the camera."""

    name: str | None

    @classmethod
    def of(cls, content: bytes, name: str | None) -> Self:
        named = cls(content)
        named.name = name
        return named


def path_of(image: Any) -> str | None:
    if isinstance(image, NamedBytes):
        return image.name
    return str(image) if isinstance(image, str | os.PathLike) else None


def decode_in_batches(
    processor: VisionImageProcessor, images: Sequence[Any], batch_size: int, min_side: int | None = None
) -> Iterator[list[Decoded]]:
    """The images keep their order. With `min_side`, large JPEG files are decoded at a reduced size."""

    def decode(image: Any) -> Decoded:
        try:
            return Decoded(path_of(image), processor.read_reduced(image, min_side))
        except InputError as error:
            return Decoded(path_of(image), torch.empty(0), error)

    batch: list[Decoded] = []
    num_threads = min(torch.get_num_threads(), _MAX_READERS)
    bar = tqdm(total=len(images), unit="image", leave=False, delay=2, disable=len(images) <= batch_size)
    with ThreadPoolExecutor(num_threads) as readers, bar:
        # One image for each thread at a time. Given all of them, the threads would fill the memory.
        for start in range(0, len(images), num_threads):
            for decoded in list(readers.map(decode, images[start : start + num_threads])):
                batch.append(decoded)
                bar.update()
                num_values = sum(image.pixels.numel() for image in batch)
                if len(batch) == batch_size or num_values > _MAX_VALUES_PER_BATCH:
                    yield batch
                    batch = []
    if batch:
        yield batch
