"""Decoding images in threads, and grouping them into batches for prediction."""

import os
from collections.abc import Iterable, Iterator, Sized
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import islice
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..models.base_processor import VisionImageProcessor
from ..models.errors import InputError
from ..models.images import is_file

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
    processor: VisionImageProcessor, images: Iterable[Any], batch_size: int, min_side: int | None = None
) -> Iterator[list[Decoded]]:
    """The images keep their order, and none is taken before its batch is asked for.

    With `min_side`, large JPEG files are decoded at a reduced size.
    """

    def decode(image: Any) -> Decoded:
        try:
            return Decoded(path_of(image), processor.read_reduced(image, min_side))
        except InputError as error:
            return Decoded(path_of(image), torch.empty(0), error)

    def start_decoding(image: Any) -> Future[Decoded]:
        if isinstance(images, Sized) or is_file(image):
            return readers.submit(decode, image)
        # A camera or a video reader may write its next frame into the same object, so this one is copied first.
        decoding = readers.submit(decode, image.clone() if isinstance(image, Tensor) else image)
        wait([decoding])
        return decoding

    batch: list[Decoded] = []
    remaining = iter(images)
    num_threads = min(torch.get_num_threads(), _MAX_READERS)
    total = len(images) if isinstance(images, Sized) else 0
    bar = tqdm(total=total, unit="image", leave=False, delay=2, disable=total <= batch_size)
    with ThreadPoolExecutor(num_threads) as readers, bar:
        while True:
            # One image for each thread at a time. Given all of them, the threads would fill the memory.
            count = min(num_threads, batch_size - len(batch))
            decodings = [start_decoding(image) for image in islice(remaining, count)]
            if not decodings:
                break
            for decoding in decodings:
                batch.append(decoding.result())
                bar.update()
                num_values = sum(image.pixels.numel() for image in batch)
                if len(batch) == batch_size or num_values > _MAX_VALUES_PER_BATCH:
                    yield batch
                    batch = []
    if batch:
        yield batch
