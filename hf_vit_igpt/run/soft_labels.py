"""The teacher's pass over the training images, in a run that distils."""

import math
import time
from dataclasses import replace

from ..tasks.base.training import InitialModel
from ..training.distillation import add_unlabelled_images
from .spec import RunSpec
from .splits import Splits

_MAX_TIME_FRACTION = 0.5  # of what is left of a time limit


def add_soft_labels(spec: RunSpec, splits: Splits, initial: InitialModel) -> Splits:
    """Without a teacher, the splits are returned as they are."""
    if spec.teacher is None:
        return splits
    train = splits.datasets["train"]
    images = train
    if spec.unlabelled_data is not None:
        skip_bad_images = bool(spec.data_options.get("skip_bad_images"))
        images = add_unlabelled_images(splits.datasets, spec.unlabelled_data, skip_bad_images)
    seconds_left = math.inf if spec.request.deadline is None else spec.request.deadline - time.monotonic()
    distillation_set = spec.teacher.add_soft_labels(
        images,
        initial.model.config,
        pixel_ranges=initial.processor.pixel_ranges,
        num_required=len(train),
        max_seconds=_MAX_TIME_FRACTION * seconds_left,
        num_workers=spec.request.num_workers,
    )
    return replace(splits, distillation_set=distillation_set)
