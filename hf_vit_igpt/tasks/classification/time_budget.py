"""What a classifier gives up to meet a time limit: first resolution, and then fine-tuning."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from datasets import DatasetDict

from ...models.base_processor import VisionImageProcessor
from ...models.evaluation import evaluation_mode
from ..base.inference import Model
from .recipe import AUTO, FINETUNE, HEAD, MAX_SMALL_DATASET

# The fraction of the time that feature extraction and scoring may take, and how often they read a training image.
_MAX_FIXED_FRACTION = {HEAD: 0.8, FINETUNE: 0.55}
_PASSES_PER_TRAINING_IMAGE = {HEAD: 0.5, FINETUNE: 0.75}
# The fraction of the time left after scoring that one pass of feature extraction may take.
_MAX_FEATURE_FRACTION = {HEAD: 0.7, FINETUNE: 0.5}
_MIN_IMAGES = 200  # fewer are not worth fine-tuning on, and a linear probe gets at least so many


@dataclass(frozen=True, kw_only=True)
class TimeBudget:
    method: str
    scale: float  # of the images' side
    max_feature_images: int  # how many images a pass of feature extraction has time for


def measure_seconds_per_image(model: Model, processor: VisionImageProcessor) -> float:
    """The time of a forward pass in float32."""
    pixel_values = torch.zeros(4, processor.num_channels, *processor.output_size or (), device=model.device)
    with evaluation_mode(model):
        model(pixel_values[:1]).logits.cpu()  # warms up
        started = time.monotonic()
        model(pixel_values).logits.cpu()
    return (time.monotonic() - started) / len(pixel_values)


def plan_time_budget(
    requested_method: str, num_passes: float, splits: DatasetDict, scales: Sequence[float]
) -> TimeBudget:
    """Take the largest of `scales` that leaves time to learn. If none does, `auto` becomes the linear probe.

    `num_passes` is how many images of full size could be run through the model in the time that is left.
    """
    method = HEAD if requested_method == HEAD else FINETUNE
    num_train = len(splits["train"])
    num_scored = sum(len(dataset) for name, dataset in splits.items() if name != "train")
    num_fixed_passes = num_scored + min(num_train, MAX_SMALL_DATASET) * _PASSES_PER_TRAINING_IMAGE[method]

    allowed_passes = num_passes * _MAX_FIXED_FRACTION[method]
    affordable_scales = [scale for scale in scales if num_fixed_passes * scale**2 < allowed_passes]
    scale = affordable_scales[0] if affordable_scales else scales[-1]
    num_scaled_passes = num_passes / scale**2

    has_time_to_fine_tune = num_scaled_passes >= num_fixed_passes + 2 * _MIN_IMAGES
    if requested_method == AUTO and scale < 1 and not has_time_to_fine_tune:
        method = HEAD
    max_feature_images = (num_scaled_passes - num_scored) * _MAX_FEATURE_FRACTION[method]
    return TimeBudget(method=method, scale=scale, max_feature_images=int(max(_MIN_IMAGES, max_feature_images)))
