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

_MIN_VISIBLE_FRACTION = 0.25  # of a box's area; a crop that leaves less drops the box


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


@lru_cache
def _random_resized_crop(min_area: float, aspect_ratio: float) -> v2.RandomResizedCrop:
    """Only its choice of a window is used, so its output size does not matter."""
    return v2.RandomResizedCrop(1, (min_area, 1), (aspect_ratio * 3 / 4, aspect_ratio * 4 / 3))


class Augmenter:
    """Takes the place of a processor's `read` and `resize_and_crop` in training."""

    crops_to_fixed_size = True

    def __init__(self, settings: Augmentation, processor: VisionImageProcessor) -> None:
        self.settings = settings
        self.processor = processor
        self.image_transforms: list[v2.Transform] = []
        if settings.color_jitter:
            strength = settings.color_jitter
            self.image_transforms.append(v2.ColorJitter(brightness=strength, contrast=strength, saturation=strength))
        if settings.randaugment_magnitude:
            randaugment = v2.RandAugment(
                settings.randaugment_ops, settings.randaugment_magnitude, interpolation=v2.InterpolationMode.BILINEAR
            )
            self.image_transforms.append(randaugment)
        self.erasing = v2.RandomErasing(settings.random_erasing) if settings.random_erasing else None

        size = processor.output_size
        if settings.randaugment_magnitude and processor.has_alpha:
            raise InputError("RandAugment would move an image without its transparency; leave it out for this data")
        if self.image_transforms and processor.num_channels not in (1, 3) and not processor.has_alpha:
            raise InputError(f"RandAugment and color_jitter need 1 or 3 channels, not {processor.num_channels}")
        if settings.min_crop_area < 1 and self.crops_to_fixed_size and size is None:
            raise InputError("min_crop_area needs a processor with a fixed height and width")
        if size is not None and settings.random_shift >= min(size):
            raise InputError(f"random_shift={settings.random_shift} is too far for {size} pixels")

    def read(self, image: Any) -> Tensor:
        """A large JPEG file is decoded at a reduced size, if the smallest crop then still has enough pixels."""
        min_side = self.processor.min_side
        if min_side is not None and self.settings.min_crop_area < 1:
            # The short side of the smallest and most oblong crop, as a fraction of the image's.
            side_fraction = math.sqrt(self.settings.min_crop_area * 3 / 4)
            min_side = math.ceil(min_side / side_fraction)
        return self.processor.read_reduced(image, min_side)

    def __call__(self, pixels: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """Augment one image, (channels, height, width), and its mask, (height, width), at the model's size."""
        pixels, mask = self._crop_and_resize(pixels, mask)
        if mask is None:
            (pixels,) = self.flip_randomly(*self._shift(pixels))
            return self._augment_image_only(pixels), None
        pixels, mask = self.flip_randomly(*self._shift(pixels, tv_tensors.Mask(mask)))
        return self._augment_image_only(pixels), mask.as_subclass(Tensor)

    def _shift(self, *parts: Tensor) -> list[Tensor]:
        max_shift = self.settings.random_shift
        if not max_shift:
            return list(parts)
        top, left = torch.randint(2 * max_shift + 1, (2,)).tolist()
        height, width = parts[0].shape[-2:]
        return [F.crop(F.pad(part, [max_shift], padding_mode="reflect"), top, left, height, width) for part in parts]

    def flip_randomly(self, *parts: Tensor) -> list[Tensor]:
        """Flip at random, in the same way for an image and for its mask or boxes."""
        flips = {F.horizontal_flip: self.settings.horizontal_flip, F.vertical_flip: self.settings.vertical_flip}
        result = list(parts)
        for flip, probability in flips.items():
            if probability and torch.rand(()).item() < probability:
                result = [flip(part) for part in result]
        return result

    def _augment_image_only(self, pixels: Tensor) -> Tensor:
        """Colour jitter, RandAugment and random erasing, which masks and boxes do not follow."""
        for transform in self.image_transforms:
            if self.processor.has_alpha:  # a transparent pixel keeps its one colour
                pixels = torch.cat([transform(pixels[:3]) * (pixels[3:] > 0), pixels[3:]])
            else:
                pixels = transform(pixels)
        if self.erasing is not None:
            # torchvision's own noise is Gaussian, for normalised images, so it only chooses the rectangle.
            is_erased = self.erasing(torch.ones(1, *pixels.shape[-2:])) == 0
            noise = torch.rand(pixels.shape) * (256 if pixels.dtype == torch.uint8 else 1)
            pixels = torch.where(is_erased, noise.to(pixels.dtype), pixels)
        return pixels

    def _sample_crop_window(self, pixels: Tensor, aspect_ratio: float) -> tuple[int, int, int, int]:
        window = _random_resized_crop(self.settings.min_crop_area, aspect_ratio).make_params([pixels])
        return window["top"], window["left"], max(1, window["height"]), max(1, window["width"])

    def _crop_and_resize(self, pixels: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        size = self.processor.output_size
        if self.settings.min_crop_area == 1 or size is None:
            pixels = self.processor.resize_and_crop(pixels)
            if mask is not None:
                mask = resize_mask(mask, (pixels.shape[-2], pixels.shape[-1]))
            return pixels, mask
        # Stay near the aspect ratio that evaluation shows: the centre crop's, or else the whole image's.
        height, width = size if getattr(self.processor, "do_center_crop", False) else pixels.shape[-2:]
        window = self._sample_crop_window(pixels, width / height)
        if mask is not None:
            mask = resize_mask(F.crop(mask, *window), size)
        return resize(F.crop(pixels, *window), size, self.processor.resample), mask

    @property
    def mixes(self) -> bool:
        return bool(self.settings.mixup_alpha or self.settings.cutmix_alpha)

    def mix(self, images: list[Tensor], targets: Tensor) -> tuple[list[Tensor], Tensor]:
        """MixUp or CutMix over a batch. `targets` are (batch, classes)."""
        alphas = {v2.MixUp: self.settings.mixup_alpha, v2.CutMix: self.settings.cutmix_alpha}
        mixer = v2.RandomChoice([kind(alpha=alpha) for kind, alpha in alphas.items() if alpha])
        batch = torch.stack([F.to_dtype(image, torch.float32, scale=True) for image in images])
        mixed, targets = mixer(batch, targets)
        return list(mixed), targets


def _box_scale(pixels: Tensor) -> Tensor:
    """The factors from relative to pixel coordinates, for (left, top, right, bottom)."""
    height, width = pixels.shape[-2:]
    return torch.tensor([width, height, width, height])


class BoxAugmenter(Augmenter):
    crops_to_fixed_size = False

    def with_boxes(self, pixels: Tensor, relative_xyxy: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The augmented image, its boxes as fractions of it, and which of the boxes are still visible."""
        height, width = pixels.shape[-2:]
        original_xyxy = relative_xyxy * _box_scale(pixels)
        boxes = tv_tensors.BoundingBoxes(original_xyxy, format="XYXY", canvas_size=(height, width))
        is_visible = torch.ones(len(boxes), dtype=torch.bool)
        if self.settings.min_crop_area < 1:
            window = self._sample_crop_window(pixels, width / height)
            pixels = F.crop(pixels, *window)
            boxes = F.crop(boxes, *window)
            is_visible = box_area(boxes) > _MIN_VISIBLE_FRACTION * box_area(original_xyxy)
        resized, boxes = self.flip_randomly(self.processor.resize_and_crop(pixels), boxes)
        # The boxes are still in the pixels of the image before it was resized.
        return self._augment_image_only(resized), boxes / _box_scale(pixels), is_visible
