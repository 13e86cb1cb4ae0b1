"""How many patches the backbone of a dense task may read: in all, and under a time limit."""

import math
import time

import torch
from datasets import Dataset, DatasetDict

from ...console import print_status
from ...distributed import world_size
from ...models.evaluation import evaluation_mode
from .inference import Model
from .training import RunRequest

PATCHES_PER_DATASET = 400_000  # of the training images; about four minutes of DINOv2-S on one core

_BACKBONE_TIME_FRACTION = 0.5  # of a time limit, for the passes that fill the token cache and score the model
_NUM_OTHER_PASSES = 20  # that time the scoring, and that draw the report
_MIN_PATCHES = 100


def zoom_for_time_limit(
    request: RunRequest, model: Model, splits: DatasetDict, view_size: tuple[int, int], views_per_image: float
) -> float:
    """The factor on the images' sides with which the backbone's passes leave time for the steps. It is at most 1."""
    is_stored = all(isinstance(split, Dataset) for split in splits.values())
    if request.deadline is None or not is_stored or world_size() > 1:  # processes must agree, and their clocks do not
        return 1.0
    # A validation image is read twice: for the token cache, and for its final score.
    num_passes = sum(map(len, splits.values())) + len(splits.get("validation", ())) + _NUM_OTHER_PASSES
    seconds_needed = num_passes * views_per_image * _time_backbone(model.to(request.device), view_size)
    seconds_allowed = _BACKBONE_TIME_FRACTION * (request.deadline - time.monotonic())
    num_patches = math.prod(model.config.patch_grid(*view_size))
    area_fraction = max(seconds_allowed / seconds_needed, _MIN_PATCHES / num_patches)
    if area_fraction >= 1:
        return 1.0
    zoom = math.floor(100 * math.sqrt(area_fraction)) / 100
    print_status(f"To fit the time limit, images get {zoom:g} times the height and width that they would without it.")
    return zoom


def _time_backbone(model: Model, size: tuple[int, int]) -> float:
    """The seconds of one pass, after one that warms up."""
    pixel_values = torch.zeros(1, model.config.num_channels, *size, device=model.device)
    with evaluation_mode(model):
        model.base_model(pixel_values).last_hidden_state.cpu()
        started = time.monotonic()
        model.base_model(pixel_values).last_hidden_state.cpu()
    return time.monotonic() - started
