"""The images that calibrate static int8."""

import os
import random
from collections.abc import Mapping
from itertools import islice
from typing import Any

import torch
from datasets import Dataset, IterableDataset
from torch import Tensor
from torchvision.transforms.v2.functional import center_crop

from ..data.files import expand_images
from ..data.loading import find_data
from ..data.rows import download_if_remote, without_decoding
from ..data.summary import shuffled_images
from ..models.base_config import height_and_width
from ..models.base_model import VisionPreTrainedModel
from ..models.base_processor import VisionImageProcessor
from ..models.embeddings import check_pixel_values
from ..models.errors import InputError

MAX_IMAGES = 32


def calibration_images(model: VisionPreTrainedModel, data: Any, processor: VisionImageProcessor | None) -> list[Tensor]:
    """The `pixel_values` of up to 32 images of `data`, each as a batch of one.

    `data` is a dataset, some images or a batch of `pixel_values`. Only the last needs no processor.
    """
    pixel_values = as_pixel_values(data)
    if pixel_values is not None:
        check_pixel_values(pixel_values, getattr(model.config, "num_channels", 3))
        if not pixel_values.isfinite().all():
            raise InputError("calibration_data holds values that are not finite")
        pixel_values = pixel_values.detach()
        return [pixel_values[[index]].float().cpu() for index in _sample_indices(len(pixel_values))]
    if processor is None:
        raise InputError("calibration_data needs the model's image processor, as processor=")
    return [_preprocess(image, model, processor) for image in _sample_images(data)]


def sample_pixel_values(
    model: VisionPreTrainedModel, processor: VisionImageProcessor, split: Dataset, count: int
) -> list[Tensor]:
    """Up to `count` images of a split that is already loaded, each as a batch of one."""
    images = islice(shuffled_images(split), count)
    return [_preprocess(download_if_remote(image), model, processor) for image in images]


def as_pixel_values(data: Any) -> Tensor | None:
    """The batch of `pixel_values` that `data` is or holds, or None if its images still need preprocessing."""
    if isinstance(data, Mapping):
        data = data.get("pixel_values")
    if isinstance(data, Tensor) and data.ndim == 4 and data.is_floating_point():
        return data
    return None


def _sample_indices(num_images: int) -> list[int]:
    if num_images == 0:
        raise InputError("calibration_data holds no images")
    return random.Random(0).sample(range(num_images), min(num_images, MAX_IMAGES))


def _sample_images(data: Any) -> list[Any]:
    """Images that are not yet decoded. Those of a dataset come from its training split."""
    if not isinstance(data, str | os.PathLike | Mapping | Dataset | IterableDataset):
        images = expand_images(data)
        return [images[index] for index in _sample_indices(len(images))]
    splits = find_data(data, holds_out=False, target="images").splits
    split_name = "train" if "train" in splits else next(iter(splits))
    rows = without_decoding(splits[split_name])
    sample = rows.select(_sample_indices(len(rows))) if isinstance(rows, Dataset) else rows.take(MAX_IMAGES)
    return [row["image"] for row in sample]


def _preprocess(image: Any, model: VisionPreTrainedModel, processor: VisionImageProcessor) -> Tensor:
    pixels = processor.resize_and_crop(processor.read(image))  # (channels, height, width)
    pixels = model.config.resize_to_patches(pixels)
    if processor.min_side is None:  # the model reads tiles at the image's own scale, so one tile is enough
        tile_size = torch.tensor(height_and_width(model.config.image_size))
        crop_size = tile_size.minimum(torch.tensor(pixels.shape[-2:]))
        pixels = center_crop(pixels, crop_size.tolist())
    return processor.encode([pixels])["pixel_values"]
