"""The stage that scores the finished model."""

from dataclasses import replace

import numpy as np

from ..tasks.base.held_out import HeldOutPredictions
from ..tasks.base.scoring import Evaluation
from ..tasks.base.training import InitialModel, TaskResults
from .fitting import FittedModel
from .folds import CrossValidation
from .splits import Splits

_OUT_OF_FOLD_REMARK = (
    "The validation scores are out of fold: each training image was predicted by one of {num_folds} {models} that saw "
    "neither it nor its group. The saved model was then trained on every image."
)


def evaluate_splits(
    initial: InitialModel,
    fitted: FittedModel,
    splits: Splits,
    cross_validation: CrossValidation,
    task_results: TaskResults,
) -> dict[str, Evaluation]:
    """Score each held-out split. The report is about the last of them, which is the test split if there is one."""
    has_report = bool(fitted.evaluator.task.report_files)
    evaluations = {}
    out_of_fold = cross_validation.out_of_fold
    if out_of_fold is not None:
        if task_results.held_out_outputs is not None:
            out_of_fold = replace(out_of_fold, outputs=task_results.held_out_outputs)
        evaluations["validation"] = _evaluate_out_of_fold(fitted, out_of_fold, has_report and not splits.held_out)

    reported_names = list(splits.held_out)[-1:] if has_report else []
    for name, dataset in splits.held_out.items():
        is_leak = splits.leaks.get(name, np.zeros(len(dataset), bool)) | ~initial.find_unseen(dataset)
        evaluations[name] = fitted.evaluator.evaluate(
            fitted.model, dataset, with_report=name in reported_names, is_leak=is_leak
        )
    return evaluations


def _evaluate_out_of_fold(fitted: FittedModel, out_of_fold: HeldOutPredictions, with_report: bool) -> Evaluation:
    """The scores are those of all predictions together. `folds` has the main score of each fold."""

    def evaluate(predictions: HeldOutPredictions, with_report: bool = False) -> Evaluation:
        return fitted.evaluator.evaluate_outputs(
            fitted.model,
            predictions.images,
            predictions.outputs,
            predictions.labels,
            with_report,
            ~predictions.is_unseen,
        )

    assert out_of_fold.folds is not None
    metric = fitted.evaluator.task.main_metric_for(fitted.model.config)
    folds = [out_of_fold.select(out_of_fold.folds == fold) for fold in np.unique(out_of_fold.folds)]
    fold_scores = [evaluate(fold).scores.get(metric) for fold in folds]
    models = "models" if out_of_fold.is_fine_tuned else "linear probes on the frozen backbone"
    remark = _OUT_OF_FOLD_REMARK.format(num_folds=len(folds), models=models)
    evaluation = evaluate(out_of_fold, with_report)
    return replace(evaluation, scores={**evaluation.scores, "folds": fold_scores, "remark": remark})
