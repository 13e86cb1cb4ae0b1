"""The `next-pixel` task: iGPT's autoregressive objective."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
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
from ..models.base_processor import VisionImageProcessor
from ..models.errors import InputError
from ..models.igpt_embeddings import decoding_steps
from ..models.igpt_heads import IGPTForCausalImageModeling
from ..models.losses import IGNORED
from ..plots.attention import heat_image, plot_surprise
from ..plots.scores import plot_titled
from ..plots.sheets import completion_sheet, contact_sheet, grey_out
from .base.data import Batch, TaskData
from .base.explanation import Explanation
from .base.inference import Model, SampleRequest, TaskInference
from .base.options import COMPLETE, CROPS_AND_COLORS, FINE_TUNING, FLIPS, TEMPERATURE, Option
from .base.results import Result, Samples, View
from .base.task import LOWER, Task
from .base.training import Duration, TaskDefaults, TaskTraining

_NUM_SAMPLES = 16
_NUM_COMPLETIONS = 6  # of each image
_MAX_CLASS_COLUMNS = 20  # up to so many classes, a sheet of samples has a column for each
_MAX_FRAMES = 96  # of an animation

PIXEL_METRICS = {"nats_per_pixel": LOWER, "bits_per_pixel": LOWER}
PIXEL_TRAINING_ARGUMENTS = (
    *FLIPS,
    *CROPS_AND_COLORS,
    *FINE_TUNING,
    "random_shift",
    "randaugment_magnitude",
    "label_smoothing_factor",
    "lora_rank",
)
PIXEL_SAMPLE_OPTIONS = (
    TEMPERATURE,
    Option(name="top_k", type=int, help="sample from this many likeliest colours (all)", minimum=1),
    Option(
        name="top_p",
        type=float,
        help="sample from the likeliest colours that add up to this probability (1)",
        minimum=0,
        maximum=1,
        excludes_minimum=True,
    ),
    COMPLETE,
    Option(
        name="keep",
        type=float,
        help="the fraction of each image's rows to keep, from the top",
        default=0.5,
        minimum=0,
        maximum=1,
        needs="complete",
        overruled_by="mask",
        label="Fraction of the rows to keep",
    ),
    Option(name="mask", type=str, help="an image that is white where to inpaint", takes_images=True, needs="complete"),
)


class NextPixelData(TaskData):
    @classmethod
    def config_for(
        cls, data: DatasetDict, label_map: LabelMap | None, overrides: dict[str, Any], start: VisionConfig | None
    ) -> dict[str, Any]:
        if not overrides.get("class_conditional"):
            return {}
        return {"id2label": classes_of(data["train"], overrides)}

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


class PixelTraining(TaskTraining):
    def choose_recipe(self, model: Model, processor: VisionImageProcessor, splits: DatasetDict) -> TaskDefaults:
        """The paper's optimiser, with a batch that a laptop can hold."""
        learning_rate = 3e-3 if model.config.hidden_size <= 1024 else 1e-3
        arguments = {
            "per_device_train_batch_size": 16,
            "per_device_eval_batch_size": 16,
            "learning_rate": learning_rate / 10 if self.request.is_pretrained else learning_rate,
            "adam_beta2": 0.95,
            "load_best_model_at_end": True,
            "auto_bf16": model.config.num_pixels > 128,
        }
        if not model.config.is_original:
            arguments["muon"] = True
        return TaskDefaults(Duration(epochs=5, min_steps=1000), arguments)


class NextPixelTraining(PixelTraining):
    def choose_recipe(self, model: Model, processor: VisionImageProcessor, splits: DatasetDict) -> TaskDefaults:
        defaults = super().choose_recipe(model, processor, splits)
        return replace(defaults, training_arguments={**defaults.training_arguments, "num_preview_images": 16})


@dataclass(eq=False)
class Likelihood(Result):
    """The negative log-likelihood of the image under an iGPT."""

    nats_per_pixel: float

    @property
    def bits_per_pixel(self) -> float:
        return self.nats_per_pixel / math.log(2)

    def _record(self) -> dict[str, Any]:
        return {"nats_per_pixel": self.nats_per_pixel, "bits_per_pixel": self.bits_per_pixel}

    def plot(self) -> Image.Image:
        return plot_titled(self.input, f"{self.bits_per_pixel:.2f} bits per pixel")


class SurpriseMap(Explanation):
    def plot(self) -> Image.Image:
        return plot_surprise(self.image, self.heat)

    def view(self) -> View:
        most = float(self.heat.max())
        caption = f"Each pixel's surprise, from 0 (black) to {most:.1f} nats (yellow)"
        return View([("What the model saw", self.image), (caption, heat_image(self.heat, 0, most))])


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

    def explain(self, model: Model, pixels: Tensor, label: str | None) -> Explanation:
        if label is not None:
            raise InputError(f"label={label!r} is not among the model's classes: it is no classifier")
        tokens = self.inputs(model, [Decoded(None, pixels)])["input_ids"]
        nats = self.surprise(model, tokens).view(self.processor.output_size or ())  # (height, width)
        return SurpriseMap(image=self.processor.decode(tokens)[0], heat=nats.cpu().numpy())

    def predict(self, model: Model, images: Sequence[Decoded], **options: Any) -> list[Likelihood]:
        tokens = self.inputs(model, images)["input_ids"]
        return [Likelihood(nats) for nats in self.surprise(model, tokens).mean(1).tolist()]

    def generate(self, model: Model, request: SampleRequest) -> Samples:
        """A new image is generated as the completion of an image of which nothing is kept."""
        if request.complete:
            originals = self.processor(request.complete)["input_ids"]  # (images, pixels)
            region = self.processor.region(request.keep, request.mask)  # (pixels,), true where to generate
            num_per_original = request.num_images or _NUM_COMPLETIONS
        else:
            originals = torch.zeros(1, self.config.num_pixels, dtype=torch.long)
            region = self.processor.region(keep=0)
            num_per_original = request.num_images or _NUM_SAMPLES
        tokens = originals.repeat_interleave(num_per_original, dim=0)
        class_ids = self._class_ids(request, len(tokens))
        images = self.processor.decode(self._complete(model, tokens, region, class_ids, request))

        is_hidden = region.view(self.processor.output_size).numpy()  # (height, width)
        original_images = self.processor.decode(originals)
        shows_every_class = class_ids is not None and request.label is None
        has_class_columns = shows_every_class and self.config.num_labels <= _MAX_CLASS_COLUMNS

        def make_sheet(shown: list[Image.Image]) -> Image.Image:
            if request.complete:
                return completion_sheet(original_images, is_hidden, shown)
            return contact_sheet(shown, self.config.num_labels if has_class_columns else None)

        frames = []
        if request.animation:
            for is_pending in self._pending_pixels(is_hidden):
                frames.append(make_sheet([grey_out(image, is_pending) for image in images]))
        captioned = []
        if request.complete:
            captioned = _caption_completions(original_images, is_hidden, images)
        elif class_ids is not None:
            names = [self.config.class_names[class_id] for class_id in class_ids.tolist()]
            captioned = list(zip(names, images, strict=True))
        return Samples(images, request.seed, make_sheet(images), _frames=frames, _captioned=captioned)

    def _complete(
        self, model: Model, tokens: Tensor, region: Tensor, class_ids: Tensor | None, request: SampleRequest
    ) -> Tensor:
        options: dict[str, Any] = {
            "temperature": request.temperature,
            "top_k": request.top_k,
            "top_p": request.top_p,
            "progress": request.progress,
            "generator": torch.Generator().manual_seed(request.seed),
        }
        if request.guidance_scale != 1:
            options["guidance_scale"] = request.guidance_scale
        batches = []
        for rows in torch.arange(len(tokens)).split(request.batch_size):
            if class_ids is not None:
                options["class_ids"] = class_ids[rows]
            batches.append(model._complete(tokens[rows], region, **options))
        return torch.cat(batches)

    def _pending_pixels(self, is_hidden: np.ndarray) -> list[np.ndarray]:
        """For each frame of an animation, a (height, width) mask of the pixels that are still to be generated."""
        steps = decoding_steps(self.config, torch.arange(is_hidden.size)).view(is_hidden.shape).numpy()  # type: ignore[arg-type]
        first_step = steps[is_hidden].min(initial=steps.max())
        shown_steps = np.unique(np.linspace(first_step, steps.max(), _MAX_FRAMES).round())
        return [is_hidden & (steps > step) for step in shown_steps]

    def _class_ids(self, request: SampleRequest, num_images: int) -> Tensor | None:
        """The class asked for. Without one, new images cycle through the classes, and completions take none."""
        if request.label is None:
            if not self.config.class_conditional or request.complete:
                return None
            return torch.arange(num_images) % self.config.num_labels
        label = str(request.label)
        if not self.config.class_conditional:
            raise InputError("this model was not trained with class_conditional, so it takes no label")
        if label not in self.config.class_names:
            raise InputError(f"the model has no class {label!r}, only {', '.join(self.config.class_names)}")
        return torch.full((num_images,), self.config.class_names.index(label))


def _caption_completions(
    originals: list[Image.Image], is_hidden: np.ndarray, completions: list[Image.Image]
) -> list[tuple[str, Image.Image]]:
    """Each original, then the part of it that was kept, then its completions."""
    num_per_original = len(completions) // len(originals)
    captioned = []
    for row, original in enumerate(originals):
        captioned += [("Original", original), ("Kept", grey_out(original, is_hidden))]
        for column in range(num_per_original):
            captioned.append((f"Sample {column + 1}", completions[row * num_per_original + column]))
    return captioned


NEXT_PIXEL = Task(
    name="next-pixel",
    model_classes=(IGPTForCausalImageModeling,),
    default_model="igpt-wave-nano",
    metrics=PIXEL_METRICS,
    data=NextPixelData,
    training=NextPixelTraining,
    inference=NextPixelInference,
    usage=auto_class_usage(
        "unconditional-image-generation",
        "AutoModelForCausalLM",
        'processor.decode(model.sample())[0].save("sample.png")',
    ),
    training_arguments=(*PIXEL_TRAINING_ARGUMENTS, "num_preview_images"),
    sample_options=(
        *PIXEL_SAMPLE_OPTIONS,
        Option(
            name="label",
            type=str,
            help="the class to generate, for a class-conditional model",
            needs_choices_for="label",
            label="Class",
        ),
        Option(
            name="guidance_scale",
            type=float,
            help="over 1 makes the class show more",
            default=1.0,
            minimum=0,
            needs_choices_for="label",
            label="Guidance for the class",
        ),
        Option(name="animation", type=str, help="a GIF file that shows the images as they appear", is_for_files=True),
    ),
    page_tabs=("generate", "complete", "predict"),
    num_card_samples=16,
    remark="Likelihoods are over this model's palette indices: they do not compare across palettes or image sizes.",
)
