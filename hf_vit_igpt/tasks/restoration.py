"""The `restoration` task: super-resolution, denoising, and whatever pairs of images show."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from datasets import Dataset, DatasetDict
from PIL import Image
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms import v2

from ..data.decoding import Decoded
from ..data.degradations import degrade, resize_bicubic, round_to_8_bits
from ..data.label_maps import LabelMap
from ..data.rows import Example, ImageRows, download_if_remote, seeded, without_decoding
from ..hub.model_card import auto_class_usage
from ..metrics.base import LocalMetric
from ..metrics.restoration import RestorationScores, psnr_and_ssim
from ..models.base_config import VisionConfig
from ..models.base_processor import VisionImageProcessor
from ..models.errors import InputError
from ..models.images import read_image, to_bytes, to_pil
from ..models.ipt import IPTForImageRestoration
from ..models.ipt_config import Restoration
from .base.data import REFERENCES, Batch, TaskData
from .base.inference import Model, TaskInference
from .base.options import FINE_TUNING, FLIPS, Option
from .base.results import Result, View
from .base.task import HIGHER, Task
from .base.training import Duration, TaskDefaults, TaskTraining

_MAX_SMALL_WIDTH = 256


def _to_float(pixels: Tensor) -> Tensor:
    return v2.functional.to_dtype(pixels, torch.float32, scale=True)


def _scale_between(clean: Tensor, paired: Tensor) -> int:
    return max(1, round(clean.shape[-1] / paired.shape[-1]))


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
        clean = read_image(download_if_remote(first["image"]))
        paired = read_image(download_if_remote(first["degraded"]))
        scale = _scale_between(clean, paired)
        if "restorations" not in overrides:
            return {"restorations": ["paired" if scale == 1 else Restoration.named(f"sr{scale}").name]}
        if scale == 1 and not any(Restoration.named(name).needs_pairs for name in overrides["restorations"]):
            raise InputError("the data has pairs of images, so restorations needs a name for them, such as derain")
        return {}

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
        """(1 or 2, channels, height, width): the clean image, then any paired image that is this restoration's input.

        A smaller paired image has each pixel repeated, so that both are cropped and flipped as one.
        """
        clean = self.processor.read(example.image)
        scale = restoration.scale
        if example.degraded is None or not (restoration.needs_pairs or scale > 1):
            return clean[None]
        paired = self.processor.read(example.degraded)
        if not restoration.needs_pairs and _scale_between(clean, paired) != scale:
            return clean[None]
        height, width = paired.shape[1:]
        if (height, width) != (clean.shape[1] // scale, clean.shape[2] // scale):
            name = example.image.get("path") if isinstance(example.image, dict) else "an image"
            raise InputError(f"{name} and its input differ in size: {tuple(clean.shape[1:])}, {(height, width)}")
        enlarged = paired.repeat_interleave(scale, 1).repeat_interleave(scale, 2)
        return torch.stack([_to_float(clean[:, : height * scale, : width * scale]), _to_float(enlarged)])

    @staticmethod
    def _input_and_target(images: Tensor, restoration: Restoration) -> tuple[Tensor, Tensor]:
        scale = restoration.scale
        height, width = (side - side % scale for side in images.shape[-2:])
        images = _to_float(images[..., :height, :width])
        clean = images[0]
        if len(images) == 1:
            return degrade(clean, restoration), clean
        return images[1, :, ::scale, ::scale], clean

    def _training_tiles(self, example: Example, restoration: Restoration) -> tuple[Tensor, Tensor]:
        images = self._read(example, restoration)
        side = self.config.tile_size * restoration.scale
        height, width = images.shape[-2:]
        if min(height, width) < side:
            images = F.pad(images, (0, max(0, side - width), 0, max(0, side - height)), mode="replicate")
        with seeded(example.seed):
            step = restoration.scale if len(images) > 1 else 1  # a crop must not cut a pixel of the paired image
            blocks = F.pixel_unshuffle(images, step)  # (images, channels * step**2, height / step, width / step)
            cropped = F.pixel_shuffle(v2.RandomCrop(side // step)(blocks), step)
            (tiles,) = self.augmenter.flip_randomly(cropped)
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


class RestorationTraining(TaskTraining):
    def choose_recipe(self, model: Model, processor: VisionImageProcessor, splits: DatasetDict) -> TaskDefaults:
        learning_rate = 1.5e-3 if model.config.hidden_size <= _MAX_SMALL_WIDTH else 5e-5
        arguments = {
            "per_device_train_batch_size": 8,
            "per_device_eval_batch_size": 1,
            "eval_steps": 0.2,
            "learning_rate": 0.4 * learning_rate if self.request.is_pretrained else learning_rate,
            "warmup_steps": 0.02,
        }
        return TaskDefaults(Duration(epochs=1, min_steps=2000 if self.request.is_pretrained else 10_000), arguments)


@dataclass(eq=False)
class Restored(Result):
    """`image` is the restored image."""

    restoration: str
    _restored: Image.Image = field(repr=False)

    @property
    def image(self) -> Image.Image:
        return self._restored

    def _record(self) -> dict[str, Any]:
        return {"restoration": self.restoration, "width": self.image.width, "height": self.image.height}

    def plot(self) -> Image.Image:
        """Before and after."""
        sheet = Image.new("RGB", (2 * self.image.width + 4, self.image.height), "white")
        sheet.paste(self.input.resize(self.image.size, Image.Resampling.NEAREST))
        sheet.paste(self.image, (self.image.width + 4, 0))
        return sheet

    def render(self, key: str) -> Image.Image:
        return self.image

    def files(self) -> dict[str, Image.Image]:
        return {"image": self.image}

    def view(self) -> View:
        return View([("Before", self.input), ("After", self.image)])


class RestorationInference(TaskInference):
    def metric(self) -> LocalMetric:
        return RestorationScores(self.config.restorations)

    def assess(self, model: Model, batch: Batch) -> tuple[Tensor, Tensor]:
        scores = []
        for pairs in batch[REFERENCES]:
            for restoration, (damaged, clean) in zip(_restorations(self.config), pairs, strict=True):
                restored = round_to_8_bits(model(damaged[None], restoration.name).reconstruction[0].float())
                baseline = resize_bicubic(damaged, restoration.scale)
                scores.append([psnr_and_ssim(image, clean, restoration) for image in (restored, baseline)])
        table = torch.tensor(scores, device=model.device)
        table = table.unflatten(0, (len(batch[REFERENCES]), -1))  # (batch, restorations, model or baseline, 2)
        return table[:, :, 0].flatten(1), table[:, :, 1].flatten(1)  # each (batch, restorations * 2)

    def choices(self) -> dict[str, list[str]]:
        return {"restoration": list(self.config.restorations)}

    def export_facts(self) -> dict[str, Any]:
        only = self.config.restoration(None)
        return {
            "output_kind": "restored_image",
            "restoration": only.name,
            "scale": only.scale,
            "tile_overlap": self.config.tile_overlap,
        }

    def prepare(self, model: Model, **options: Any) -> dict[str, Any]:
        return {"restoration": self.config.restoration(options.get("restoration")).name}

    def predict(self, model: Model, images: Sequence[Decoded], **options: Any) -> list[Restored]:
        name = options["restoration"]
        results = []
        for image in images:
            bands = model.restored_bands(_to_float(image.pixels).to(model.device), name)
            pixels = torch.cat([to_bytes(band.float()).cpu() for band in bands], dim=1)
            results.append(Restored(name, to_pil(pixels)))
        return results

    def suffixes(self, **options: Any) -> dict[str, str]:
        return {"output": f"_{self.config.restoration(options.get('restoration')).name}.png"}


RESTORATION = Task(
    name="restoration",
    model_classes=(IPTForImageRestoration,),
    default_model="ipt-nano",
    metrics=dict.fromkeys(("psnr", "ssim", "psnr/", "ssim/"), HIGHER),
    data=RestorationData,
    training=RestorationTraining,
    inference=RestorationInference,
    usage=auto_class_usage(
        "image-to-image",
        "AutoModelForImageToImage",
        'outputs = model(**processor("photo.jpg", return_tensors="pt"), restoration=model.config.restorations[0])\n'
        'processor.decode(outputs.reconstruction)[0].save("restored.png")',
    ),
    training_arguments=(*FLIPS, *FINE_TUNING),
    predict_options=(
        Option(name="restoration", type=str, help="which to apply, of an IPT that has several", label="Restoration"),
    ),
    evaluate_options=(Option(name="restorations", type=str, is_list=True, help="those of an IPT to score (all)"),),
    needs_full_resolution=True,
    remark=(
        "Denoising is scored on RGB, and the other restorations on luma. The input_ scores are those of the untouched "
        "input or, for super-resolution, of its bicubic enlargement."
    ),
)
