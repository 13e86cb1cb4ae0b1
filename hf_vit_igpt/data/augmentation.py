"""Random changes to training images, by torchvision. Masks and boxes follow their image's geometry."""

import math
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torchvision import tv_tensors
from torchvision.ops import box_area
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

from ..models.base_processor import VisionImageProcessor, resize, resize_mask
from ..models.errors import InputError

_MIN_SHOWN = 0.25  # of an object that a crop cuts


def option(default: Any, help: str) -> Any:
    """A dataclass field that is also a documented command-line flag."""
    return field(default=default, metadata={"help": help})


@dataclass
class Augmentation:
    min_crop_area: float = option(1.0, "Random resized crop: the least fraction of the image to keep. 1 is off.")
    random_shift: int = option(0, "Move the resized image by up to this many pixels, reflecting its edge.")
    horizontal_flip: float = option(0.0, "Probability of mirroring an image.")
    vertical_flip: float = option(0.0, "Probability of turning an image upside down, as suits slides and aerial views.")
    color_jitter: float = option(0.0, "Greatest relative change of brightness, contrast and saturation.")
    randaugment_magnitude: int = option(0, "Strength of RandAugment, up to 30; timm's recipes use 9. 0 is off.")
    randaugment_ops: int = option(2, "RandAugment operations per image.")
    random_erasing: float = option(0.0, "Probability of covering a random rectangle with noise.")
    mixup_alpha: float = option(0.0, "MixUp's beta parameter. 0 is off.")
    cutmix_alpha: float = option(0.0, "CutMix's beta parameter. 0 is off; with MixUp on too, each batch gets one.")

    def check_augmentation(self) -> None:
        if not 0 < self.min_crop_area <= 1:
            raise InputError(f"min_crop_area={self.min_crop_area} must be over 0 and at most 1")
        limits = dict.fromkeys(("horizontal_flip", "vertical_flip", "random_erasing", "color_jitter"), 1)
        limits["randaugment_magnitude"] = 30
        for name in ("random_shift", "randaugment_ops", "mixup_alpha", "cutmix_alpha", *limits):
            if not 0 <= getattr(self, name) <= limits.get(name, torch.inf):
                bound = f"from 0 to {limits[name]}" if name in limits else "0 or more"
                raise InputError(f"{name}={getattr(self, name)} must be {bound}")


@lru_cache
def _cropper(least_area: float, aspect: float) -> v2.RandomResizedCrop:
    return v2.RandomResizedCrop(1, (least_area, 1), (aspect * 3 / 4, aspect * 4 / 3))


class Augmenter:
    crops_to_fixed_size = True

    def __init__(self, settings: Augmentation, processor: VisionImageProcessor) -> None:
        self.settings, self.processor = settings, processor
        self.recolorings: list[v2.Transform] = []
        if jitter := settings.color_jitter:
            self.recolorings.append(v2.ColorJitter(jitter, jitter, jitter))
        if magnitude := settings.randaugment_magnitude:
            bilinear = v2.InterpolationMode.BILINEAR
            self.recolorings.append(v2.RandAugment(settings.randaugment_ops, magnitude, interpolation=bilinear))
        if self.recolorings and processor.num_channels not in (1, 3):
            raise InputError(f"RandAugment and color_jitter need 1 or 3 channels, not {processor.num_channels}")
        if settings.min_crop_area < 1 and self.crops_to_fixed_size and processor.output_size is None:
            raise InputError("min_crop_area needs a processor with a fixed height and width")
        if settings.random_shift >= min(processor.output_size or (torch.inf,)):
            raise InputError(f"random_shift={settings.random_shift} is too far for {processor.output_size} pixels")
        self.erasing = v2.RandomErasing(settings.random_erasing) if settings.random_erasing else None

    def read(self, image: Any) -> Tensor:
        """A large JPEG file is decoded at a reduced size, if the smallest crop then still has enough pixels."""
        side, area = self.processor.min_side, self.settings.min_crop_area
        needed = side and math.ceil(side / math.sqrt(area * 3 / 4 if area < 1 else 1))
        return self.processor.read_reduced(image, needed)

    def __call__(self, pixels: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """One image, (channels, height, width), framed for the model; and its mask, (height, width)."""
        pixels, mask = self._crop(pixels, mask)
        parts = [pixels] if mask is None else [pixels, tv_tensors.Mask(mask)]
        if shift := self.settings.random_shift:
            window = *torch.randint(2 * shift + 1, (2,)).tolist(), *pixels.shape[-2:]
            parts = [F.crop(F.pad(part, [shift], padding_mode="reflect"), *window) for part in parts]
        pixels, *masks = self.flipped(*parts)
        return self._repaint(pixels), masks[0].as_subclass(Tensor) if masks else None

    def flipped(self, *parts: Tensor) -> list[Tensor]:
        flips = {F.horizontal_flip: self.settings.horizontal_flip, F.vertical_flip: self.settings.vertical_flip}
        for flip, probability in flips.items():
            if probability and torch.rand(()).item() < probability:
                parts = tuple(map(flip, parts))
        return list(parts)

    def _repaint(self, pixels: Tensor) -> Tensor:
        for recoloring in self.recolorings:
            pixels = recoloring(pixels)
        if self.erasing is not None:
            erased = self.erasing(torch.ones(1, *pixels.shape[-2:])) == 0
            noise = torch.rand(pixels.shape) * (256 if pixels.dtype == torch.uint8 else 1)
            pixels = torch.where(erased, noise.to(pixels.dtype), pixels)
        return pixels

    def _window(self, pixels: Tensor, aspect: float) -> tuple[int, int, int, int]:
        box = _cropper(self.settings.min_crop_area, aspect).make_params([pixels])
        return box["top"], box["left"], max(1, box["height"]), max(1, box["width"])

    def _crop(self, pixels: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        size = self.processor.output_size
        if self.settings.min_crop_area == 1 or size is None:
            pixels = self.processor.resize_and_crop(pixels)
            return pixels, None if mask is None else resize_mask(mask, (pixels.shape[-2], pixels.shape[-1]))
        # Stay near the shape that evaluation shows: the centre crop's, or else the whole image's.
        shown = size if getattr(self.processor, "do_center_crop", False) else pixels.shape[-2:]
        window = self._window(pixels, shown[1] / shown[0])
        if mask is not None:
            mask = resize_mask(F.crop(mask, *window), size)
        return resize(F.crop(pixels, *window), size, self.processor.resample), mask

    @property
    def mixes(self) -> bool:
        return bool(self.settings.mixup_alpha or self.settings.cutmix_alpha)

    def mix(self, frames: list[Tensor], targets: Tensor) -> tuple[list[Tensor], Tensor]:
        """MixUp or CutMix over a batch. `targets` are (batch, classes)."""
        alphas = {v2.MixUp: self.settings.mixup_alpha, v2.CutMix: self.settings.cutmix_alpha}
        mixer = v2.RandomChoice([kind(alpha=alpha) for kind, alpha in alphas.items() if alpha])
        batch = torch.stack([F.to_dtype(frame, torch.float32, scale=True) for frame in frames])
        mixed, targets = mixer(batch, targets)
        return list(mixed), targets


class BoxAugmenter(Augmenter):
    crops_to_fixed_size = False

    def with_boxes(self, pixels: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The framed image, its boxes, and which of those still show. Boxes are corners, as fractions of the image."""
        (height, width), shows = pixels.shape[-2:], torch.ones(len(boxes), dtype=torch.bool)
        scaled = boxes * torch.tensor([width, height] * 2)
        corners = tv_tensors.BoundingBoxes(scaled, format="XYXY", canvas_size=(height, width))
        if self.settings.min_crop_area < 1:
            window = self._window(pixels, width / height)
            pixels, corners = F.crop(pixels, *window), F.crop(corners, *window)
            shows = box_area(corners) > _MIN_SHOWN * box_area(scaled)
        frame, corners = self.flipped(self.processor.resize_and_crop(pixels), corners)
        return self._repaint(frame), corners / torch.tensor(pixels.shape[:0:-1]).repeat(2), shows
