"""The `next-pixel` task: iGPT's autoregressive objective."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from datasets import Dataset, DatasetDict
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from ..data.classes import classes_of, labelled_rows
from ..data.decoding import Decoded
from ..data.label_maps import LabelMap
from ..data.labels import is_multi_label
from ..data.rows import Example, ImageRows
from ..hub.model_card import auto_class_usage
from ..metrics.base import LocalMetric
from ..metrics.likelihood import PixelLikelihood
from ..models.base_config import VisionConfig
from ..models.errors import InputError
from ..models.igpt_embeddings import turns
from ..models.igpt_heads import IGPTForCausalImageModeling
from ..models.losses import IGNORED
from ..plots.sheets import completion_sheet, contact_sheet, grey_out
from .results import Likelihood, Samples
from .task import (
    CROPS_AND_COLORS,
    FINE_TUNING,
    FLIPS,
    LOWER,
    Batch,
    Duration,
    Model,
    SampleRequest,
    Task,
    TaskData,
    TaskInference,
)

_MAX_COLUMNS, _MAX_FRAMES = 20, 96

PIXEL_METRICS = {"nats_per_pixel": LOWER, "bits_per_pixel": LOWER}
PIXEL_TRAINING_OPTIONS = (
    *(*FLIPS, *CROPS_AND_COLORS, *FINE_TUNING, "random_shift", "randaugment_magnitude"),
    *("label_smoothing_factor", "lora_rank"),
)
PIXEL_SAMPLE_OPTIONS = ("temperature", "top_k", "top_p", "complete", "keep", "mask")


class PixelData(TaskData):
    def defaults(self, pretrained: bool) -> tuple[Duration, dict[str, Any]]:
        """The paper's optimiser, with a batch that a laptop can hold."""
        learning_rate = 3e-3 if self.config.hidden_size <= 1024 else 1e-3
        return Duration(5, 1000), {
            "per_device_train_batch_size": 16,
            "per_device_eval_batch_size": 16,
            "learning_rate": learning_rate / 10 if pretrained else learning_rate,
            "adam_beta2": 0.95,
            "load_best_model_at_end": True,
            "auto_bf16": self.config.num_pixels > 128,
        } | ({} if self.config.is_original else {"muon": True})


class NextPixelData(PixelData):
    @classmethod
    def config_for(
        cls, data: DatasetDict, label_map: LabelMap | None, overrides: dict[str, Any], start: VisionConfig | None
    ) -> dict[str, Any]:
        return {"id2label": classes_of(data["train"], overrides)} if overrides.get("class_conditional") else {}

    def defaults(self, pretrained: bool) -> tuple[Duration, dict[str, Any]]:
        duration, defaults = super().defaults(pretrained)
        return duration, defaults | {"num_preview_images": 16}

    def rows(self, dataset: Dataset) -> ImageRows:
        if not self.config.class_conditional or "label" not in dataset.features:
            return ImageRows(dataset)
        if is_multi_label(dataset):
            raise InputError("class_conditional needs one label for each image, not a list")
        return labelled_rows(dataset, self.config)

    def collate(self, examples: Sequence[Example]) -> Batch:
        tokens = self.collate_inputs(examples)["input_ids"]
        batch = {"input_ids": tokens, "labels": tokens}
        # Scores leave the class out, so that they are likelihoods of the image alone, as other models' are.
        if examples[0].training and examples[0].label is not None:
            batch["class_ids"] = torch.tensor([example.label for example in examples])
        return batch


class NextPixelInference(TaskInference):
    def metric(self) -> LocalMetric:
        return PixelLikelihood()

    def summarise(self, logits: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        labels = batch["labels"]
        nats = F.cross_entropy(logits.float().flatten(0, 1), labels.flatten(), reduction="none").view_as(labels)
        return nats.sum(1), (labels != IGNORED).sum(1)

    def surprise(self, model: Model, tokens: Tensor) -> Tensor:
        """Nats for each pixel, (batch, pixels)."""
        return F.cross_entropy(model(tokens).logits.float().mT, tokens, reduction="none")

    def choices(self) -> dict[str, list[str]]:
        return {"label": self.config.class_names} if self.config.class_conditional else {}

    def explains(self, model: Model) -> bool:
        return True

    def predict(self, model: Model, images: Sequence[Decoded], **options: Any) -> list[Likelihood]:
        tokens = self.inputs(model, images)["input_ids"]
        return [Likelihood(nats) for nats in self.surprise(model, tokens).mean(1).tolist()]

    def generate(self, model: Model, request: SampleRequest) -> Samples:
        """New images are completions of nothing."""
        if request.complete:
            originals, region = (
                self.processor(request.complete)["input_ids"],
                self.processor.region(request.keep, request.mask),
            )
        else:
            originals, region = torch.zeros(1, self.config.num_pixels, dtype=torch.long), self.processor.region(keep=0)
        per_original = request.num_images or (6 if request.complete else 16)
        pixels = originals.repeat_interleave(per_original, dim=0)
        class_ids, parts = self._class_ids(request, len(pixels)), []
        options = {name: getattr(request, name) for name in ("temperature", "top_k", "top_p", "progress")}
        options |= {} if request.guidance_scale == 1 else {"guidance_scale": request.guidance_scale}
        options["generator"] = torch.Generator().manual_seed(request.seed)
        for rows in torch.arange(len(pixels)).split(request.batch_size):
            classes = {} if class_ids is None else {"class_ids": class_ids[rows]}
            parts.append(model._complete(pixels[rows], region, **classes, **options))
        images = self.processor.decode(torch.cat(parts))
        by_class = class_ids is not None and request.label is None and self.config.num_labels <= _MAX_COLUMNS
        hidden, given = region.view(self.processor.output_size).numpy(), self.processor.decode(originals)

        def sheet(shown: list[Image.Image]) -> Image.Image:
            if request.complete:
                return completion_sheet(given, hidden, shown)
            return contact_sheet(shown, self.config.num_labels if by_class else None)

        frames = []
        if request.animation:
            times = turns(self.config, torch.arange(hidden.size)).view(hidden.shape).numpy()  # type: ignore[arg-type]
            moments = np.unique(np.linspace(times[hidden].min(initial=times.max()), times.max(), _MAX_FRAMES).round())
            frames = [sheet([grey_out(image, hidden & (times > moment)) for image in images]) for moment in moments]
        return Samples(images, request.seed, sheet(images), _frames=frames)

    def _class_ids(self, request: SampleRequest, num_images: int) -> Tensor | None:
        """The class asked for. Without one, new images take the classes in turn, and completions take none."""
        label = None if request.label is None else str(request.label)
        if label is None:
            in_turn = self.config.class_conditional and not request.complete
            return torch.arange(num_images) % self.config.num_labels if in_turn else None
        if not self.config.class_conditional:
            raise InputError("this model was not trained with class_conditional, so it takes no label")
        if label not in self.config.class_names:
            raise InputError(f"the model has no class {label!r}, only {', '.join(self.config.class_names)}")
        return torch.full((num_images,), self.config.class_names.index(label))


NEXT_PIXEL = Task(
    name="next-pixel",
    model_classes=(IGPTForCausalImageModeling,),
    default_model="igpt-wave-nano",
    metrics=PIXEL_METRICS,
    data=NextPixelData,
    inference=NextPixelInference,
    usage=auto_class_usage(
        "unconditional-image-generation",
        "AutoModelForCausalLM",
        'processor.decode(model.sample())[0].save("sample.png")',
    ),
    training_options=(*PIXEL_TRAINING_OPTIONS, "num_preview_images"),
    sample_options=(*PIXEL_SAMPLE_OPTIONS, "label", "guidance_scale", "animation"),
    page_tabs=("generate", "complete", "predict"),
    num_card_samples=16,
    remark="Likelihoods are over this model's palette indices: they do not compare across palettes or image sizes.",
)
