"""The stage that scores the finished model."""

from dataclasses import replace

import numpy as np

from ..tasks.base.held_out import HeldOutPredictions
from ..tasks.base.inference import Model
from ..tasks.base.scoring import Evaluation, Evaluator
from ..tasks.base.training import InitialModel
from .fitting import FittedModel
from .splits import Splits

_OUT_OF_FOLD_REMARK = (
    "The validation scores are out of fold: each training image was predicted by one of {num_folds} {models} that saw "
    "neither it nor its group. The saved model was then trained on every image."
)


def evaluate_splits(
    initial: InitialModel, fitted: FittedModel, splits: Splits, out_of_fold: HeldOutPredictions | None
) -> dict[str, Evaluation]:
    """Score each held-out split. The report is about the last of them, which is the test split if there is one."""
    has_report = bool(fitted.evaluator.task.report_files)
    evaluations = {}
    if out_of_fold is not None:
        with_report = has_report and not splits.held_out
        evaluations["validation"] = evaluate_out_of_fold(fitted.evaluator, fitted.model, out_of_fold, with_report)

    reported_names = list(splits.held_out)[-1:] if has_report else []
    for name, dataset in splits.held_out.items():
        is_leak = splits.leaks.get(name, np.zeros(len(dataset), bool)) | ~initial.find_unseen(dataset)
        evaluations[name] = fitted.evaluator.evaluate(
            fitted.model, dataset, with_report=name in reported_names, is_leak=is_leak
        )
    return evaluations


def evaluate_out_of_fold(
    evaluator: Evaluator, model: Model, out_of_fold: HeldOutPredictions, with_report: bool
) -> Evaluation:
    """The scores are those of all predictions together. `folds` has the main score of each fold."""

    def evaluate(part: HeldOutPredictions, with_report: bool = False) -> Evaluation:
        return evaluator.evaluate_outputs(model, part.images, part.outputs, part.labels, with_report, ~part.is_unseen)

    assert out_of_fold.folds is not None
    metric = evaluator.task.main_metric_for(model.config)
    folds = np.unique(out_of_fold.folds)
    fold_scores = [evaluate(out_of_fold.select(out_of_fold.folds == fold)).scores.get(metric) for fold in folds]
    models = "models" if out_of_fold.is_fine_tuned else "linear probes on the frozen backbone"
    remark = _OUT_OF_FOLD_REMARK.format(num_folds=len(folds), models=models)
    evaluation = evaluate(out_of_fold, with_report)
    return replace(evaluation, scores={**evaluation.scores, "folds": fold_scores, "remark": remark})
