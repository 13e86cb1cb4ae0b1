"""`evaluate`: a model's scores on one split."""

import copy
import logging
import os
import time
from contextlib import suppress
from operator import truediv
from pathlib import Path
from statistics import median
from typing import Any

import torch
from accelerate.utils import send_to_device
from datasets import Dataset, IterableDataset
from transformers.utils import cached_file

from ..data.groups import group_numbers
from ..data.loading import DATA_OPTIONS, Source, find_data
from ..data.splits import SPLITS, split_name, with_validation
from ..data.workers import read_batches
from ..global_state import restore_global_state
from ..metrics.calibration import interval
from ..models.base_processor import VisionImageProcessor
from ..models.errors import InputError
from ..models.igpt_sampling import evaluation_mode
from ..outputs.files import write
from ..outputs.folders import OutputFolder
from ..outputs.ownership import PAGE_NAME, REPORT, REPORT_FILES, SPLIT_NAME
from ..plots.page import Report
from ..tasks.task import Model, Task, TaskData, TaskInference
from ..training.scoring import Scorer
from .loading import Device, ModelSource, load_model
from .report_page import report_page, too_few
from .splitting import SplitRecord, split_settings, with_copies_grouped

logger = logging.getLogger(__name__)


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
        split: By default the test split, else the validation split, else all the images.
        optimize: A mode of `optimize`. The plain model is scored too, for the `speedup` and the `score_change`.
        dataloader_num_workers: Processes that read the images. The default suits the hardware.
        report_dir: Gets a classifier's report, as one page and as separate files.
        **options: Arguments of `load_images`, an IPT's `restorations`, or a GAN's `feature_model` and
            `feature_image_size`.
    """
    data_options = {name: options.pop(name) for name in DATA_OPTIONS if name in options}
    if split is None:
        data_options["validation_fraction"] = 0
    loaded = load_model(model, processor, device, optimize, calibration_data, **options)
    task, config = loaded.trained_task(), copy.deepcopy(loaded.model.config)  # unnamed classes get the data's names
    if report_dir is not None and not task.has_report:
        raise InputError(f"the {task.name} task has no report")
    if folder := report_dir and OutputFolder(report_dir):
        folder.check(REPORT_FILES)
    task_data = task.data(config, loaded.processor)
    reading, wants_validation = task_data.data_options | data_options, split_name(split or "") == "validation"
    found = find_data(data, holds_out=split is not None and not wants_validation, **reading)
    splits = found.splits
    if wants_validation and "validation" not in splits and isinstance(splits.get("train"), Dataset):
        record = _split_record(model, loaded.model)
        taken = record.taken_from(splits["train"]) if record else None
        splits = with_validation(splits, *split_settings(reading)) if taken is None else {**splits, "validation": taken}
    if found.label_map is not None:
        task_data.check_label_map(found.label_map)
    if split is None:
        usable = [name for name in reversed(SPLITS) if name in splits and task_data.can_score(splits[name])]
        name = usable[0] if usable else next(iter(splits))
        if name == "train":
            logger.warning(
                "Scoring every image, as the data has no held-out split. If the model was trained on this data, "
                "--split validation with training's data flags scores only the images that it left out."
            )
    elif (name := split_name(split) or split) not in splits:
        raise InputError(f"the data has no {split!r} split, only {', '.join(splits)}")
    if isinstance(splits[name], IterableDataset):
        raise InputError(
            "with streaming, evaluate scores only held-out splits: name the shards so, or pass --split validation"
        )
    inference = task.inference(config, loaded.processor)
    dataset = with_copies_grouped(splits[name]) if task.is_classifier else splits[name]
    seconds: list[float] | None = None if optimize is None else []
    scores, report = score(
        loaded.model, task, task_data, inference, dataset, batch_size, bool(folder), dataloader_num_workers, seconds
    )
    name = "all" if split is None and name == "train" else name
    if note := too_few("scored" if name == "all" else name, scores):
        logger.warning(note)
    if folder:
        page = report_page(Path(loaded.model.name_or_path).name or task.name, {name: scores}, {}, report.sections)
        with folder.replacing(REPORT) as staging:
            for file, content in (report.files | {PAGE_NAME: page}).items():
                write(staging / file, content)
    if seconds:
        plain, plain_seconds = load_model(model, processor, device, **options).model, list[float]()
        before, _ = score(
            plain, task, task_data, inference, dataset, batch_size, False, dataloader_num_workers, plain_seconds
        )
        scores["speedup"] = median(map(truediv, plain_seconds, seconds))
        scores["score_change"] = {key: scores[key] - before[key] for key in before if isinstance(before[key], float)}
    return {"task": task.name, "split": name, **scores}


def _split_record(source: ModelSource, model: Model) -> SplitRecord | None:
    record, name = getattr(source, "_split", None), model.name_or_path
    if record is None and os.path.isdir(name):
        record = SplitRecord.load(Path(name))
    elif record is None and model.config.needs_split_record:
        with suppress(OSError, ValueError):
            record = SplitRecord.load(Path(cached_file(name, SPLIT_NAME)).parent)
    if record is None and model.config.needs_split_record:
        raise InputError(f"this model's run chose its validation images, but its {SPLIT_NAME} is not beside the model")
    return record


def score(
    model: Model,
    task: Task,
    task_data: TaskData,
    inference: TaskInference,
    dataset: Dataset,
    batch_size: int,
    with_report: bool,
    num_workers: int | None = None,
    seconds: list[float] | None = None,
) -> tuple[dict[str, Any], Report]:
    """`seconds` gets each batch's time in the model and the metric."""
    rows, scorer, summaries = task_data.rows(dataset), Scorer(inference), []
    batches = read_batches(
        rows, inference.batch_size(batch_size), task_data.collate, "Scoring", model.device, num_workers
    )
    with evaluation_mode(model):
        for batch in batches:
            batch = send_to_device(batch, model.device)
            if seconds == []:
                inference.assess(model, batch)  # engines are built in the first call
            started = time.perf_counter()
            summary = scorer.add(model, batch)
            if seconds is not None:
                seconds.append(time.perf_counter() - started)
            summaries += [send_to_device(summary, "cpu")] * with_report
    scores: dict[str, Any] = {
        "num_images": len(rows),
        **scorer.compute(),
        **({"remark": task.remark} if task.remark else {}),
    }
    if task.is_classifier:
        scores["accuracy_interval"] = interval(scores["accuracy"], group_numbers(dataset))
    return scores, inference.report(rows, *map(torch.cat, zip(*summaries, strict=True))) if with_report else Report(
        {}, []
    )
