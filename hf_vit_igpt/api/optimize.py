"""`optimize`, and the images that calibrate its int8."""

import logging
import os
import random
from collections.abc import Mapping
from typing import Any

import torch
from datasets import Dataset, IterableDataset
from torch import Tensor
from torchvision.transforms.v2.functional import center_crop

from ..data.files import expand_images
from ..data.loading import find_data
from ..data.rows import without_decoding
from ..hub.loading import load_processor, saved_class
from ..models.base_config import height_and_width
from ..models.base_processor import VisionImageProcessor
from ..models.embeddings import check_pixel_values
from ..models.errors import InputError
from ..speed.optimizing import Model, calibration_obstacle, inference_copy, speed_up

logger = logging.getLogger(__name__)

_NUM_IMAGES = 32


def optimize(
    model: Model, mode: str = "exact", *, calibration_data: Any = None, processor: VisionImageProcessor | None = None
) -> Model:
    """A copy of `model` for inference on the device where it is now. It is called the same way.

    The copy is compared with the plain model. If they differ, it runs as the plain one does, with a warning.

    Args:
        mode: `exact` keeps float32 results within 1e-4. `fast` trades a little accuracy for speed, by what suits the
            hardware and the model. Or name techniques: `int8`, `bf16` or `merge`, or two joined by a comma.
        calibration_data: Images like those to come, for static int8 in OpenVINO: anything that `load_images` takes,
            a list of images, or a batch of `pixel_values`. Up to 32 are read, from the training split.
        processor: Prepares those images. The default is the one that was saved with the model.
    """
    optimized = inference_copy(model)
    optimize_in_place(optimized, mode, calibration_data, processor)
    return optimized


def optimize_in_place(model: Any, mode: str, calibration_data: Any, processor: VisionImageProcessor | None) -> None:
    calibration = []
    if calibration_data is not None:
        if mode != "fast" and "int8" not in str(mode):
            raise InputError(f"calibration_data is for the modes fast and int8, not for {mode}")
        if reason := calibration_obstacle(model):
            logger.warning(f"The calibration data is not used: {reason}.")
        else:
            calibration = calibration_images(model, calibration_data, processor)
    speed_up(model, mode, calibration)


def _some(count: int) -> list[int]:
    if not count:
        raise InputError("calibration_data holds no images")
    return random.Random(0).sample(range(count), min(count, _NUM_IMAGES))


def _images(data: Any) -> list[Any]:
    if not isinstance(data, str | os.PathLike | Mapping | Dataset | IterableDataset):
        images = expand_images(data)
        return [images[index] for index in _some(len(images))]
    splits = find_data(data, holds_out=False, target="images").splits
    rows = without_decoding(splits["train"] if "train" in splits else next(iter(splits.values())))
    return [
        row["image"] for row in (rows.select(_some(len(rows))) if isinstance(rows, Dataset) else rows.take(_NUM_IMAGES))
    ]


def calibration_images(model: Any, data: Any, processor: VisionImageProcessor | None) -> list[Tensor]:
    data = data.get("pixel_values", data) if isinstance(data, Mapping) else data
    if isinstance(data, Tensor) and data.ndim == 4 and data.is_floating_point():
        check_pixel_values(data, getattr(model.config, "num_channels", 3))
        if not data.isfinite().all():
            raise InputError("calibration_data holds values that are not finite")
        return [data[[index]].detach().float().cpu() for index in _some(len(data))]
    if processor is None:
        if not model.name_or_path:
            raise InputError("calibration_data needs the model's image processor, as processor=")
        processor = load_processor(saved_class(model.name_or_path)[0], model.name_or_path)
    values, tile = [], torch.tensor(height_and_width(model.config.image_size))
    for image in _images(data):
        frame = model.config.resize_to_patches(processor.resize_and_crop(processor.read(image)))
        if processor.min_side is None:  # the model reads tiles, at the image's own scale
            frame = center_crop(frame, tile.minimum(torch.tensor(frame.shape[-2:])).tolist())
        values.append(processor.encode([frame])["pixel_values"])
    return values
