"""Distillation: a teacher's probabilities for each training image, computed once, before the first step."""

import logging
import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from accelerate.utils import send_to_device
from datasets import Dataset, concatenate_datasets
from torch import Tensor
from torch.nn import functional as F
from transformers import AutoImageProcessor, AutoModelForImageClassification, PreTrainedConfig

from ..data.census import image_keys
from ..data.labels import format_list
from ..data.loading import Source, find_data
from ..data.rows import TEACHER, Example, ImageRows, pack_probabilities
from ..data.workers import read_batches
from ..hardware import resolve_device
from ..hub.loading import resolve_model_path
from ..models.auto import FAMILIES
from ..models.base_config import VisionConfig
from ..models.errors import InputError, as_input_error
from ..models.igpt_sampling import evaluation_mode
from ..models.images import read_image, to_pil
from ..models.losses import MULTI_LABEL
from ..tasks.task import Task, TaskData
from ..training.console import print_status
from .loading import Device, ModelSource, is_named, load_model
from .study import fast_precision

logger = logging.getLogger(__name__)

_BATCH_SIZE = 16
_LARGEST_SIDE = 256  # of a stored map of probabilities


def _stock_inputs(processor: Any, num_channels: int, examples: Sequence[Example]) -> dict[str, Tensor]:
    return dict(processor([to_pil(read_image(each.image, num_channels)) for each in examples], return_tensors="pt"))


def _is_stock_only(source: Any) -> bool:
    """Whether it is a model of transformers that no family here can run as it is."""
    if not is_named(source):
        return False
    with as_input_error(f"cannot load the teacher {source}", OSError, ValueError):
        saved, _ = PreTrainedConfig.get_config_dict(resolve_model_path(source))
    return bool(saved) and all(saved.get("model_type") != family.config_class.model_type for family in FAMILIES)


class Teacher(NamedTuple):
    model: Any
    inputs: Callable[[Sequence[Any]], Mapping[str, Tensor]]  # from images, by its own preprocessing
    batch_size: int
    num_workers: int | None = None

    @classmethod
    def load(cls, source: ModelSource, task: Task, device: Device) -> Self:
        if isinstance(source, torch.nn.Module):
            raise InputError("a bare model has no preprocessing; give the teacher as a Run, a Predictor or a folder")
        if task.is_classifier and _is_stock_only(source):
            return cls._stock(resolve_model_path(os.fspath(source)), device)  # type: ignore[arg-type]
        model, processor, own_task = load_model(source, None, device)
        if own_task is not task:
            has = f"is for {own_task.name}" if own_task else "has no trained head"
            raise InputError(f"the teacher {has}; train it for {task.name} first")
        size = task.inference(model.config, processor).batch_size(_BATCH_SIZE)
        return cls(model, TaskData(model.config, processor).collate_inputs, size)

    @classmethod
    def _stock(cls, source: str, device: Device) -> Self:
        saved, _ = PreTrainedConfig.get_config_dict(source)
        if not ("architecture" in saved or "ForImageClassification" in str(saved.get("architectures"))):
            raise InputError(f"the teacher {source} is no image classifier; train it for classification first")
        with as_input_error(f"cannot load the teacher {source}", OSError, ValueError, ImportError):
            processor = AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
            model, info = AutoModelForImageClassification.from_pretrained(
                source, dtype="float32", trust_remote_code=False, output_loading_info=True
            )
        if info["missing_keys"]:
            raise InputError(f"the teacher {source} lacks weights: {format_list(sorted(info['missing_keys']))}")
        model.to(resolve_device(device))
        return cls(model, partial(_stock_inputs, processor, getattr(model.config, "num_channels", 3)), _BATCH_SIZE)

    def order_for(self, names: list[str], problem_type: str | None) -> list[int]:
        """Which of its outputs each of the student's classes is."""
        config = self.model.config
        own = [str(config.id2label[index]) for index in range(config.num_labels)]
        lacks, adds = [name for name in names if name not in own], [name for name in own if name not in names]
        if lacks or adds or len(own) != len(names):
            differences = [f"{verb} {format_list(each)}" for verb, each in (("lacks", lacks), ("adds", adds)) if each]
            raise InputError(
                f"the teacher has other classes than the data: it {' and '.join(differences) or 'repeats one'}"
            )
        if (config.problem_type == MULTI_LABEL) != (problem_type == MULTI_LABEL):
            raise InputError("the teacher and the data must both be multi-label, or neither")
        return [own.index(name) for name in names]

    def soft_labels(
        self, images: Dataset, student: VisionConfig, num_needed: int = 0, seconds: float = math.inf
    ) -> Dataset:
        """With a column of probabilities, in the student's order of classes.

        After `seconds`, the images past the first `num_needed` that are still unread are left out.
        """
        deadline = time.monotonic() + seconds
        order, column = self.order_for(student.class_names, student.problem_type), list[bytes]()
        rows = ImageRows(images.select_columns("image"))
        batches = read_batches(rows, self.batch_size, self.inputs, "Teacher", self.model.device, self.num_workers)
        with evaluation_mode(self.model), fast_precision(self.model):
            for inputs in batches:
                logits = self.model(**send_to_device(inputs, self.model.device)).logits.float()[:, order]
                if logits.ndim == 4 and max(logits.shape[-2:]) > _LARGEST_SIDE:
                    logits = F.interpolate(
                        logits, [min(side, _LARGEST_SIDE) for side in logits.shape[-2:]], mode="area"
                    )
                column += map(
                    pack_probabilities, logits.sigmoid() if student.problem_type == MULTI_LABEL else logits.softmax(1)
                )
                if num_needed <= len(column) < len(images) and time.monotonic() > deadline:
                    logger.warning(f"The time limit leaves {len(images) - len(column):,} unlabelled images unread.")
                    break
        return images.select(range(len(column))).add_column(TEACHER, column)


def with_unlabelled(splits: Mapping[str, Dataset], source: Source | None, loading: dict[str, Any]) -> Dataset:
    """The training split, and the images of `source` that no split has. Its labels and its test split are not read."""
    train, skips_bad = splits["train"], bool(loading.get("skip_bad_images"))
    if source is None:
        return train
    found = find_data(source, holds_out=False, target="images", skip_bad_images=skips_bad).splits
    extra = found["train"] if "train" in found else next(iter(found.values()))
    is_new = ~np.isin(image_keys(extra), np.concatenate([image_keys(split) for split in splits.values()]))
    print_status(
        f"Distilling on {is_new.sum():,} unlabelled images too; {(~is_new).sum():,} more are in the data already."
    )
    if extra.features["image"] != train.features["image"]:
        with as_input_error("unlabelled_data must store its images as the data does", TypeError, ValueError):
            extra = extra.cast_column("image", train.features["image"])
    return (
        concatenate_datasets(
            [train, extra.select_columns("image").select(np.random.default_rng(0).permutation(np.flatnonzero(is_new)))]
        )
        if is_new.any()
        else train
    )
