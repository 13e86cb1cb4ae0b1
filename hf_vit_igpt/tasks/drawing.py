"""What a generative task is asked to draw, by the user or during training."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback

from ..models.igpt_sampling import Progress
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
    interpolate: int | None = None  # pictures in a row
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


class Previews(TrainerCallback):
    """Draws from the same seed at every evaluation, so that the sheets show the model's progress alone."""

    def __init__(self, task: Task, args: VisionTrainingArguments) -> None:
        self.task, self.request = task, SampleRequest(args.num_preview_images, args.seed)

    def on_evaluate(self, args: Any, state: Any, control: Any, model: Any = None, **kwargs: Any) -> None:
        if state.is_world_process_zero:
            path = Path(args.output_dir) / "samples" / f"step-{state.global_step:06d}.png"
            path.parent.mkdir(exist_ok=True)
            self.task.draw(model, self.request).save(path)
