"""The `restoration` task: super-resolution, denoising, and whatever pairs of images show."""

from collections.abc import Sequence
from typing import Any

import torch
from datasets import Dataset, DatasetDict
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms import v2

from ..data.decoding import Decoded
from ..data.degradations import as_saved, bicubic, degraded
from ..data.label_maps import LabelMap
from ..data.rows import Example, ImageRows, download_if_remote, seeded, without_decoding
from ..hub.model_card import auto_class_usage
from ..metrics.base import LocalMetric
from ..metrics.restoration import RestorationScores, psnr_and_ssim
from ..models.base_config import VisionConfig
from ..models.errors import InputError
from ..models.images import read_image, to_bytes, to_pil
from ..models.ipt import IPTForImageRestoration
from ..models.ipt_config import Restoration
from .results import Restored
from .task import FINE_TUNING, FLIPS, HIGHER, REFERENCES, Batch, Duration, Model, Task, TaskData, TaskInference

_SMALL_WIDTH = 256


def _floats(pixels: Tensor) -> Tensor:
    return v2.functional.to_dtype(pixels, torch.float32, scale=True)


def _scale(clean: Tensor, twin: Tensor) -> int:
    return max(1, round(clean.shape[-1] / twin.shape[-1]))


def _restorations(config: VisionConfig) -> list[Restoration]:
    return [Restoration.named(name) for name in config.restorations]


class RestorationData(TaskData):
    data_options = {"target": "pairs"}

    @property
    def restorations(self) -> list[Restoration]:
        return _restorations(self.config)

    @classmethod
    def config_for(
        cls, data: DatasetDict, label_map: LabelMap | None, overrides: dict[str, Any], start: VisionConfig | None
    ) -> dict[str, Any]:
        if "degraded" not in data["train"].features:
            return {}
        first = next(iter(without_decoding(data["train"])))
        scale = _scale(*(read_image(download_if_remote(first[name])) for name in ("image", "degraded")))
        if "restorations" not in overrides:
            return {"restorations": ["paired" if scale == 1 else Restoration.named(f"sr{scale}").name]}
        if scale == 1 and not any(Restoration.named(name).needs_pairs for name in overrides["restorations"]):
            raise InputError("the data has pairs of images, so restorations needs a name for them, such as derain")
        return {}

    def defaults(self, pretrained: bool) -> tuple[Duration, dict[str, Any]]:
        is_small = self.config.hidden_size <= _SMALL_WIDTH
        return Duration(1, 2000 if pretrained else 10_000), {
            "per_device_train_batch_size": 8,
            "per_device_eval_batch_size": 1,
            "eval_steps": 0.2,
            "learning_rate": (1.5e-3 if is_small else 5e-5) * (0.4 if pretrained else 1),
            "warmup_steps": 0.02,
            "horizontal_flip": 0.5,
            "vertical_flip": 0.5,
        }

    def rows(self, dataset: Dataset) -> ImageRows:
        paired = [each.name for each in self.restorations if each.needs_pairs]
        if len(paired) > 1:
            raise InputError(f"{' and '.join(paired)} would both take the same pairs; choose one with restorations")
        if paired and "degraded" not in dataset.features:
            raise InputError(
                f"{paired[0]} needs pairs of images in input/ and target/; or leave it out of restorations"
            )
        return ImageRows(dataset)

    def _read(self, example: Example, restoration: Restoration) -> Tensor:
        """(1 or 2, channels, height, width): the clean image, then any twin that is this restoration's input.

        A smaller twin has each pixel repeated, so that both are cropped and flipped as one.
        """
        clean, scale = self.processor.read(example.image), restoration.scale
        if example.degraded is None or not (restoration.needs_pairs or scale > 1):
            return clean[None]
        twin = self.processor.read(example.degraded)
        if not restoration.needs_pairs and _scale(clean, twin) != scale:
            return clean[None]
        height, width = twin.shape[1:]
        if (height, width) != (clean.shape[1] // scale, clean.shape[2] // scale):
            name = example.image.get("path") if isinstance(example.image, dict) else "an image"
            raise InputError(f"{name} and its input differ in size: {tuple(clean.shape[1:])}, {(height, width)}")
        enlarged = twin.repeat_interleave(scale, 1).repeat_interleave(scale, 2)
        return torch.stack([_floats(clean[:, : height * scale, : width * scale]), _floats(enlarged)])

    @staticmethod
    def _input_and_target(images: Tensor, restoration: Restoration) -> tuple[Tensor, Tensor]:
        scale = restoration.scale
        height, width = (side - side % scale for side in images.shape[-2:])
        clean, *twin = _floats(images[..., :height, :width])
        return twin[0][:, ::scale, ::scale] if twin else degraded(clean, restoration), clean

    def _training_tiles(self, example: Example, restoration: Restoration) -> tuple[Tensor, Tensor]:
        images, side = self._read(example, restoration), self.config.tile_size * restoration.scale
        height, width = images.shape[-2:]
        if min(height, width) < side:
            images = F.pad(images, (0, max(0, side - width), 0, max(0, side - height)), mode="replicate")
        with seeded(example.seed):
            step = restoration.scale if len(images) > 1 else 1  # a crop must not cut a pixel of the twin
            cropped = F.pixel_shuffle(v2.RandomCrop(side // step)(F.pixel_unshuffle(images, step)), step)
            (tiles,) = self.augmenter.flipped(cropped)
            return self._input_and_target(tiles, restoration)

    def collate(self, examples: Sequence[Example]) -> Batch:
        if not examples[0].training:
            return {REFERENCES: [self._whole_pairs(example) for example in examples]}
        restoration = self.restorations[examples[0].seed % len(self.restorations)]
        inputs, targets = zip(*(self._training_tiles(example, restoration) for example in examples), strict=True)
        return {"pixel_values": torch.stack(inputs), "labels": torch.stack(targets), "restoration": restoration.name}

    def _whole_pairs(self, example: Example) -> list[tuple[Tensor, Tensor]]:
        pairs = []
        for restoration in self.restorations:
            with seeded(example.seed):  # anew, so that a score does not depend on the other restorations
                pairs.append(self._input_and_target(self._read(example, restoration), restoration))
        return pairs


class RestorationInference(TaskInference):
    def metric(self) -> LocalMetric:
        return RestorationScores(self.config.restorations)

    def assess(self, model: Model, batch: Batch) -> tuple[Tensor, Tensor]:
        scores = []
        for pairs in batch[REFERENCES]:
            for restoration, (damaged, clean) in zip(_restorations(self.config), pairs, strict=True):
                restored = as_saved(model(damaged[None], restoration.name).reconstruction[0].float())
                plain = bicubic(damaged, restoration.scale)
                scores.append([psnr_and_ssim(each, clean, restoration) for each in (restored, plain)])
        table = torch.tensor(scores, device=model.device).unflatten(0, (len(batch[REFERENCES]), -1))
        return table[:, :, 0].flatten(1), table[:, :, 1].flatten(1)  # each (batch, restorations * 2)

    def choices(self) -> dict[str, list[str]]:
        return {"restoration": list(self.config.restorations)}

    def export_facts(self) -> dict[str, Any]:
        only = self.config.restoration(None)
        return {"restoration": only.name, "scale": only.scale, "tile_overlap": self.config.tile_overlap}

    def prepare(self, model: Model, **options: Any) -> dict[str, Any]:
        return {"restoration": self.config.restoration(options.get("restoration")).name}

    def predict(self, model: Model, images: Sequence[Decoded], **options: Any) -> list[Restored]:
        name, results = options["restoration"], []
        for image in images:
            bands = model.restored_bands(_floats(image.pixels).to(model.device), name)
            results.append(Restored(name, to_pil(torch.cat([to_bytes(band.float()).cpu() for band in bands], dim=1))))
        return results

    def suffixes(self, **options: Any) -> dict[str, str]:
        return {"output": f"_{self.config.restoration(options.get('restoration')).name}.png"}


RESTORATION = Task(
    name="restoration",
    model_classes=(IPTForImageRestoration,),
    default_model="ipt-nano",
    metrics=dict.fromkeys(("psnr", "ssim", "psnr/", "ssim/"), HIGHER),
    data=RestorationData,
    inference=RestorationInference,
    usage=auto_class_usage(
        "image-to-image",
        "AutoModelForImageToImage",
        'outputs = model(**processor("photo.jpg", return_tensors="pt"), restoration=model.config.restorations[0])\n'
        'processor.decode(outputs.reconstruction)[0].save("restored.png")',
    ),
    training_options=(*FLIPS, *FINE_TUNING),
    predict_options=("restoration",),
    evaluate_options=("restorations",),
    predicts_places=True,
    remark=(
        "Denoising is scored on RGB, and the other restorations on luma. The input_ scores are those of the untouched "
        "input or, for super-resolution, of its bicubic enlargement."
    ),
)
