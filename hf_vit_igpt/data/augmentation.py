"""Random changes to training pictures, by torchvision. Masks and boxes follow their picture's geometry."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torchvision.ops import box_area
from torchvision.transforms import v2

from ..models.base_processor import VisionImageProcessor, resize, resize_mask

_LEAST_SHOWN = 0.25  # of an object that a crop cuts


def option(default: Any, help: str) -> Any:
    """A dataclass field that is also a documented command-line flag."""
    return field(default=default, metadata={"help": help})


@dataclass
class Augmentation:
    min_crop_area: float = option(1.0, "Random resized crop: the least share of the picture to keep. 1 is off.")
    random_shift: int = option(0, "Move the resized picture by up to this many pixels, reflecting its edge.")
    horizontal_flip: float = option(0.0, "Probability of mirroring a picture.")
    vertical_flip: float = option(
        0.0, "Probability of turning a picture upside down, as suits slides and aerial views."
    )
    color_jitter: float = option(0.0, "Greatest relative change of brightness, contrast and saturation.")
    randaugment_magnitude: int = option(0, "Strength of RandAugment, up to 30; timm's recipes use 9. 0 is off.")
    randaugment_ops: int = option(2, "RandAugment operations per picture.")
    random_erasing: float = option(0.0, "Probability of covering a random rectangle with noise.")
    mixup_alpha: float = option(0.0, "MixUp's beta parameter. 0 is off.")
    cutmix_alpha: float = option(0.0, "CutMix's beta parameter. 0 is off; with MixUp on too, each batch gets one.")

    def check_augmentation(self) -> None:
        if not 0 < self.min_crop_area <= 1:
            raise ValueError(f"min_crop_area={self.min_crop_area} must be over 0 and at most 1")
        limits = dict.fromkeys(("horizontal_flip", "vertical_flip", "random_erasing", "color_jitter"), 1)
        limits["randaugment_magnitude"] = 30
        for name in ("random_shift", "randaugment_ops", "mixup_alpha", "cutmix_alpha", *limits):
            if not 0 <= getattr(self, name) <= limits.get(name, torch.inf):
                bound = f"from 0 to {limits[name]}" if name in limits else "0 or more"
                raise ValueError(f"{name}={getattr(self, name)} must be {bound}")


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
            raise ValueError(f"RandAugment and color_jitter need 1 or 3 channels, not {processor.num_channels}")
        if settings.min_crop_area < 1 and self.crops_to_fixed_size and processor.output_size is None:
            raise ValueError("min_crop_area needs a processor with a fixed height and width")
        if settings.random_shift >= min(processor.output_size or (torch.inf,)):
            raise ValueError(f"random_shift={settings.random_shift} is too far for {processor.output_size} pixels")
        self.erasing = v2.RandomErasing(settings.random_erasing) if settings.random_erasing else None

    def __call__(self, pixels: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """One picture, (channels, height, width), framed for the model; and its mask, (height, width)."""
        pixels, mask = self._crop(pixels, mask)
        if shift := self.settings.random_shift:
            (top, left), (height, width) = torch.randint(2 * shift + 1, (2,)).tolist(), pixels.shape[-2:]

            def shifted(values: Tensor) -> Tensor:
                padded = v2.functional.pad(values, [shift], padding_mode="reflect")
                return padded[:, top : top + height, left : left + width]

            pixels, mask = shifted(pixels), None if mask is None else shifted(mask[None])[0]
        for axis in self.flipped_axes():
            pixels, mask = pixels.flip(axis), None if mask is None else mask.flip(axis)
        return self._repaint(pixels), mask

    def flipped_axes(self) -> list[int]:
        chances = {-1: self.settings.horizontal_flip, -2: self.settings.vertical_flip}
        return [axis for axis, chance in chances.items() if chance and torch.rand(()) < chance]

    def _repaint(self, pixels: Tensor) -> Tensor:
        for recoloring in self.recolorings:
            pixels = recoloring(pixels)
        if self.erasing is not None:
            erased = self.erasing(torch.ones(1, *pixels.shape[-2:])) == 0
            noise = torch.rand(pixels.shape) * (256 if pixels.dtype == torch.uint8 else 1)
            pixels = torch.where(erased, noise.to(pixels.dtype), pixels)
        return pixels

    def _window(self, pixels: Tensor, aspect: float) -> tuple[slice, slice]:
        crop = v2.RandomResizedCrop(1, (self.settings.min_crop_area, 1), (aspect * 3 / 4, aspect * 4 / 3))
        box = crop.make_params([pixels])
        top, left, height, width = box["top"], box["left"], max(1, box["height"]), max(1, box["width"])
        return slice(top, top + height), slice(left, left + width)

    def _crop(self, pixels: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        size = self.processor.output_size
        if self.settings.min_crop_area == 1 or size is None:
            pixels = self.processor.frame(pixels)
            return pixels, None if mask is None else resize_mask(mask, (pixels.shape[-2], pixels.shape[-1]))
        # Stay near the shape that evaluation shows: the centre crop's, or else the whole picture's.
        shown = size if getattr(self.processor, "do_center_crop", False) else pixels.shape[-2:]
        window = ..., *self._window(pixels, shown[1] / shown[0])
        if mask is not None:
            mask = resize_mask(mask[window], size)
        return resize(pixels[window], size, self.processor.resample), mask

    @property
    def mixes(self) -> bool:
        return bool(self.settings.mixup_alpha or self.settings.cutmix_alpha)

    def mix(self, frames: list[Tensor], targets: Tensor) -> tuple[list[Tensor], Tensor]:
        """MixUp or CutMix over a batch. `targets` are (batch, classes)."""
        alphas = {v2.MixUp: self.settings.mixup_alpha, v2.CutMix: self.settings.cutmix_alpha}
        mixer = v2.RandomChoice([kind(alpha=alpha) for kind, alpha in alphas.items() if alpha])
        batch = torch.stack([v2.functional.to_dtype(frame, torch.float32, scale=True) for frame in frames])
        mixed, targets = mixer(batch, targets)
        return list(mixed), targets


class BoxAugmenter(Augmenter):
    crops_to_fixed_size = False

    def with_boxes(self, pixels: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The framed picture, its boxes, and which of those still show. Boxes are corners, as shares of the picture."""
        shows = torch.ones(len(boxes), dtype=torch.bool)
        if self.settings.min_crop_area < 1:
            height, width = pixels.shape[-2:]
            rows, columns = self._window(pixels, width / height)
            pixels = pixels[:, rows, columns]
            points = boxes.view(-1, 2, 2) * torch.tensor([width, height]) - torch.tensor([columns.start, rows.start])
            whole = (points / torch.tensor(pixels.shape[:0:-1])).flatten(1)
            boxes = whole.clamp(0, 1)
            shows = box_area(boxes) > _LEAST_SHOWN * box_area(whole)
        pixels = self.processor.frame(pixels)
        for axis in self.flipped_axes():
            sides = [0, 2] if axis == -1 else [1, 3]
            pixels, boxes = pixels.flip(axis), boxes.index_copy(1, torch.tensor(sides), 1 - boxes[:, sides[::-1]])
        return self._repaint(pixels), boxes, shows
