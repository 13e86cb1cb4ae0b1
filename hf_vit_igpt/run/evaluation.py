"""The stage that scores the finished model."""

from ..tasks.base.scoring import Evaluation
from .fitting import FittedModel
from .splits import Splits


def evaluate_splits(fitted: FittedModel, splits: Splits, with_report: bool = True) -> dict[str, Evaluation]:
    """Score each held-out split. The report is about the last of them, which is the test split if there is one."""
    has_report = with_report and bool(fitted.evaluator.task.report_files)
    reported_names = list(splits.held_out)[-1:] if has_report else []
    return {
        name: fitted.evaluator.evaluate(
            fitted.model, dataset, with_report=name in reported_names, is_leak=splits.leaks.get(name)
        )
        for name, dataset in splits.held_out.items()
    }
