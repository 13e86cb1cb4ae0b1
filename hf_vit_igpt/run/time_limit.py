"""How much of a time limit is left for the training steps."""

import logging
import time
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from datasets import Dataset

from ..models.errors import InputError
from ..tasks.base.inference import Model
from ..tasks.base.scoring import Evaluator
from .spec import RunSpec
from .splits import Splits

logger = logging.getLogger(__name__)

_SAVING_SECONDS = 1.0
_REPORT_SECONDS = 2.5
_BYTES_WRITTEN_PER_SECOND = 1e8
# Scoring is timed on two numbers of images, to tell its fixed cost from its cost for each image.
_SMALL_TRIAL = 2
_LARGE_TRIAL = 8


class ScoringCost(NamedTuple):
    seconds_per_split: float
    seconds_per_image: float


def seconds_for_steps(
    spec: RunSpec, model: Model, splits: Splits, evaluator: Evaluator, num_images_to_finalize: float
) -> float:
    """What remains until the deadline, once time is set aside to finalize, score and save the model."""
    assert spec.request.deadline is not None
    held_out = list(splits.held_out.values())
    cost = _measure_scoring(model, max(held_out, key=len), evaluator) if held_out else ScoringCost(0, 0)
    num_images = sum(map(len, held_out)) + num_images_to_finalize
    reserved = cost.seconds_per_split * len(held_out) + cost.seconds_per_image * num_images
    reserved += _SAVING_SECONDS + 4 * model.num_parameters() / _BYTES_WRITTEN_PER_SECOND
    if spec.task.report_files:
        reserved += _REPORT_SECONDS

    seconds_left = spec.request.deadline - time.monotonic() - reserved
    if seconds_left <= 0:
        logger.warning(
            f"The time limit is {-seconds_left:.0f} seconds too short to read and score the data, so one step is taken."
        )
    return max(seconds_left, 1e-3)


def _measure_scoring(model: Model, dataset: Dataset, evaluator: Evaluator) -> ScoringCost:
    evaluator = replace(evaluator, batch_size=_LARGE_TRIAL, num_workers=0)

    def time_trial(num_images: int) -> float:
        started = time.monotonic()
        with suppress(InputError):  # so few images may give no score
            evaluator.evaluate(model, dataset.select(range(num_images)))
        return time.monotonic() - started

    small_count = min(_SMALL_TRIAL, len(dataset))
    large_count = min(_LARGE_TRIAL, len(dataset))
    time_trial(small_count)  # warms up
    small_seconds = time_trial(small_count)
    large_seconds = time_trial(large_count)
    extra_seconds = max(large_seconds - small_seconds, 0.2 * large_seconds)  # noise must not make it zero
    seconds_per_image = extra_seconds / max(1, large_count - small_count)
    return ScoringCost(max(0.0, large_seconds - seconds_per_image * large_count), seconds_per_image)
