"""The `gan` task: TransGAN's generator against its discriminator."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from datasets import DatasetDict
from PIL import Image
from torch import Tensor
from transformers import AutoModel

from ..data.decoding import Decoded
from ..data.rows import Example
from ..hub.loading import load_processor, load_weights, resolve_model_path, saved_family
from ..hub.model_card import auto_class_usage
from ..metrics.base import LocalMetric
from ..metrics.frechet import FrechetDistance
from ..models.base_processor import VisionImageProcessor
from ..models.errors import InputError
from ..models.remote_code import LOCAL_PATH
from ..models.transgan import TransGANModel
from ..plots.scores import plot_titled
from ..plots.sheets import contact_sheet
from .base.data import REFERENCES, Batch, TaskData
from .base.inference import Model, SampleRequest, TaskInference
from .base.options import CROPS_AND_COLORS, FLIPS, TEMPERATURE, Option
from .base.results import Result, Samples
from .base.task import LOWER, Task
from .base.training import Duration, TaskDefaults, TaskTraining

_MAX_SMALL_WIDTH = 256
_NUM_SAMPLES = 16
_NUM_INTERPOLATED_ROWS = 6


class GANData(TaskData):
    def step_inputs(self, step: int) -> dict[str, Any]:
        return {"train_generator": (step + 1) % self.config.steps_per_generator_step == 0}

    def collate(self, examples: Sequence[Example]) -> Batch:
        batch = self.collate_inputs(examples)
        if not examples[0].training:  # each real image is paired with the latent of one generated image
            generators = [torch.Generator().manual_seed(example.seed) for example in examples]
            latents = [torch.randn(self.config.latent_size, generator=generator) for generator in generators]
            batch[REFERENCES] = torch.stack(latents)
        return batch


class GANTraining(TaskTraining):
    def choose_recipe(self, model: Model, processor: VisionImageProcessor, splits: DatasetDict) -> TaskDefaults:
        """The paper's optimiser. A small model takes a higher learning rate, with momentum."""
        is_small = model.config.generator_sizes[0] <= _MAX_SMALL_WIDTH
        arguments = {
            "per_device_train_batch_size": 32,
            "eval_steps": 0.1,
            "learning_rate": 5e-4 if is_small else 1e-4,
            "lr_scheduler_type": "constant_with_warmup",
            "warmup_steps": 0.01,
            "adam_beta1": 0.5 if is_small else 0.0,
            "adam_beta2": 0.99,
            "max_grad_norm": 0.0,  # one limit for both networks would tie their steps together
            "ema_decay": 0.995,
            "num_preview_images": 64,
        }
        return TaskDefaults(Duration(epochs=1, min_steps=10_000), arguments)


@dataclass(eq=False)
class Realism(Result):
    """Higher where a GAN's discriminator finds the image more real."""

    discriminator_score: float

    def _record(self) -> dict[str, Any]:
        return {"discriminator_score": self.discriminator_score}

    def plot(self) -> Image.Image:
        return plot_titled(self.input, f"discriminator score {self.discriminator_score:.2f}")


class FeatureExtractor:
    """The backbone in whose features the Fréchet distance is measured."""

    def __init__(self, source: str, image_size: int | None) -> None:
        if source == LOCAL_PATH:
            raise InputError("this GAN was scored by a local model, which was not shared; name one with feature_model")
        source = resolve_model_path(source)
        family = saved_family(source)
        size_override = {"image_size": image_size} if image_size else {}
        processor, config_fields = load_processor(family, source).for_fine_tuning(size_override)
        with torch.random.fork_rng(devices=[]):
            self.backbone = load_weights(family.models[AutoModel], source, **config_fields)
        self.inference = TaskInference(self.backbone.config, processor)

    def __call__(self, images: Sequence[Image.Image], device: torch.device) -> Tensor:
        decoded = [Decoded(None, self.inference.processor.read(image)) for image in images]
        return self.inference.embed(self.backbone.to(device), decoded)


class GANInference(TaskInference):
    @cached_property
    def _feature_extractor(self) -> FeatureExtractor:
        return FeatureExtractor(self.config.feature_model, self.config.feature_image_size)

    def metric(self) -> LocalMetric:
        _ = self._feature_extractor  # load it now, so that a missing model stops a run before its first step
        return FrechetDistance()

    def assess(self, model: Model, batch: Batch) -> tuple[Tensor, Tensor]:
        generated = self.processor.decode(model.sample(latents=batch[REFERENCES]))
        real = self.processor.decode(batch["pixel_values"])
        return self._feature_extractor(generated, model.device), self._feature_extractor(real, model.device)

    def predict(self, model: Model, images: Sequence[Decoded], **options: Any) -> list[Realism]:
        logits = model(**self.inputs(model, images)).logits  # (images, 1)
        return [Realism(score) for score in logits[:, 0].tolist()]

    def generate(self, model: Model, request: SampleRequest) -> Samples:
        latents = self._sample_latents(request) * request.temperature
        pixel_values = torch.cat([model.sample(latents=chunk) for chunk in latents.split(request.batch_size)])
        images = self.processor.decode(pixel_values)
        return Samples(images, request.seed, contact_sheet(images, request.interpolate))

    def _sample_latents(self, request: SampleRequest) -> Tensor:
        generator = torch.Generator().manual_seed(request.seed)
        if request.interpolate is None:
            return torch.randn(request.num_images or _NUM_SAMPLES, self.config.latent_size, generator=generator)
        num_rows = request.num_images or _NUM_INTERPOLATED_ROWS
        starts, ends = torch.randn(2, num_rows, 1, self.config.latent_size, generator=generator)
        # Along a quarter circle every latent is a standard normal one; a straight line would shrink the middle.
        angles = torch.linspace(0, math.pi / 2, request.interpolate)[:, None]
        latents = angles.cos() * starts + angles.sin() * ends  # (rows, images in a row, latent)
        return latents.flatten(0, 1)


GAN = Task(
    name="gan",
    model_classes=(TransGANModel,),
    default_model="transgan-nano",
    metrics={"frechet_distance": LOWER},
    data=GANData,
    training=GANTraining,
    inference=GANInference,
    usage=auto_class_usage(
        "unconditional-image-generation", "AutoModel", 'processor.decode(model.sample())[0].save("sample.png")'
    ),
    training_arguments=(*FLIPS, *CROPS_AND_COLORS, "random_shift", "randaugment_magnitude", "num_preview_images"),
    sample_options=(
        TEMPERATURE,
        Option(
            name="interpolate", type=int, help="each row goes from one sample to another in this many images", minimum=2
        ),
    ),
    evaluate_options=(
        Option(name="feature_model", type=str, help="the backbone of the Fréchet distance (the config's)"),
        Option(
            name="feature_image_size", type=int, help="the size at which that backbone reads (the config's)", minimum=1
        ),
    ),
    trains_in_fp16=False,  # the gradient penalty would miss the loss scaling
    page_tabs=("generate", "predict"),
    num_card_samples=64,
    remark=(
        "The Fréchet distance is between these images and as many generated ones, in the features of the config's "
        "feature_model. It compares only at the same features, size and number of images."
    ),
)
