"""Fitting an image processor to the training images."""

import logging
from collections.abc import Iterator
from itertools import islice
from typing import Any

from datasets import Dataset

from ..models.base_config import VisionConfig
from ..models.base_processor import VisionImageProcessor
from ..models.images import read_image
from ..models.pixel_ranges import fit_pixel_ranges
from .rows import download_if_remote
from .summary import shuffled_images

logger = logging.getLogger(__name__)

_IMAGES_FOR_RANGE = 256


def _sample_images(train: Dataset, seed: int) -> Iterator[Any]:
    yield from islice(shuffled_images(train, seed), _IMAGES_FOR_RANGE)
    # A restoration's inputs can be much darker than its targets, and the processor reads both.
    if "degraded" in train.features:
        inputs = train.select_columns("degraded").rename_column("degraded", "image")
        yield from islice(shuffled_images(inputs, seed), _IMAGES_FOR_RANGE)


def _find_ranges(train: Dataset, num_channels: int | None, seed: int) -> dict[str, list[float]]:
    ranges = fit_pixel_ranges(map(download_if_remote, _sample_images(train, seed)), num_channels)
    for kind, (low, high) in ranges.items():
        logger.info(f"In the {kind} images of more than 8 bits, the model sees {low:g} as black and {high:g} as white.")
    return ranges


def fit_pretrained_processor(processor: VisionImageProcessor, train: Dataset, seed: int) -> VisionImageProcessor:
    """Give a pretrained model's processor the range of the 16-bit and float training images, if there are any."""
    ranges = _find_ranges(train, processor.num_channels, seed)
    if not ranges:
        return processor
    return processor.replace(pixel_ranges=processor.pixel_ranges | ranges)


def fit_new_processor(
    processor_class: type[VisionImageProcessor], config: VisionConfig, train: Dataset, seed: int
) -> VisionImageProcessor:
    """A new model's processor, with the range of the training images and with their statistics or palette."""
    num_channels = getattr(config, "num_channels", None)
    ranges = _find_ranges(train, num_channels, seed)
    images = map(download_if_remote, shuffled_images(train, seed))
    if not ranges:
        return processor_class.for_new_model(config, images, seed)
    as_rgba = processor_class.keeps_transparency
    scaled = (read_image(image, num_channels, pixel_ranges=ranges, as_rgba=as_rgba) for image in images)
    return processor_class.for_new_model(config, scaled, seed).replace(pixel_ranges=ranges)
