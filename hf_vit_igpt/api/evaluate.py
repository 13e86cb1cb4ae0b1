"""`evaluate`: a model's scores on one split."""

import copy
import logging
import os
import re
from pathlib import Path
from statistics import median
from typing import Any

from ..data.loading import DATA_OPTIONS, Source
from ..global_state import restore_global_state
from ..models.base_config import VisionConfig
from ..models.base_processor import VisionImageProcessor
from ..models.errors import InputError
from ..outputs.files import Content, write
from ..outputs.folders import OutputFolder, open_output_folder
from ..outputs.ownership import PAGE_NAME
from ..ranges import checks_arguments
from ..run.evaluation import evaluate_out_of_fold
from ..run.evaluation_data import load_split_to_score
from ..tasks.base.leaks import describe_leaks
from ..tasks.base.report_page import render_report_page
from ..tasks.base.scoring import Evaluation, Evaluator
from ..tasks.base.task import Task
from ..tasks.loading import Device, ModelSource, load_model

logger = logging.getLogger(__name__)


@checks_arguments
@restore_global_state()
def evaluate(
    model: ModelSource,
    data: Source,
    *,
    split: str | None = None,
    processor: VisionImageProcessor | None = None,
    device: Device = None,
    optimize: str | None = None,
    calibration_data: Any = None,
    batch_size: int = 32,
    dataloader_num_workers: int | None = None,
    report_dir: str | os.PathLike | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Score a model, and return what `hf-vit-igpt evaluate` prints.

    Args:
        model: As for `Predictor`, with `processor`, `device`, `calibration_data` and `batch_size`; or a `Predictor`.
        data: Anything that `load_images` takes.
        split: By default the test split, else the validation split, else all the images. For a model whose run
            was cross-validated, `validation` scores that run's out-of-fold predictions.
        optimize: A mode of `optimize`. The plain model is scored too, for the `speedup` and the `score_change`.
        dataloader_num_workers: Processes that read the images. The default suits the hardware.
        report_dir: Gets the task's report, as one page and as separate files.
        **options: Arguments of `load_images`, an IPT's `restorations`, or a GAN's `feature_model` and
            `feature_image_size`. If none of them says how to read the data, it is read as in the model's run.
    """
    data_options = {name: options.pop(name) for name in DATA_OPTIONS if name in options}
    with open_output_folder(report_dir) as folder:
        loaded = load_model(model, processor, device, optimize, calibration_data, **options)
        task = loaded.trained_task()
        if folder is not None:
            if not task.report_files:
                raise InputError(f"the {task.name} task has no report")
            folder.check([*task.report_files, PAGE_NAME])

        config = copy.deepcopy(loaded.model.config)  # classes that have no names get the data's
        task_data = task.data(config, loaded.processor)
        scored = load_split_to_score(model, loaded, task_data, data, split, data_options)
        evaluator = Evaluator(
            task=task,
            task_data=task_data,
            inference=task.inference(config, loaded.processor),
            batch_size=batch_size,
            num_workers=dataloader_num_workers,
        )
        is_timed = optimize is not None
        with_report = folder is not None
        if scored.out_of_fold is None:
            evaluation = evaluator.evaluate(
                loaded.model, scored.dataset, with_report, warm_up=is_timed, is_leak=scored.is_leak
            )
        elif is_timed:
            raise InputError(
                "optimize is judged on images that the model was not trained on, and its run held none out; "
                "give a test split, or new images as a dataset of their own"
            )
        else:
            evaluation = evaluate_out_of_fold(evaluator, loaded.model, scored.out_of_fold, with_report)
        _warn_of_weak_scores(task, config, scored.name, evaluation.scores)
        if folder is not None:
            title = Path(loaded.model.name_or_path).name or task.name
            page = render_report_page(
                task, config, title, {scored.name: evaluation.scores}, {}, evaluation.report.sections
            )
            _save_report(folder, task, {**evaluation.report.files, PAGE_NAME: page})

    results = {"task": task.name, "split": scored.name, **evaluation.scores}
    if is_timed:
        plain_model = load_model(model, processor, device, **options).model
        results |= _compare_with_plain(evaluation, evaluator.evaluate(plain_model, scored.dataset, warm_up=True))
    return results


def _warn_of_weak_scores(task: Task, config: VisionConfig, split_name: str, scores: dict[str, Any]) -> None:
    split = "scored" if split_name == "all" else split_name
    leaks = describe_leaks(split, scores, task.main_metric_for(config))
    for warning in (leaks, task.inference.score_warning(split, scores)):
        if warning is not None:
            logger.warning(warning)


def _save_report(folder: OutputFolder, task: Task, files: dict[str, Content]) -> None:
    earlier_report = re.compile("|".join(map(re.escape, [*task.report_files, PAGE_NAME])))
    with folder.replacing(earlier_report) as staging:
        for name, content in files.items():
            write(staging / name, content)


def _compare_with_plain(optimized: Evaluation, plain: Evaluation) -> dict[str, Any]:
    ratios = [before / after for before, after in zip(plain.batch_seconds, optimized.batch_seconds, strict=True)]
    changes = {name: optimized.scores[name] - value for name, value in plain.scores.items() if isinstance(value, float)}
    return {"speedup": median(ratios), "score_change": changes}
