"""Images to `pixel_values`, and segmentation logits back to masks."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import islice
from typing import Any, Self

import torch
import transformers
from PIL.Image import Image, Resampling
from torch import Tensor
from torch.nn import functional as F
from transformers import BatchFeature

from .base_config import VisionConfig
from .base_processor import VisionImageProcessor, resize, resize_mask, size_dict
from .errors import InputError
from .images import as_list, read_image, read_mask, to_pil

_IMAGES_FOR_STATISTICS = 512
_LONGEST_ASPECT = 64  # a thinner strip is cut before it is enlarged, as the crop keeps only its middle anyway
_MAX_PIXELS = 8192**2
_LOGITS_AT_ONCE = 1 << 27


def _middle(pixels: Tensor, longest_side: int) -> Tensor:
    top, left = (max(0, side - longest_side) // 2 for side in pixels.shape[-2:])
    return pixels[..., top : pixels.shape[-2] - top, left : pixels.shape[-1] - left]


def _best_classes(logits: Tensor, size: tuple[int, ...]) -> Tensor:
    """A few classes at a time, or a large photo's logits would fill the memory."""
    count, best = max(1, _LOGITS_AT_ONCE // math.prod(size)), logits.new_full(size, -torch.inf)
    ids = torch.zeros_like(best, dtype=torch.long)
    for first in range(0, len(logits), count):
        values, indices = F.interpolate(logits[None, first : first + count], size, mode="bilinear")[0].max(0)
        ids, best = (indices + first).where(values > best, ids), values.maximum(best)
    return ids


def _per_channel(name: str, values: float | Sequence[float], num_channels: int) -> list[float]:
    listed = [float(value) for value in torch.as_tensor(values, dtype=torch.float64).flatten()]
    if len(set(listed)) == 1:
        return listed[:1] * num_channels
    if len(listed) != num_channels:
        raise InputError(f"{name} has {len(listed)} values for {num_channels} channels")
    return listed


def _convnext_framing(saved: dict[str, Any]) -> dict[str, Any]:
    """transformers' CvT has ConvNeXt's processor, whose one size means a crop under 384 pixels and a squeeze above."""
    side = saved["size"] if isinstance(saved["size"], int) else saved["size"]["shortest_edge"]
    if side >= 384:
        return {"size": side, "do_center_crop": False}
    resized = int(side / (saved.get("crop_pct") or 0.875))
    return {"size": {"shortest_edge": resized}, "do_center_crop": True, "crop_size": side}


def _stock_settings(family: str, saved: dict[str, Any]) -> dict[str, Any]:
    """By transformers' own class, which knows what an old file leaves out, and what a bare number means in it."""
    settings = getattr(transformers, f"{family}ImageProcessor")(**saved).to_dict()
    if family == "Siglip2":  # a square of its budget of patches
        settings["size"] = math.isqrt(settings["max_num_patches"]) * settings["patch_size"]
    return settings | {"rescale_first": family == "DINOv3ViT"}


class PatchViTImageProcessor(VisionImageProcessor):
    """Resizes, crops and normalises. The settings have the names and meanings of transformers' ViT processor.

    `round_crop` places an odd crop margin as torchvision and timm do; transformers rounds it down.
    `rescale_first` resizes floats and not bytes, as DINOv3 does.
    """

    _auto_class = "AutoImageProcessor"
    model_input_names = ["pixel_values"]

    def __init__(
        self,
        size: Any = 224,
        *,
        do_resize: bool = True,
        resample: int = Resampling.BILINEAR,
        do_center_crop: bool = False,
        crop_size: Any = None,
        round_crop: bool = False,
        do_rescale: bool = True,
        rescale_factor: float = 1 / 255,
        do_normalize: bool = True,
        image_mean: float | Sequence[float] = 0.5,
        image_std: float | Sequence[float] = 0.5,
        num_channels: int | None = None,
        rescale_first: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(resample, **kwargs)
        if do_center_crop and crop_size is None:
            raise InputError("do_center_crop needs a crop_size")
        self.num_channels = num_channels or (len(image_mean) if isinstance(image_mean, Sequence) else 3)
        self.do_resize, self.size = do_resize, size_dict(size)
        self.do_center_crop, self.round_crop = bool(do_center_crop), round_crop
        self.crop_size = size_dict(crop_size) if crop_size else {}
        self.do_rescale, self.rescale_factor = do_rescale, rescale_factor
        self.do_normalize, self.rescale_first = do_normalize, rescale_first
        self.image_mean = _per_channel("image_mean", image_mean, self.num_channels)
        self.image_std = _per_channel("image_std", image_std, self.num_channels)

    @classmethod
    def from_dict(cls, image_processor_dict: dict[str, Any], **kwargs: Any) -> Any:
        saved = image_processor_dict
        kind = str(saved.get("image_processor_type") or saved.get("feature_extractor_type"))
        if kind.startswith("ConvNext"):
            saved = saved | _convnext_framing(saved)
        elif found := re.match("(CLIP|Siglip2?|DeiT|DINOv3ViT)(ImageProcessor|FeatureExtractor)", kind):
            saved = _stock_settings(found[1], saved)
        return super().from_dict(saved, **kwargs)

    @classmethod
    def _overridden(cls, saved: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
        implied: dict[str, Any] = {}
        # The saved crop would cut a new size down, or pad it with black.
        if "size" in overrides and "crop_size" not in overrides and "height" in size_dict(overrides["size"]):
            implied["do_center_crop"] = False
        for name in ("image_mean", "image_std"):
            values = saved.get(name)
            if isinstance(values, Sequence) and (overrides.get("num_channels") or len(values)) != len(values):
                implied[name] = sum(values) / len(values)
        return saved | implied | overrides

    @classmethod
    def for_new_model(cls, config: VisionConfig, images: Iterable[Any], seed: int) -> Self:
        processor = cls(config.image_size, num_channels=config.num_channels, do_normalize=False)
        values = processor(islice(images, _IMAGES_FOR_STATISTICS))["pixel_values"]
        std, mean = torch.std_mean(values, dim=(0, 2, 3))
        return processor.replace(do_normalize=True, image_mean=mean.tolist(), image_std=std.clamp(min=0.01).tolist())

    def for_fine_tuning(self, overrides: dict[str, Any]) -> tuple[Self, dict[str, Any]]:
        settings = {"num_channels": overrides.get("num_channels", self.num_channels)}
        if "image_size" in overrides:
            settings.update(size=overrides["image_size"], do_resize=True)
        processor = self.replace(**settings)
        # Resizing the position table once is cheaper than resizing it in every step.
        return processor, {"image_size": list(processor.output_size)} if processor.output_size else {}

    @property
    def output_size(self) -> tuple[int, int] | None:
        size = self.crop_size if self.do_center_crop else self.size if self.do_resize else {}
        return (size["height"], size["width"]) if "height" in size else None

    def _read(self, image: Any, min_side: int | None) -> Tensor:
        return read_image(image, self.num_channels, check_range=self.do_rescale, min_side=min_side)

    def resize_and_crop(self, pixels: Tensor) -> Tensor:
        if self.rescale_first and self.do_rescale and pixels.dtype == torch.uint8:
            pixels = pixels * self.rescale_factor
        return self._frame(pixels, partial(resize, resample=self.resample), fill=0)

    def resize_and_crop_mask(self, ids: Tensor) -> Tensor:
        return self._frame(ids, resize_mask, fill=255)

    def _frame(self, pixels: Tensor, resize_to: Callable[[Tensor, tuple[int, int]], Tensor], fill: int) -> Tensor:
        if self.do_resize and "shortest_edge" in self.size:
            if self.do_center_crop:
                pixels = _middle(pixels, _LONGEST_ASPECT * min(pixels.shape[-2:]))
            height, width = pixels.shape[-2:]
            edge, shortest = self.size["shortest_edge"], min(height, width)
            if edge**2 * max(height, width) // shortest > _MAX_PIXELS:
                raise InputError(
                    f"an image of {height}x{width} pixels is too thin for shortest_edge={edge} without a crop"
                )
            pixels = resize_to(pixels, (edge * height // shortest, edge * width // shortest))
        elif self.do_resize:
            pixels = resize_to(pixels, (self.size["height"], self.size["width"]))
        if self.do_center_crop:
            margins = []
            for side, kept in (
                (pixels.shape[-1], self.crop_size["width"]),
                (pixels.shape[-2], self.crop_size["height"]),
            ):
                before = (round if self.round_crop else int)((side - kept) / 2)
                margins += [-before, kept - side + before]
            pixels = F.pad(pixels, margins, value=fill)  # negative margins crop
        return pixels

    def encode(self, frames: Sequence[Tensor]) -> dict[str, Tensor]:
        if len({frame.shape for frame in frames}) > 1:
            raise InputError("images of different sizes cannot share a batch; give the processor a height and width")
        # Float images already run from 0 to 1.
        scale = self.rescale_factor if self.do_rescale else 1.0
        values = torch.stack([frame * scale if frame.dtype == torch.uint8 else frame for frame in frames])
        if self.do_normalize:
            mean, std = torch.tensor([self.image_mean, self.image_std])[..., None, None]
            values = (values - mean) / std
        return {"pixel_values": values.contiguous()}

    def preprocess(
        self, images: Any, segmentation_maps: Any = None, *, return_tensors: str | None = None, **settings: Any
    ) -> BatchFeature:
        features = dict(super().preprocess(images, **settings))
        if segmentation_maps is not None:
            processor = self.replace(**settings)
            masks = as_list(segmentation_maps, image_axes=2)
            features["labels"] = torch.stack([processor.resize_and_crop_mask(read_mask(mask)) for mask in masks])
        return BatchFeature(features, tensor_type=return_tensors)

    def decode(self, pixel_values: Tensor) -> list[Image]:
        """(batch, channels, height, width) back to images."""
        values = pixel_values.detach().float().cpu()
        if self.do_normalize:
            mean, std = torch.tensor([self.image_mean, self.image_std])[..., None, None]
            values = values * std + mean
        return [to_pil(image) for image in values / (255 * (self.rescale_factor if self.do_rescale else 1))]

    def post_process_semantic_segmentation(
        self, outputs: Any, target_sizes: Sequence[tuple[int, int]] | None = None
    ) -> list[Tensor]:
        """One (height, width) map of class ids for each image, at its target size."""
        logits = outputs["logits"].float()
        if target_sizes is None:
            return list(logits.argmax(1))
        if self.do_center_crop:
            raise InputError("this processor crops the centre, so its masks do not cover the image; set a plain size")
        return [_best_classes(image, tuple(map(int, size))) for image, size in zip(logits, target_sizes, strict=True)]
