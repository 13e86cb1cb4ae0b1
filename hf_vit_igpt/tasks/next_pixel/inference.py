"""Scoring images under an iGPT."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from PIL import Image
from torch import Tensor

from ...data.decoding import Decoded
from ...metrics.base import LocalMetric
from ...metrics.likelihood import PixelLikelihood, likelihood_scores
from ...models.errors import InputError
from ...models.igpt_likelihood import nats_in_tiles, pixel_nats
from ...models.igpt_processor import IGPTImageProcessor
from ...models.losses import IGNORED
from ...plots.attention import heat_image, plot_surprise
from ...plots.scores import plot_titled
from ..base.data import Batch
from ..base.explanation import Explanation
from ..base.inference import Model, SampleRequest, TaskInference
from ..base.results import Result, Samples, View
from .generation import generate_samples


@dataclass(eq=False)
class Likelihood(Result):
    """The negative log-likelihood of the image under an iGPT."""

    nats_per_pixel: float
    num_channels: int | None = None  # of a full-colour model

    @property
    def bits_per_pixel(self) -> float:
        return self.nats_per_pixel / math.log(2)

    @property
    def bits_per_dim(self) -> float | None:
        """The bits of one 8-bit value, or None for a model with a palette."""
        return self._record().get("bits_per_dim")

    def _record(self) -> dict[str, Any]:
        return likelihood_scores(self.nats_per_pixel, self.num_channels)

    def plot(self) -> Image.Image:
        if self.bits_per_dim is not None:
            return plot_titled(self.input, f"{self.bits_per_dim:.2f} bits per dimension")
        return plot_titled(self.input, f"{self.bits_per_pixel:.2f} bits per pixel")


class SurpriseMap(Explanation):
    def plot(self) -> Image.Image:
        return plot_surprise(self.image, self.heat)

    def view(self) -> View:
        most = float(self.heat.max())
        caption = f"Each pixel's surprise, from 0 (black) to {most:.1f} nats (yellow)"
        return View([("What the model saw", self.image), (caption, heat_image(self.heat, 0, most))])


class NextPixelInference(TaskInference):
    processor: IGPTImageProcessor

    @property
    def _num_channels(self) -> int | None:
        return self.config.color_channels if self.config.full_color else None

    def metric(self) -> LocalMetric:
        return PixelLikelihood(self._num_channels)

    def assess(self, model: Model, batch: Batch) -> tuple[Tensor, Tensor]:
        if "image_sizes" not in batch:
            return super().assess(model, batch)
        return self.surprise(model, batch).sum(1), (batch["labels"] != IGNORED).sum(1)

    def summarise(self, logits: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        labels = batch["labels"]
        return pixel_nats(self.config, logits, labels).sum(1), (labels != IGNORED).sum(1)

    def surprise(self, model: Model, inputs: Batch) -> Tensor:
        """Nats for each pixel, (batch, pixels)."""
        return nats_in_tiles(model, inputs["input_ids"], model.igpt.check_size(inputs.get("image_sizes")))

    def embed(self, model: Model, images: Sequence[Decoded], layer: int = -1) -> Tensor:
        """At the training size, as a classifier sees them. A whole photo's hidden states would not fit in memory."""
        resizing = self.processor if self.processor.do_resize else self.processor.replace(do_resize=True)
        return TaskInference(self.config, resizing).embed(model, images, layer)

    def choices(self) -> dict[str, list[str]]:
        return {"label": self.config.class_names} if self.config.class_conditional else {}

    def explains(self, model: Model) -> bool:
        return True

    def explain(self, model: Model, pixels: Tensor, label: str | None) -> Explanation:
        if label is not None:
            raise InputError(f"label={label!r} is not among the model's classes: it is no classifier")
        inputs = self.inputs(model, [Decoded(None, pixels)])
        size = model.igpt.check_size(inputs.get("image_sizes"))
        nats = self.surprise(model, inputs).view(size)
        return SurpriseMap(image=self.processor.decode(inputs["input_ids"], size)[0], heat=nats.cpu().numpy())

    def predict(self, model: Model, images: Sequence[Decoded], **options: Any) -> list[Likelihood]:
        nats = self.surprise(model, self.inputs(model, images)).mean(1)
        return [Likelihood(each, self._num_channels) for each in nats.tolist()]

    def generate(self, model: Model, request: SampleRequest) -> Samples:
        return generate_samples(model, self.processor, request)
