"""The `gan` task: TransGAN's generator against its discriminator."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import send_to_device
from PIL import Image
from torch import Tensor
from transformers import AutoModel, TrainerCallback

from ..data.rows import Example
from ..metrics.base import LocalMetric
from ..metrics.frechet import FrechetDistance
from ..plots.sheets import contact_sheet
from ..training.arguments import VisionTrainingArguments
from ..training.task import REFERENCES, Task
from .drawing import Previews, SampleRequest
from .opening import load_weights, saved_family

_SMALL_WIDTH = 256

_USAGE = """
from transformers import AutoImageProcessor, AutoModel

SOURCE
processor = AutoImageProcessor.from_pretrained(name, revision=revision, trust_remote_code=True)
model = AutoModel.from_pretrained(name, revision=revision, trust_remote_code=True)
processor.decode(model.sample())[0].save("sample.png")
"""


class FeatureReader:
    def __init__(self, source: str, image_size: int | None) -> None:
        family = saved_family(source)
        sized = {"image_size": image_size} if image_size else {}
        self.processor, fields = family.processor_class.from_pretrained(source).for_fine_tuning(sized)
        with torch.random.fork_rng(devices=[]):
            self.backbone = load_weights(family.models[AutoModel], source, **fields)

    def __call__(self, pictures: Sequence[Image.Image], device: torch.device) -> Tensor:
        inputs = send_to_device(dict(self.processor(pictures)), device)
        return self.backbone.to(device)(**inputs, pooled_only=True).pooler_output.float()


class Adversarial(Task):
    name, family = "gan", "TransGAN"
    auto_class = AutoModel
    main_metric = "frechet_distance"
    hub_task, usage = "unconditional-image-generation", _USAGE
    draw_options = ("interpolate",)
    scoring_fields = ("feature_model", "feature_image_size")
    unsupported = (
        *("mixup_alpha", "cutmix_alpha", "random_erasing", "class_weights", "label_smoothing_factor"),
        *("layer_decay", "head_learning_rate", "freeze_backbone", "lora_rank"),
    )
    remark = (
        "The Fréchet distance is between these images and as many generated ones, in the features of the config's "
        "feature_model. It compares only at the same features, size and number of images."
    )

    _reader: FeatureReader | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_reader": None}  # DataLoader workers need no weights

    def _features(self) -> FeatureReader:
        if self._reader is None:
            self._reader = FeatureReader(self.config.feature_model, self.config.feature_image_size)
        return self._reader

    def default_arguments(self, pretrained: bool, num_images: int) -> dict[str, Any]:
        """The paper's optimiser; a small model takes longer steps, with momentum."""
        self._features()  # a backbone that cannot be opened should stop the run now, not at its first evaluation
        batch_size, is_small = 32, self.config.generator_sizes[0] <= _SMALL_WIDTH
        return {
            "per_device_train_batch_size": batch_size,
            "num_train_epochs": math.ceil(10_000 / math.ceil(num_images / batch_size)),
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

    def callbacks(self, args: VisionTrainingArguments) -> list[TrainerCallback]:
        return [Previews(self, args)] if args.num_preview_images else []

    def step_inputs(self, step: int) -> dict[str, Any]:
        return {"train_generator": (step + 1) % self.config.steps_per_generator_step == 0}

    def collate(self, examples: Sequence[Example]) -> dict[str, Any]:
        batch = self.collate_inputs(examples)
        if not examples[0].training:
            seeded = (torch.Generator().manual_seed(example.seed) for example in examples)
            batch[REFERENCES] = torch.stack([torch.randn(self.config.latent_size, generator=each) for each in seeded])
        return batch

    def metric(self) -> LocalMetric:
        return FrechetDistance()

    def assess(self, model: Any, batch: dict[str, Any]) -> tuple[Tensor, Tensor]:
        generated, real = (
            self._features()(self.processor.decode(values), model.device)
            for values in (model.sample(latents=batch[REFERENCES]), batch["pixel_values"])
        )
        return generated, real

    def illustrate(self, model: Any, folder: Path) -> None:
        self.draw(model, SampleRequest(64)).save(folder / "samples.png")

    def predict(self, model: Any, pictures: Sequence[Tensor], outputs: Sequence[Path]) -> list[dict[str, Any]]:
        scores = model(**self.inputs(model, pictures)).logits[:, 0]
        return [{"discriminator_score": score} for score in scores.tolist()]

    def draw(self, model: Any, request: SampleRequest) -> Image.Image:
        if request.temperature < 0:
            raise ValueError(f"temperature={request.temperature} must not be negative")
        generator, steps = torch.Generator().manual_seed(request.seed), request.interpolate
        if steps is None:
            latents = torch.randn(request.num_images or 16, self.config.latent_size, generator=generator)
        elif steps < 2:
            raise ValueError(f"interpolate={steps} must be at least 2: it counts the pictures in a row")
        else:
            starts, ends = torch.randn(2, request.num_images or 6, 1, self.config.latent_size, generator=generator)
            # Along a quarter circle every latent is a standard normal one; a straight line would shrink the middle.
            angles = torch.linspace(0, math.pi / 2, steps)[:, None]
            latents = (angles.cos() * starts + angles.sin() * ends).flatten(0, 1)
        chunks = (latents * request.temperature).split(request.batch_size)
        return contact_sheet(self.processor.decode(torch.cat([model.sample(latents=chunk) for chunk in chunks])), steps)
