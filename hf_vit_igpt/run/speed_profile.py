"""The stage that measures what `optimize` would otherwise need calibration images for."""

from datasets import Dataset

from ..models.base_processor import VisionImageProcessor
from ..speed.calibration import sample_pixel_values
from ..speed.profiling import Measurements, attach_speed_profile, measure_ranges
from ..speed.reduction import TokenReduction
from ..speed.techniques import blocks_obstacle, reads_whole_images
from ..tasks.base.inference import Model
from ..tasks.base.training import TaskTraining

_MAX_IMAGES = 16
_MIN_IMAGES = 4
_MAX_PATCHES = 8192  # a range needs many tokens, which a few large images give as well


def count_profiled_images(task_training: TaskTraining, model: Model) -> int:
    """Zero for a model that gets no profile."""
    if not task_training.saves_speed_profile or not reads_whole_images(model) or blocks_obstacle(model) is not None:
        return 0
    num_patches = model.config.count_patches()
    return min(max(_MAX_PATCHES // num_patches, _MIN_IMAGES), _MAX_IMAGES)


def add_speed_profile(
    task_training: TaskTraining,
    model: Model,
    processor: VisionImageProcessor,
    train: Dataset,
    reduction: TokenReduction,
) -> None:
    """The profile holds a hash of the weights, so they must be final."""
    num_images = count_profiled_images(task_training, model)
    if num_images:
        images = sample_pixel_values(model, processor, train, num_images)
        attach_speed_profile(model, Measurements(measure_ranges(model.base_model, images), reduction))
