"""The `gan` task: TransGAN's generator against its discriminator."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from transformers import AutoModel

from ..data.decoding import Decoded
from ..data.rows import Example
from ..hub.loading import load_processor, load_weights, resolve_model_path, saved_family
from ..hub.model_card import auto_class_usage
from ..metrics.base import LocalMetric
from ..metrics.frechet import FrechetDistance
from ..models.errors import InputError
from ..models.remote_code import LOCAL_PATH
from ..models.transgan import TransGANModel
from ..plots.sheets import contact_sheet
from .results import Realism, Samples
from .task import (
    CROPS_AND_COLORS,
    FLIPS,
    LOWER,
    REFERENCES,
    Batch,
    Duration,
    Model,
    SampleRequest,
    Task,
    TaskData,
    TaskInference,
)

_SMALL_WIDTH = 256


class GANData(TaskData):
    def defaults(self, pretrained: bool) -> tuple[Duration, dict[str, Any]]:
        """The paper's optimiser; a small model takes longer steps, with momentum."""
        is_small = self.config.generator_sizes[0] <= _SMALL_WIDTH
        return Duration(1, 10_000), {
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

    def step_inputs(self, step: int) -> dict[str, Any]:
        return {"train_generator": (step + 1) % self.config.steps_per_generator_step == 0}

    def collate(self, examples: Sequence[Example]) -> Batch:
        batch = self.collate_inputs(examples)
        if not examples[0].training:
            seeded = (torch.Generator().manual_seed(example.seed) for example in examples)
            batch[REFERENCES] = torch.stack([torch.randn(self.config.latent_size, generator=each) for each in seeded])
        return batch


class FeatureReader:
    def __init__(self, source: str, image_size: int | None) -> None:
        if source == LOCAL_PATH:
            raise InputError("this GAN was scored by a local model, which was not shared; name one with feature_model")
        family = saved_family(source := resolve_model_path(source))
        processor, fields = load_processor(family, source).for_fine_tuning(
            {"image_size": image_size} if image_size else {}
        )
        with torch.random.fork_rng(devices=[]):
            self.backbone = load_weights(family.models[AutoModel], source, **fields)
        self.inference = TaskInference(self.backbone.config, processor)

    def __call__(self, images: Sequence[Image.Image], device: torch.device) -> Tensor:
        decoded = [Decoded(None, self.inference.processor.read(image)) for image in images]
        inputs = self.inference.inputs(self.backbone.to(device), decoded)
        return self.backbone(**inputs, pooled_only=True).pooler_output.float()


class GANInference(TaskInference):
    _features: FeatureReader

    def metric(self) -> LocalMetric:
        if not hasattr(self, "_features"):
            self._features = FeatureReader(self.config.feature_model, self.config.feature_image_size)
        return FrechetDistance()

    def assess(self, model: Model, batch: Batch) -> tuple[Tensor, Tensor]:
        generated, real = (
            self._features(self.processor.decode(values), model.device)
            for values in (model.sample(latents=batch[REFERENCES]), batch["pixel_values"])
        )
        return generated, real

    def predict(self, model: Model, images: Sequence[Decoded], **options: Any) -> list[Realism]:
        return [Realism(score) for score in model(**self.inputs(model, images)).logits[:, 0].tolist()]

    def generate(self, model: Model, request: SampleRequest) -> Samples:
        if request.temperature < 0:
            raise InputError(f"temperature={request.temperature} must not be negative")
        generator, steps = torch.Generator().manual_seed(request.seed), request.interpolate
        if steps is None:
            latents = torch.randn(request.num_images or 16, self.config.latent_size, generator=generator)
        elif steps < 2:
            raise InputError(f"interpolate={steps} must be at least 2: it counts the images in a row")
        else:
            starts, ends = torch.randn(2, request.num_images or 6, 1, self.config.latent_size, generator=generator)
            # Along a quarter circle every latent is a standard normal one; a straight line would shrink the middle.
            angles = torch.linspace(0, math.pi / 2, steps)[:, None]
            latents = (angles.cos() * starts + angles.sin() * ends).flatten(0, 1)
        chunks = (latents * request.temperature).split(request.batch_size)
        images = self.processor.decode(torch.cat([model.sample(latents=chunk) for chunk in chunks]))
        return Samples(images, request.seed, contact_sheet(images, steps))


GAN = Task(
    name="gan",
    model_classes=(TransGANModel,),
    default_model="transgan-nano",
    metrics={"frechet_distance": LOWER},
    data=GANData,
    inference=GANInference,
    usage=auto_class_usage(
        "unconditional-image-generation", "AutoModel", 'processor.decode(model.sample())[0].save("sample.png")'
    ),
    training_options=(*FLIPS, *CROPS_AND_COLORS, "random_shift", "randaugment_magnitude", "num_preview_images"),
    sample_options=("temperature", "interpolate"),
    trains_in_fp16=False,  # the gradient penalty would miss the loss scaling
    page_tabs=("generate", "predict"),
    evaluate_options=("feature_model", "feature_image_size"),
    num_card_samples=64,
    remark=(
        "The Fréchet distance is between these images and as many generated ones, in the features of the config's "
        "feature_model. It compares only at the same features, size and number of images."
    ),
)
