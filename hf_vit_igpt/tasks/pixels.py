"""What the two iGPT objectives share: likelihood scores, training defaults and sheets of samples."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F
from transformers import TrainerCallback

from ..data.rows import Example
from ..metrics.base import LocalMetric
from ..metrics.likelihood import PixelLikelihood
from ..models.igpt_sampling import Progress
from ..models.losses import IGNORED
from ..plots.sheets import contact_sheet
from ..training.arguments import VisionTrainingArguments
from ..training.task import Task


@dataclass
class SampleRequest:
    num_images: int | None = None  # for each picture to complete, or in all
    seed: int = 0
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    label: str | None = None
    complete: Sequence[str | os.PathLike] = ()
    keep: float = 0.5
    mask: str | os.PathLike | None = None
    batch_size: int = 64
    progress: Progress = field(default=iter)

    def __post_init__(self) -> None:
        if self.mask is not None and not self.complete:
            raise ValueError("mask marks a region of a picture: name that picture with complete")
        if min(self.batch_size, 1 if self.num_images is None else self.num_images) < 1:
            raise ValueError("num_images and batch_size must be at least 1")

    def choice_options(self) -> dict[str, Any]:
        generator = torch.Generator().manual_seed(self.seed)
        return {name: getattr(self, name) for name in ("temperature", "top_k", "top_p", "progress")} | {
            "generator": generator
        }


class PixelTask(Task):
    main_metric = "nats_per_pixel"
    other_metrics = ("bits_per_pixel",)
    unsupported: ClassVar[tuple[str, ...]] = ("mixup_alpha", "cutmix_alpha", "class_weights", "random_erasing")
    remark = "Likelihoods are over this model's palette indices: they do not compare across palettes or image sizes."

    def default_arguments(self, pretrained: bool, num_images: int) -> dict[str, Any]:
        """The paper's optimiser, with a batch that a laptop can hold."""
        batch_size = 16
        rate = 3e-3 if self.config.hidden_size <= 1024 else 1e-3
        return {
            "per_device_train_batch_size": batch_size,
            "per_device_eval_batch_size": batch_size,
            "num_train_epochs": max(5, math.ceil(1000 / math.ceil(num_images / batch_size))),
            "learning_rate": rate / 10 if pretrained else rate,
            "adam_beta2": 0.95,
            "load_best_model_at_end": True,
            "auto_bf16": self.config.num_pixels > 128,
        }

    def metric(self) -> LocalMetric:
        return PixelLikelihood()

    def summarise(self, logits: Tensor, batch: dict[str, Any]) -> tuple[Tensor, Tensor]:
        labels = batch["labels"]
        nats = F.cross_entropy(logits.float().flatten(0, 1), labels.flatten(), reduction="none").view_as(labels)
        return nats.sum(1), (labels != IGNORED).sum(1)

    def tokens(self, examples: Sequence[Example]) -> Tensor:
        return self.collate_inputs(examples)["input_ids"]

    @staticmethod
    def likelihood_records(nats_per_pixel: Tensor) -> list[dict[str, float]]:
        return [{"nats_per_pixel": nats, "bits_per_pixel": nats / math.log(2)} for nats in nats_per_pixel.tolist()]

    def completion_sheet(self, originals: Tensor, region: Tensor, endings: Tensor) -> Image.Image:
        """A row for each picture: itself, the part that the model saw, then its endings."""
        per_picture = len(endings) // len(originals)
        cover = Image.fromarray(region.view(self.processor.output_size).numpy())
        pictures = []
        for original, own_endings in zip(self.processor.decode(originals), endings.split(per_picture), strict=True):
            seen = Image.composite(Image.new("RGB", original.size, "lightsteelblue"), original.convert("RGB"), cover)
            pictures += [original, seen, *self.processor.decode(own_endings)]
        return contact_sheet(pictures, 2 + per_picture)


class Previews(TrainerCallback):
    """Draws from the same seed at every evaluation, so that the sheets show the model's progress alone."""

    def __init__(self, task: Task, args: VisionTrainingArguments) -> None:
        self.task, self.request = task, SampleRequest(args.num_preview_images, args.seed)

    def on_evaluate(self, args: Any, state: Any, control: Any, model: Any = None, **kwargs: Any) -> None:
        if state.is_world_process_zero:
            path = Path(args.output_dir) / "samples" / f"step-{state.global_step:06d}.png"
            path.parent.mkdir(exist_ok=True)
            self.task.draw(model, self.request).save(path)
