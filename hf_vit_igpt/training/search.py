"""The objective of a hyperparameter search.

Trainer minimises the loss if that is the only score, and otherwise the sum of all other scores. VisionTrainer always
reports several, some of which should rise and some fall, so their sum would choose a trial for no reason.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from transformers import Trainer

from ..models.errors import InputError
from ..tasks.base.task import Task
from .arguments import is_lower_better


class SearchMixin(Trainer):
    task: Task | None

    def hyperparameter_search(
        self,
        hp_space: Callable[..., dict[str, Any]] | None = None,
        compute_objective: Callable[[dict[str, float]], Any] | None = None,
        n_trials: int = 20,
        direction: str | list[str] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """As `Trainer.hyperparameter_search`. `hp_space` may set any field of `VisionTrainingArguments`.

        Without `compute_objective`, trials are compared by `metric_for_best_model`. Failing that, they are compared
        by the validation loss or, if `direction` is `"maximize"`, by the task's main score.
        """
        if compute_objective is None and self.compute_metrics is None:
            if direction is None:
                direction = "maximize" if self.args.greater_is_better else "minimize"
            compute_objective = partial(_read_objective, self._objective_candidates(direction), direction)
        return super().hyperparameter_search(
            hp_space, compute_objective, n_trials, direction or "minimize", *args, **kwargs
        )

    def _objective_candidates(self, direction: str | list[str]) -> list[str]:
        """Return the scores that improve in `direction`, in order of preference."""
        if direction not in ("minimize", "maximize"):
            raise InputError(f"direction={direction} needs a compute_objective")
        minimizes = direction == "minimize"
        task_metrics = list(self.task.metrics) if self.task else []
        names = [name for name in ("loss", *task_metrics) if is_lower_better(name) == minimizes]
        if self.args.metric_for_best_model and self.args.greater_is_better != minimizes:
            names.insert(0, self.args.metric_for_best_model.removeprefix("eval_"))
        return [f"eval_{name}" for name in names]


def _read_objective(candidates: list[str], direction: str | list[str], metrics: dict[str, float]) -> float:
    for name in candidates:  # some tasks have no validation loss
        if name in metrics:
            return metrics[name]
    raise InputError(f"this task has no score to {direction}; pass the other direction, or a compute_objective")
