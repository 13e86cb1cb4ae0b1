"""The `restoration` task: super-resolution, denoising, and whatever pairs of pictures show."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset, DatasetDict
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms import v2
from transformers import AutoModelForImageToImage

from ..data.degradations import as_saved, bicubic, degraded
from ..data.rows import Example, ImageRows, seeded
from ..metrics.base import LocalMetric
from ..metrics.restoration import RestorationScores, psnr_and_ssim
from ..models.images import to_bytes, to_pil
from ..models.ipt_config import Restoration
from ..training.task import REFERENCES, Task

_SMALL_WIDTH = 256

_USAGE = """
from transformers import AutoImageProcessor, AutoModelForImageToImage

SOURCE
processor = AutoImageProcessor.from_pretrained(name, revision=revision, trust_remote_code=True)
model = AutoModelForImageToImage.from_pretrained(name, revision=revision, trust_remote_code=True)
outputs = model(**processor("photo.jpg", return_tensors="pt"), restoration=model.config.restorations[0])
processor.decode(outputs.reconstruction)[0].save("restored.png")
"""


def _floats(pixels: Tensor) -> Tensor:
    return v2.functional.to_dtype(pixels, torch.float32, scale=True)


class Restoring(Task):
    name = "restoration"
    auto_class = AutoModelForImageToImage
    main_metric = "psnr"
    other_metrics = ("ssim", "psnr/", "ssim/")
    hub_task, usage = "image-to-image", _USAGE
    predicts_places = True
    predict_options, scoring_fields = ("restoration",), ("restorations",)
    data_options = {"boxes": False, "pairs": True}
    unsupported = (
        *("min_crop_area", "random_shift", "color_jitter", "randaugment_magnitude", "random_erasing", "lora_rank"),
        *("mixup_alpha", "cutmix_alpha", "class_weights", "label_smoothing_factor", "num_preview_images"),
    )
    remark = (
        "Denoising is scored on RGB, and the other restorations on luma. The input_ scores are those of the untouched "
        "input or, for super-resolution, of its bicubic enlargement."
    )

    @property
    def restorations(self) -> list[Restoration]:
        return [Restoration.named(name) for name in self.config.restorations]

    @classmethod
    def config_for(cls, data: DatasetDict, source: Any, overrides: dict[str, Any]) -> dict[str, Any]:
        has_pairs = "degraded" in data["train"].features
        if has_pairs and "restorations" in overrides:
            if not any(Restoration.named(name).needs_pairs for name in overrides["restorations"]):
                raise ValueError(
                    "the data has pairs of pictures, so restorations needs a name for them, such as derain"
                )
        elif has_pairs:
            return {"restorations": ["paired"]}
        return {}

    def default_arguments(self, pretrained: bool, num_images: int) -> dict[str, Any]:
        batch_size, is_small = 8, self.config.hidden_size <= _SMALL_WIDTH
        return {
            "per_device_train_batch_size": batch_size,
            "per_device_eval_batch_size": 1,
            "num_train_epochs": math.ceil((2000 if pretrained else 10_000) / math.ceil(num_images / batch_size)),
            "eval_steps": 0.2,
            "learning_rate": (1.5e-3 if is_small else 5e-5) * (0.4 if pretrained else 1),
            "warmup_steps": 0.02,
            "horizontal_flip": 0.5,
            "vertical_flip": 0.5,
        }

    def rows(self, dataset: Dataset) -> ImageRows:
        paired = [each.name for each in self.restorations if each.needs_pairs]
        if len(paired) > 1:
            raise ValueError(f"{' and '.join(paired)} would both take the same pairs; choose one with restorations")
        if paired and "degraded" not in dataset.features:
            raise ValueError(
                f"{paired[0]} needs pairs of pictures in input/ and target/; or leave it out of restorations"
            )
        return ImageRows(dataset)

    def _read(self, example: Example, with_pair: bool) -> Tensor:
        """(1 or 2, channels, height, width): the clean picture, then its damaged twin."""
        clean = self.processor.read(example.image)
        if not with_pair:
            return clean[None]
        twin = self.processor.read(example.degraded)
        if twin.shape != clean.shape:
            name = example.image.get("path") if isinstance(example.image, dict) else "a picture"
            raise ValueError(f"{name} and its input differ in size: {tuple(clean.shape[1:])}, {tuple(twin.shape[1:])}")
        return torch.stack([_floats(clean), _floats(twin)])

    @staticmethod
    def _input_and_target(pictures: Tensor, restoration: Restoration) -> tuple[Tensor, Tensor]:
        height, width = (side - side % restoration.scale for side in pictures.shape[-2:])
        clean, *twin = _floats(pictures[..., :height, :width])
        return twin[0] if twin else degraded(clean, restoration), clean

    def _training_tiles(self, example: Example, restoration: Restoration) -> tuple[Tensor, Tensor]:
        pictures, side = self._read(example, restoration.needs_pairs), self.config.tile_size * restoration.scale
        height, width = pictures.shape[-2:]
        if min(height, width) < side:
            pictures = F.pad(pictures, (0, max(0, side - width), 0, max(0, side - height)), mode="replicate")
        with seeded(example.seed):
            tiles = v2.RandomCrop(side)(pictures).flip(self.augmenter.flipped_axes())
            return self._input_and_target(tiles, restoration)

    def collate(self, examples: Sequence[Example]) -> dict[str, Any]:
        if not examples[0].training:
            return {REFERENCES: [self._whole_pairs(example) for example in examples]}
        restoration = self.restorations[examples[0].seed % len(self.restorations)]
        inputs, targets = zip(*(self._training_tiles(example, restoration) for example in examples), strict=True)
        return {"pixel_values": torch.stack(inputs), "labels": torch.stack(targets), "restoration": restoration.name}

    def _whole_pairs(self, example: Example) -> list[tuple[Tensor, Tensor]]:
        pairs, read = [], {kind: self._read(example, kind) for kind in {each.needs_pairs for each in self.restorations}}
        for restoration in self.restorations:
            with seeded(example.seed):  # anew, so that a score does not depend on the other restorations
                pairs.append(self._input_and_target(read[restoration.needs_pairs], restoration))
        return pairs

    def metric(self) -> LocalMetric:
        return RestorationScores(self.config.restorations)

    def scoring_batch_size(self, wanted: int) -> int:
        return 1

    def assess(self, model: Any, batch: dict[str, Any]) -> tuple[Tensor, Tensor]:
        scores = []
        for pairs in batch[REFERENCES]:
            for restoration, (damaged, clean) in zip(self.restorations, pairs, strict=True):
                restored = as_saved(model(damaged[None], restoration.name).reconstruction[0].float())
                plain = bicubic(damaged, restoration.scale)
                scores.append([psnr_and_ssim(each, clean, restoration) for each in (restored, plain)])
        table = torch.tensor(scores, device=model.device).unflatten(0, (len(batch[REFERENCES]), -1))
        return table[:, :, 0].flatten(1), table[:, :, 1].flatten(1)  # each (batch, restorations * 2)

    def predict(
        self, model: Any, pictures: Sequence[Tensor], outputs: Sequence[Path], restoration: str | None = None
    ) -> list[dict[str, Any]]:
        name, records = self.config.restoration(restoration).name, []
        for picture, stem in zip(pictures, outputs, strict=True):
            bands = model.restored_bands(_floats(picture).to(model.device), name)
            restored = to_pil(torch.cat([to_bytes(band.float()).cpu() for band in bands], dim=1))
            file = stem.with_name(f"{stem.name}_{name}.png")
            file.parent.mkdir(parents=True, exist_ok=True)
            restored.save(file)
            records.append(
                {"restoration": name, "output": str(file), "width": restored.width, "height": restored.height}
            )
        return records
