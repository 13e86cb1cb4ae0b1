"""The passes of a frozen model over many images."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from accelerate.utils import send_to_device
from torch import Tensor
from transformers import PreTrainedModel

from ...data.decoding import Decoded, decode_in_batches
from ...data.rows import Example, ImageRows
from ...data.workers import read_batches
from ...hardware import has_fast_bf16
from ...models.base_processor import VisionImageProcessor
from ...models.evaluation import evaluation_mode

Output = TypeVar("Output")

# Up to this width a model is small: bf16 does not speed it up, and it fine-tunes at the learning rate of a new one.
SMALL_WIDTH = 128


def map_batches(
    model: PreTrainedModel,
    rows: ImageRows,
    *,
    collate: Callable[[Sequence[Example]], Any],
    forward: Callable[[Any], Output],
    title: str,
    batch_size: int,
    num_workers: int | None,
) -> Iterator[Output]:
    """One pass over a dataset, in order. Yields `forward(batch)`, with no dropout and no gradients.

    The batch is on the model's device. Without `num_workers`, the hardware decides how many processes read the images.
    """
    for batch in read_batches(rows, batch_size, collate, title, model.device, num_workers):
        with evaluation_mode(model):
            output = forward(send_to_device(batch, model.device))
        yield output


class EmbeddedBatch(NamedTuple):
    images: list[Decoded]  # an image that could not be read has an `error`
    vectors: Tensor | None  # (readable images, dimensions), or None if there are none


def embed_in_batches(
    model: PreTrainedModel,
    processor: VisionImageProcessor,
    images: Iterable[Any],
    embed: Callable[[Sequence[Decoded]], Tensor],
    batch_size: int,
) -> Iterator[EmbeddedBatch]:
    """One pass over loose images. Unlike a dataset's, some of them may be unreadable, and the caller hears of each."""
    for batch in decode_in_batches(processor, images, batch_size):
        readable = [image for image in batch if image.error is None]
        with evaluation_mode(model):
            vectors = embed(readable) if readable else None
        yield EmbeddedBatch(batch, vectors)


def fast_autocast(model: PreTrainedModel) -> torch.autocast:
    """bf16 where that is faster. It is for outputs that serve to fit something, and never for a reported score."""
    device_type = model.device.type
    is_wide = getattr(model.config, "hidden_size", 0) > SMALL_WIDTH
    is_faster = is_wide and device_type in ("cpu", "cuda") and has_fast_bf16(device_type == "cpu")
    return torch.autocast(device_type, torch.bfloat16, enabled=is_faster)
