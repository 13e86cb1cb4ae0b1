"""The `masked-patch` task: a ViT's pre-training as a masked autoencoder."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from ..data.decoding import Decoded
from ..data.rows import Example
from ..hub.model_card import auto_class_usage
from ..metrics.base import LocalMetric
from ..metrics.restoration import MaskedError
from ..models.base_config import VisionConfig
from ..models.errors import InputError
from ..models.vit_masked import PatchViTForMaskedImageModeling
from ..plots.sheets import contact_sheet, grey_out
from .results import Reconstruction, Samples
from .task import (
    CROPS_AND_COLORS,
    FINE_TUNING,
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

_SMALL_SIDE = 64


def _noise(config: VisionConfig, pixel_values: Tensor, seeds: Sequence[int]) -> Tensor:
    count = prod(config.patch_grid(*pixel_values.shape[-2:]))
    rows = [torch.rand(count, generator=torch.Generator().manual_seed(seed)) for seed in seeds]
    return torch.stack(rows).to(pixel_values.device)


class MaskedPatchData(TaskData):
    def defaults(self, pretrained: bool) -> tuple[Duration, dict[str, Any]]:
        """The paper's optimiser and augmentation, with a batch that a laptop can hold."""
        is_small = min(self.processor.output_size or (224,)) < _SMALL_SIDE
        learning_rate = 2e-3 * min(1, 128 / self.config.hidden_size)
        return Duration(3, 200) if pretrained else Duration(20, 2000), {
            "per_device_train_batch_size": 128 if is_small else 32,
            "learning_rate": learning_rate / 5 if pretrained else learning_rate,
            "adam_beta2": 0.95,
            "weight_decay": 0.05,
            "auto_bf16": True,
        } | ({} if is_small or not self.processor.output_size else {"min_crop_area": 0.2, "horizontal_flip": 0.5})

    def collate(self, examples: Sequence[Example]) -> Batch:
        batch = self.collate_inputs(examples)
        batch["noise"] = _noise(self.config, batch["pixel_values"], [example.seed + 1 for example in examples])
        return batch if examples[0].training else batch | {REFERENCES: torch.ones(len(examples))}


class MaskedPatchInference(TaskInference):
    def metric(self) -> LocalMetric:
        return MaskedError()

    def assess(self, model: Model, batch: Batch) -> tuple[Tensor, Tensor]:
        return model(batch["pixel_values"], noise=batch["noise"]).errors, batch[REFERENCES]

    def _rebuilt(self, model: Model, images: Sequence[Decoded], seeds: Sequence[int]) -> list[Reconstruction]:
        pixel_values = self.inputs(model, images)["pixel_values"]
        outputs = model(pixel_values, noise=_noise(self.config, pixel_values, seeds))
        rebuilt, hidden = model.rebuild(pixel_values, outputs)
        rows = (
            outputs.errors.tolist(),
            self.processor.decode(pixel_values),
            hidden[:, 0].cpu().numpy(),
            self.processor.decode(rebuilt),
        )
        return [
            Reconstruction(error, [seen, grey_out(seen, where), made])
            for error, seen, where, made in zip(*rows, strict=True)
        ]

    def predict(self, model: Model, images: Sequence[Decoded], **options: Any) -> list[Reconstruction]:
        return self._rebuilt(model, images, [0] * len(images))

    def suffixes(self, **options: Any) -> dict[str, str]:
        return {"rebuilt": ".rebuilt.png"}

    def generate(self, model: Model, request: SampleRequest) -> Samples:
        """For each image and each of `num_images` masks: the original, what the model sees, and what it rebuilds."""
        if not request.complete:
            raise InputError("a masked-patch model rebuilds images and generates none from nothing: use --complete")
        images = [
            Decoded(None, self.processor.read(image))
            for image in request.complete
            for _ in range(request.num_images or 1)
        ]
        results = [self._rebuilt(model, [image], [request.seed + index])[0] for index, image in enumerate(images)]
        sheet = contact_sheet([view for result in results for view in result._views], 6 if len(results) > 3 else 3)
        return Samples([result.image for result in results], request.seed, sheet)


MASKED_PATCH = Task(
    name="masked-patch",
    model_classes=(PatchViTForMaskedImageModeling,),
    default_model="vit-nano",
    metrics={"masked_mse": LOWER},
    data=MaskedPatchData,
    inference=MaskedPatchInference,
    usage=auto_class_usage(
        "image-feature-extraction",
        "AutoModelForMaskedImageModeling",
        'pixels = processor("photo.jpg", return_tensors="pt")["pixel_values"]\n'
        'processor.decode(model.rebuild(pixels, model(pixels))[0])[0].save("rebuilt.png")',
    ),
    training_options=(*FLIPS, *CROPS_AND_COLORS, *FINE_TUNING, "random_shift", "lora_rank"),
    sample_options=("complete",),
    num_card_completions=8,
    remark="The error is in this model's normalised pixels. To judge its features, probe or fine-tune it.",
)
