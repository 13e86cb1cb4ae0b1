"""How much of a time limit is left for the training steps."""

import logging
import time
from contextlib import suppress

from ..hardware import COMMAND_STARTED
from ..models.errors import InputError
from ..training.trainer import VisionTrainer
from .evaluate import score
from .finishing import num_summarised
from .planning import Plan

logger = logging.getLogger(__name__)

_WRITING_SECONDS, _REPORT_SECONDS = 1.0, 2.5
_BYTES_PER_SECOND = 1e8
_FEW, _MORE = 2, 8  # images, to tell a score's fixed cost from its cost for each


def deadline_for(time_limit: float | None) -> float | None:
    if time_limit is not None and not time_limit > 0:
        raise InputError(f"time_limit={time_limit} must be over 0")
    return None if time_limit is None else (COMMAND_STARTED.get() or time.monotonic()) + time_limit


def _scoring_seconds(plan: Plan, trainer: VisionTrainer) -> tuple[float, float]:
    """For a split, and for each of its images."""
    assert trainer.task_data is not None and trainer.inference is not None
    dataset, seconds = max(plan.held_out.values(), key=len), []
    counts = [min(count, len(dataset)) for count in (_FEW, _FEW, _MORE)]  # the first warms up
    for count in counts:
        started = time.monotonic()
        with suppress(InputError):  # so few images may give no score
            few = dataset.select(range(count))
            score(trainer.network, plan.task, trainer.task_data, trainer.inference, few, _MORE, False, num_workers=0)
        seconds.append(time.monotonic() - started)
    each = max(seconds[2] - seconds[1], 0.2 * seconds[2]) / max(1, counts[2] - counts[1])
    return max(0.0, seconds[2] - each * counts[2]), each


def training_seconds(plan: Plan, trainer: VisionTrainer, deadline: float) -> float:
    """What remains once the scores, the report and the files have their part."""
    fixed, each = _scoring_seconds(plan, trainer) if plan.held_out else (0.0, 0.0)
    count = sum(map(len, plan.held_out.values()))
    if plan.task.is_classifier:
        summarised = num_summarised(plan) + len(plan.held_out.get("validation", ()))
        count += summarised // (2 if trainer.args.bf16 else 1)
    writing = (
        _WRITING_SECONDS + _REPORT_SECONDS * plan.task.has_report + 4 * plan.model.num_parameters() / _BYTES_PER_SECOND
    )
    closing = fixed * len(plan.held_out) + each * count + writing
    if (left := deadline - time.monotonic() - closing) <= 0:
        logger.warning(
            f"The time limit is {-left:.0f} seconds too short to read and score the data, so one step is taken."
        )
    return max(left, 1e-3)
