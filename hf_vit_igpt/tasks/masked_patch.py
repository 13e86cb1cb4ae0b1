"""The `masked-patch` task: a ViT's pre-training as a masked autoencoder (MAE)."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

import torch
from datasets import DatasetDict
from PIL import Image
from torch import Tensor

from ..data.decoding import Decoded
from ..data.rows import Example
from ..hub.model_card import auto_class_usage
from ..metrics.base import LocalMetric
from ..metrics.restoration import MaskedError
from ..models.base_config import VisionConfig
from ..models.base_processor import VisionImageProcessor
from ..models.errors import InputError
from ..models.vit_masked import PatchViTForMaskedImageModeling
from ..plots.sheets import contact_sheet, grey_out
from .base.data import REFERENCES, Batch, TaskData
from .base.inference import Model, SampleRequest, TaskInference
from .base.options import COMPLETE, CROPS_AND_COLORS, FINE_TUNING, FLIPS
from .base.results import Result, Samples, View
from .base.task import LOWER, Task
from .base.training import Duration, TaskDefaults, TaskTraining

_MIN_SIDE_TO_CROP = 64  # pixels


def _masking_noise(config: VisionConfig, pixel_values: Tensor, seeds: Sequence[int]) -> Tensor:
    """A random number for each patch, (batch, patches). Their order decides which patches the model hides."""
    num_patches = prod(config.patch_grid(*pixel_values.shape[-2:]))
    rows = [torch.rand(num_patches, generator=torch.Generator().manual_seed(seed)) for seed in seeds]
    return torch.stack(rows).to(pixel_values.device)


class MaskedPatchData(TaskData):
    def collate(self, examples: Sequence[Example]) -> Batch:
        batch = self.collate_inputs(examples)
        batch["noise"] = _masking_noise(self.config, batch["pixel_values"], [example.seed + 1 for example in examples])
        if not examples[0].training:
            batch[REFERENCES] = torch.ones(len(examples))  # each image's weight in the score
        return batch


class MaskedPatchTraining(TaskTraining):
    def choose_recipe(self, model: Model, processor: VisionImageProcessor, splits: DatasetDict) -> TaskDefaults:
        """The paper's optimiser and crops, with a batch that a laptop can hold."""
        has_small_images = processor.output_size is not None and min(processor.output_size) < _MIN_SIDE_TO_CROP
        learning_rate = 2e-3 * min(1, 128 / model.config.hidden_size)
        arguments = {
            "per_device_train_batch_size": 128 if has_small_images else 32,
            "learning_rate": learning_rate / 5 if self.request.is_pretrained else learning_rate,
            "adam_beta2": 0.95,
            "weight_decay": 0.05,
            "auto_bf16": True,
        }
        if processor.output_size is not None and not has_small_images:
            arguments["min_crop_area"] = 0.2
        if self.request.is_pretrained:
            return TaskDefaults(Duration(epochs=3, min_steps=200), arguments)
        return TaskDefaults(Duration(epochs=20, min_steps=2000), arguments)


@dataclass(eq=False)
class Reconstruction(Result):
    """`image` has the hidden patches as a masked autoencoder rebuilds them, and `masked_mse` is its error there."""

    masked_mse: float
    _stages: list[Image.Image] = field(repr=False)  # the original, what the model saw, and what it rebuilt

    @property
    def image(self) -> Image.Image:
        return self._stages[-1]

    def _record(self) -> dict[str, Any]:
        return {"masked_mse": self.masked_mse}

    def plot(self) -> Image.Image:
        """The original, what the model saw, and what it rebuilt."""
        return contact_sheet(self._stages, len(self._stages))

    def files(self) -> dict[str, Image.Image]:
        return {"image": self.image}

    def view(self) -> View:
        return View(list(zip(("Original", "What the model saw", "Rebuilt"), self._stages, strict=True)))


class MaskedPatchInference(TaskInference):
    def metric(self) -> LocalMetric:
        return MaskedError()

    def assess(self, model: Model, batch: Batch) -> tuple[Tensor, Tensor]:
        return model(batch["pixel_values"], noise=batch["noise"]).errors, batch[REFERENCES]

    def _reconstruct(self, model: Model, images: Sequence[Decoded], seeds: Sequence[int]) -> list[Reconstruction]:
        pixel_values = self.inputs(model, images)["pixel_values"]
        outputs = model(pixel_values, noise=_masking_noise(self.config, pixel_values, seeds))
        rebuilt_values, is_hidden = model.rebuild(pixel_values, outputs)
        originals = self.processor.decode(pixel_values)
        rebuilt_images = self.processor.decode(rebuilt_values)
        hidden_masks = is_hidden[:, 0].cpu().numpy()  # (batch, height, width)
        rows = zip(outputs.errors.tolist(), originals, hidden_masks, rebuilt_images, strict=True)
        return [
            Reconstruction(error, [original, grey_out(original, hidden), rebuilt])
            for error, original, hidden, rebuilt in rows
        ]

    def predict(self, model: Model, images: Sequence[Decoded], **options: Any) -> list[Reconstruction]:
        return self._reconstruct(model, images, seeds=[0] * len(images))

    def suffixes(self, **options: Any) -> dict[str, str]:
        return {"rebuilt": ".rebuilt.png"}

    def generate(self, model: Model, request: SampleRequest) -> Samples:
        """For each image and each of `num_images` masks: the original, what the model sees, and what it rebuilds."""
        if not request.complete:
            raise InputError("a masked-patch model rebuilds images and generates none from nothing: use --complete")
        results: list[Reconstruction] = []
        for image in request.complete:
            decoded = Decoded(None, self.processor.read(image))
            for _ in range(request.num_images or 1):
                results += self._reconstruct(model, [decoded], seeds=[request.seed + len(results)])
        stages = [stage for result in results for stage in result._stages]
        sheet = contact_sheet(stages, 6 if len(results) > 3 else 3)
        return Samples([result.image for result in results], request.seed, sheet)


MASKED_PATCH = Task(
    name="masked-patch",
    model_classes=(PatchViTForMaskedImageModeling,),
    default_model="vit-nano",
    metrics={"masked_mse": LOWER},
    data=MaskedPatchData,
    training=MaskedPatchTraining,
    inference=MaskedPatchInference,
    usage=auto_class_usage(
        "image-feature-extraction",
        "AutoModelForMaskedImageModeling",
        'pixels = processor("photo.jpg", return_tensors="pt")["pixel_values"]\n'
        'processor.decode(model.rebuild(pixels, model(pixels))[0])[0].save("rebuilt.png")',
    ),
    training_arguments=(*FLIPS, *CROPS_AND_COLORS, *FINE_TUNING, "random_shift", "lora_rank"),
    sample_options=(COMPLETE,),
    num_card_completions=8,
    remark="The error is in this model's normalised pixels. To judge its features, probe or fine-tune it.",
)
