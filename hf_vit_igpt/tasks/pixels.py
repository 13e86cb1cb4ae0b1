"""What the two iGPT objectives share: likelihood scores, training defaults and sheets of samples."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from ..data.rows import Example
from ..metrics.base import LocalMetric
from ..metrics.likelihood import PixelLikelihood
from ..models.losses import IGNORED
from ..plots.sheets import contact_sheet
from ..training.task import Task


class PixelTask(Task):
    main_metric = "nats_per_pixel"
    other_metrics = ("bits_per_pixel",)
    unsupported: ClassVar[tuple[str, ...]] = ("mixup_alpha", "cutmix_alpha", "class_weights", "random_erasing")
    draw_options = ("top_k", "top_p", "label", "complete", "keep", "mask")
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
