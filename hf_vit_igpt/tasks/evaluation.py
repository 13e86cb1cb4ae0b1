"""`evaluate`: a saved model's scores on one split."""

import logging
import os
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import send_to_device
from datasets import Dataset, IterableDataset
from torch.utils.data import DataLoader
from tqdm.auto import tqdm

from ..data.loading import DATA_OPTIONS, Source, load_images
from ..data.splits import split_name
from ..training.task import Task
from .opening import ModelSource, open_trained

logger = logging.getLogger(__name__)


def evaluate(
    model: ModelSource,
    data: Source,
    *,
    split: str | None = None,
    batch_size: int = 32,
    report_dir: str | os.PathLike | None = None,
    optimize: str | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Score a saved model on `split`: by default the test split, else validation, else all the images.

    `report_dir` gets a classifier's per-class table, confusion matrix and worst mistakes. `options` are arguments of
    `load_images`, or the config fields that a task is scored by, such as a GAN's `feature_model`.
    """
    data_options = {name: options.pop(name) for name in DATA_OPTIONS if name in options}
    if split is None:
        data_options["validation_share"] = 0
    network, task = open_trained(model, optimize, **options)
    splits = load_images(data, **task.data_options | data_options)
    task.check_source(data)
    if split is None:
        usable = [name for name in ("test", "validation", "train") if name in splits and task.can_score(splits[name])]
        name = usable[0] if usable else next(iter(splits))
        if name == "train":
            logger.warning(
                "Scoring every image, as the data has no held-out split. If the model was trained on this data, "
                "--split validation with training's data flags scores only the images that it left out."
            )
    elif (name := split_name(split) or split) not in splits:
        raise ValueError(f"the data has no {split!r} split, only {', '.join(splits)}")
    if isinstance(splits[name], IterableDataset):
        raise ValueError(
            "with streaming, evaluate scores only held-out splits: name the shards so, or pass --split validation"
        )
    scores = score(network, task, splits[name], batch_size, Path(report_dir) if report_dir else None)
    return {"task": task.name, "split": "all" if split is None and name == "train" else name, **scores}


def score(model: Any, task: Task, dataset: Dataset, batch_size: int, report_dir: Path | None = None) -> dict[str, Any]:
    if report_dir is not None and not task.has_report():
        raise ValueError(f"the {task.name} task has no report")
    rows, metric, summaries = task.rows(dataset), task.metric(), []
    loader = DataLoader(rows, task.scoring_batch_size(batch_size), collate_fn=task.collate)
    for batch in tqdm(loader, "Scoring", unit="batch", leave=False):
        with torch.no_grad():
            predictions, references = task.assess(model, send_to_device(batch, model.device))
        metric.add_batch(predictions=predictions.tolist(), references=references.tolist())
        if report_dir is not None:
            summaries.append((predictions.cpu(), references.cpu()))
    if report_dir is not None:
        report_dir.mkdir(parents=True, exist_ok=True)
        task.write_report(report_dir, rows, *map(torch.cat, zip(*summaries, strict=True)))
    return {"num_images": len(rows), **metric.compute(), **({"remark": task.remark} if task.remark else {})}
