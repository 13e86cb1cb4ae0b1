"""Distillation: a teacher's soft labels for each training image, computed once, before the first step."""

import logging
import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from datasets import Dataset, concatenate_datasets
from torch import Tensor
from torch.nn import functional as F
from transformers import AutoImageProcessor, BaseImageProcessor, PreTrainedModel

from ..console import print_status
from ..data.groups import group_numbers, with_groups
from ..data.image_keys import image_keys
from ..data.labels import format_list
from ..data.loading import Source, find_data
from ..data.rows import TEACHER, Example, ImageRows, pack_probabilities
from ..hardware import resolve_device
from ..hub.loading import read_config, resolve_model_path
from ..hub_errors import explain_hub_errors
from ..models.auto import FAMILIES
from ..models.base_config import VisionConfig
from ..models.base_processor import VisionImageProcessor
from ..models.errors import InputError, as_input_error
from ..models.image_files import PixelRanges
from ..models.images import read_image, to_pil
from ..models.losses import MULTI_LABEL
from ..tasks.base.data import TaskData
from ..tasks.base.features import fast_autocast, map_batches
from ..tasks.base.task import Task
from ..tasks.loading import Device, ModelSource, load_model

logger = logging.getLogger(__name__)

_BATCH_SIZE = 16
_MAX_MAP_SIDE = 640  # of the soft labels that are stored for a segmenter


@dataclass(frozen=True, kw_only=True)
class Teacher:
    model: PreTrainedModel
    processor: BaseImageProcessor
    batch_size: int

    @classmethod
    def load(cls, source: ModelSource, task: Task, device: Device) -> Self:
        if isinstance(source, torch.nn.Module):
            raise InputError("a bare model has no preprocessing; give the teacher as a Run, a Predictor or a folder")
        if task.stock_teacher_class is not None and isinstance(source, str | os.PathLike):
            path = resolve_model_path(source)
            if _is_foreign_architecture(read_config(path)):
                return cls._load_stock(path, task, device)
        model, processor, teacher_task = load_model(source, None, device)
        if teacher_task is not task:
            reason = "has no trained head" if teacher_task is None else f"is for {teacher_task.name}"
            raise InputError(f"the teacher {reason}; train it for {task.name} first")
        batch_size = task.inference(model.config, processor).batch_size(_BATCH_SIZE)
        return cls(model=model, processor=processor, batch_size=batch_size)

    @classmethod
    def _load_stock(cls, source: str, task: Task, device: Device) -> Self:
        saved_config = read_config(source)
        head_name = task.stock_teacher_class.__name__.removeprefix("AutoModel")  # such as ForImageClassification
        is_timm_model = "architecture" in saved_config
        if not is_timm_model and head_name not in str(saved_config.get("architectures")):
            raise InputError(f"the teacher {source} has no head for {task.name}; train it for that first")
        with (
            as_input_error(f"cannot load the teacher {source}", OSError, ValueError, ImportError),
            explain_hub_errors(source),
        ):
            processor = AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
            model, loading_info = task.stock_teacher_class.from_pretrained(
                source, dtype="float32", trust_remote_code=False, output_loading_info=True
            )
        if loading_info["missing_keys"]:
            raise InputError(f"the teacher {source} lacks weights: {format_list(sorted(loading_info['missing_keys']))}")
        return cls(model=model.to(resolve_device(device)), processor=processor, batch_size=_BATCH_SIZE)

    def _collator(self, pixel_ranges: PixelRanges) -> Callable[[Sequence[Example]], Mapping[str, Tensor]]:
        """The teacher's own preprocessing. A stock processor needs 8 bits, so deeper images are scaled first."""
        if isinstance(self.processor, VisionImageProcessor):
            return TaskData(self.model.config, self.processor).collate_inputs
        num_channels = getattr(self.model.config, "num_channels", 3)
        return partial(_collate_for_stock_model, self.processor, num_channels, pixel_ranges)

    def match_classes(self, student: VisionConfig) -> list[int]:
        """For each of the student's classes, the index of the teacher's output for it."""
        config = self.model.config
        teacher_names = [str(config.id2label[index]) for index in range(config.num_labels)]
        if sorted(teacher_names) != sorted(student.class_names):
            missing = [name for name in student.class_names if name not in teacher_names]
            extra = [name for name in teacher_names if name not in student.class_names]
            differences = [
                f"{verb} {format_list(names)}" for verb, names in (("lacks", missing), ("adds", extra)) if names
            ]
            reason = " and ".join(differences) or "repeats one"
            raise InputError(f"the teacher has other classes than the data: it {reason}")
        if (config.problem_type == MULTI_LABEL) != (student.problem_type == MULTI_LABEL):
            raise InputError("the teacher and the data must both be multi-label, or neither")
        return [teacher_names.index(name) for name in student.class_names]

    def add_soft_labels(
        self,
        images: Dataset,
        student: VisionConfig,
        *,
        pixel_ranges: PixelRanges | None = None,
        num_required: int = 0,
        max_seconds: float = math.inf,
        num_workers: int | None = None,
    ) -> Dataset:
        """The images with a column of the teacher's probabilities, in the student's order of classes.

        After `max_seconds`, those past the first `num_required` that are still unread are left out. `pixel_ranges`
        are those of the student's processor.
        """
        deadline = time.monotonic() + max_seconds
        class_order = self.match_classes(student)

        def predict(inputs: Mapping[str, Tensor]) -> Tensor:
            with fast_autocast(self.model):
                logits = self.model(**inputs).logits
            logits = logits.float()[:, class_order]  # (batch, classes), or (batch, classes, height, width)
            if logits.ndim == 4 and max(logits.shape[-2:]) > _MAX_MAP_SIDE:
                logits = F.interpolate(logits, [min(side, _MAX_MAP_SIDE) for side in logits.shape[-2:]], mode="area")
            return logits.sigmoid() if student.problem_type == MULTI_LABEL else logits.softmax(1)

        soft_labels: list[bytes] = []
        for probabilities in map_batches(
            self.model,
            ImageRows(images.select_columns("image")),
            collate=self._collator(pixel_ranges or {}),
            forward=predict,
            title="Teacher",
            batch_size=self.batch_size,
            num_workers=num_workers,
        ):
            soft_labels += map(pack_probabilities, probabilities)
            if num_required <= len(soft_labels) < len(images) and time.monotonic() > deadline:
                logger.warning(f"The time limit leaves {len(images) - len(soft_labels):,} unlabelled images unread.")
                break
        return images.select(range(len(soft_labels))).add_column(TEACHER, soft_labels)


def _is_foreign_architecture(saved_config: dict[str, Any]) -> bool:
    """Whether the config is another library's, and not one that this package saved."""
    own_types = {family.config_class.model_type for family in FAMILIES}
    return bool(saved_config) and saved_config.get("model_type") not in own_types


def _collate_for_stock_model(
    processor: BaseImageProcessor, num_channels: int, pixel_ranges: PixelRanges, examples: Sequence[Example]
) -> dict[str, Tensor]:
    images = [to_pil(read_image(example.image, num_channels, pixel_ranges=pixel_ranges)) for example in examples]
    return dict(processor(images, return_tensors="pt"))


def add_unlabelled_images(splits: Mapping[str, Dataset], source: Source, skip_bad_images: bool) -> Dataset:
    """The training split, followed by the images of `source` that no split has.

    The labels of `source` and its test split are not read.
    """
    train = splits["train"]
    source_splits = find_data(source, holds_out=False, target="images", skip_bad_images=skip_bad_images).splits
    unlabelled = source_splits["train"] if "train" in source_splits else next(iter(source_splits.values()))
    known_keys = np.concatenate([image_keys(split) for split in splits.values()])
    is_new = ~np.isin(image_keys(unlabelled), known_keys)
    print_status(
        f"Distilling on {is_new.sum():,} unlabelled images too; {(~is_new).sum():,} more are in the data already."
    )
    if not is_new.any():
        return train
    if unlabelled.features["image"] != train.features["image"]:
        with as_input_error("unlabelled_data must store its images as the data does", TypeError, ValueError):
            unlabelled = unlabelled.cast_column("image", train.features["image"])
    # They are shuffled, so that a time limit which cuts them short keeps a fair sample.
    new_rows = np.random.default_rng(0).permutation(np.flatnonzero(is_new))
    unlabelled = unlabelled.select_columns("image").select(new_rows)
    groups = np.concatenate([group_numbers(train), len(train) + np.arange(len(unlabelled))])
    return with_groups(concatenate_datasets([train, unlabelled]), groups)
