"""`evaluate`: a model's scores on one split."""

import copy
import logging
import os
from typing import Any

import torch
from accelerate.utils import send_to_device
from datasets import Dataset, IterableDataset
from torch.utils.data import DataLoader
from tqdm import tqdm

from ..data.loading import DATA_OPTIONS, Source, find_data
from ..data.splits import SPLITS, split_name
from ..models.base_processor import VisionImageProcessor
from ..models.errors import InputError
from ..models.igpt_sampling import inference
from ..outputs.files import Content, write
from ..outputs.folders import OutputFolder
from ..outputs.ownership import REPORT, REPORT_FILES
from ..tasks.task import Learning, Model, Task, Use
from ..training.scoring import Scorer
from .loading import Device, ModelSource, load_model
from .process_state import leaving_no_trace

logger = logging.getLogger(__name__)


@leaving_no_trace()
def evaluate(
    model: ModelSource,
    data: Source,
    *,
    split: str | None = None,
    processor: VisionImageProcessor | None = None,
    device: Device = None,
    optimize: str | None = None,
    batch_size: int = 32,
    report_dir: str | os.PathLike | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Score a model, and return what `hf-vit-igpt evaluate` prints.

    Args:
        model: As for `Predictor`, with `processor`, `device`, `optimize` and `batch_size`; or a `Predictor`.
        data: Anything that `load_images` takes.
        split: By default the test split, else the validation split, else all the images.
        report_dir: Gets a classifier's scores by class, confusion matrix and worst mistakes.
        **options: Arguments of `load_images`, an IPT's `restorations`, or a GAN's `feature_model` and
            `feature_image_size`.
    """
    data_options = {name: options.pop(name) for name in DATA_OPTIONS if name in options}
    if split is None:
        data_options["validation_fraction"] = 0
    loaded = load_model(model, processor, device, optimize, **options)
    task, config = loaded.trained_task(), copy.deepcopy(loaded.model.config)  # unnamed classes get the data's names
    if report_dir is not None and not task.has_report:
        raise InputError(f"the {task.name} task has no report")
    if folder := report_dir and OutputFolder(report_dir):
        folder.check(REPORT_FILES)
    learning = task.learning(config, loaded.processor)
    found = find_data(data, **learning.data_options | data_options)
    splits = found.splits
    if found.legend is not None:
        learning.check_legend(found.legend)
    if split is None:
        usable = [name for name in reversed(SPLITS) if name in splits and learning.can_score(splits[name])]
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
    use = task.use(config, loaded.processor)
    scores, report = score(loaded.model, task, learning, use, splits[name], batch_size, bool(folder))
    if folder:
        with folder.replacing(REPORT) as staging:
            for file, content in report.items():
                write(staging / file, content)
    return {"task": task.name, "split": "all" if split is None and name == "train" else name, **scores}


def score(
    model: Model, task: Task, learning: Learning, use: Use, dataset: Dataset, batch_size: int, with_report: bool
) -> tuple[dict[str, Any], dict[str, Content]]:
    """The scores, and the files of the report."""
    rows, scorer, summaries = learning.rows(dataset), Scorer(use), []
    batches = DataLoader(rows, use.batch_size(batch_size), collate_fn=learning.collate)
    with inference(model):
        for batch in tqdm(batches, "Scoring", unit="batch", leave=False, delay=2, disable=None):
            summary = scorer.add(model, send_to_device(batch, model.device))
            summaries += [send_to_device(summary, "cpu")] * with_report
    scores = {"num_images": len(rows), **scorer.compute(), **({"remark": task.remark} if task.remark else {})}
    return scores, use.report(rows, *map(torch.cat, zip(*summaries, strict=True))) if with_report else {}
