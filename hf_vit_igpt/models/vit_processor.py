"""Images to `pixel_values`, and a model's outputs back to masks or boxes."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import islice
from typing import Any, Self

import torch
from PIL.Image import Image, Resampling
from torch import Tensor
from torch.nn import functional as F
from transformers import BatchFeature

from .base_config import VisionConfig
from .base_processor import Settings, Size, VisionImageProcessor, resize, resize_mask, size_dict
from .detection_outputs import DEFAULT_THRESHOLD, post_process
from .errors import InputError
from .images import as_list, read_mask, to_pil
from .mask_resizing import resize_and_argmax

_IMAGES_FOR_STATISTICS = 512
_MAX_ASPECT_RATIO = 64  # a thinner strip is cut before it is enlarged, as the crop keeps only its middle anyway
_MAX_PIXELS = 8192**2
_IGNORE_INDEX = 255  # in transformers' segmentation maps

Resizer = Callable[[Tensor, tuple[int, int]], Tensor]


def _trim_to_middle(pixels: Tensor, max_side: int) -> Tensor:
    height, width = pixels.shape[-2:]
    top = max(0, height - max_side) // 2
    left = max(0, width - max_side) // 2
    return pixels[..., top : height - top, left : width - left]


def _per_channel(name: str, values: float | Sequence[float], num_channels: int) -> list[float]:
    listed = torch.as_tensor(values, dtype=torch.float64).flatten().tolist()
    if len(set(listed)) == 1:
        return listed[:1] * num_channels
    if len(listed) != num_channels:
        raise InputError(f"{name} has {len(listed)} values for {num_channels} channels")
    return listed


def _convnext_size_settings(side: int, crop_fraction: float) -> Settings:
    """CvT uses ConvNeXt's processor, whose one size means a centre crop under 384 pixels and a plain resize above."""
    if side >= 384:
        return {"size": side, "do_center_crop": False}
    return {"size": {"shortest_edge": int(side / crop_fraction)}, "do_center_crop": True, "crop_size": side}


class PatchViTImageProcessor(VisionImageProcessor):
    """Resizes, crops and normalises. Most settings have the names and meanings of transformers' ViT processor.

    Args:
        round_crop: Place an odd crop margin as torchvision and timm do. transformers rounds it down.
        rescale_first: Resize floats and not bytes, as DINOv3 does.
        do_reduce_labels: In `segmentation_maps`, ignore class 0 and lower the other ids by one, as for ADE20K.
        scale: Multiply an image's own height and width by this, in place of resizing it to `size`. It is for a model
            that reads tiles. Giving `size` without it turns it off.
        max_pixels: With `scale`, an image that would have more pixels is shrunk to this many, and keeps its shape.
        max_whole_pixels: With `scale`, an image of up to this many pixels is resized to `size` all the same.
        threshold: The score that a detected object must exceed. A run chooses it on its validation images.
        nms_iou: Of two boxes of one class that overlap by more than this, only the surer stays. 1 keeps both.
    """

    _auto_class = "AutoImageProcessor"
    model_input_names = ["pixel_values"]
    _default_nms_iou = 0.5

    def __init__(
        self,
        size: Size = 224,
        *,
        do_resize: bool = True,
        default_to_square: bool | None = None,
        resample: int = Resampling.BILINEAR,
        do_center_crop: bool = False,
        crop_size: Size | None = None,
        round_crop: bool = False,
        do_rescale: bool = True,
        rescale_factor: float = 1 / 255,
        do_normalize: bool = True,
        image_mean: float | Sequence[float] = 0.5,
        image_std: float | Sequence[float] = 0.5,
        num_channels: int | None = None,
        rescale_first: bool = False,
        do_reduce_labels: bool = False,
        scale: float | None = None,
        max_pixels: int | None = None,
        max_whole_pixels: int | None = None,
        threshold: float | None = None,
        nms_iou: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(resample, **kwargs)
        if do_center_crop and not crop_size:
            raise InputError("do_center_crop needs a crop_size")
        if num_channels is None:
            num_channels = len(image_mean) if isinstance(image_mean, Sequence) else 3
        if isinstance(size, int) and default_to_square is False:
            size = {"shortest_edge": size}
        self.num_channels = num_channels
        self.do_resize = do_resize
        self.size = size_dict(size)
        self.default_to_square = default_to_square
        self.do_center_crop = bool(do_center_crop)
        self.crop_size = size_dict(crop_size) if crop_size else {}
        self.round_crop = round_crop
        self.do_rescale = do_rescale
        self.rescale_factor = rescale_factor
        self.rescale_first = rescale_first
        self.do_normalize = do_normalize
        self.image_mean = _per_channel("image_mean", image_mean, num_channels)
        self.image_std = _per_channel("image_std", image_std, num_channels)
        self.do_reduce_labels = do_reduce_labels
        self.scale = scale
        self.max_pixels = max_pixels
        self.max_whole_pixels = max_whole_pixels
        self.threshold = threshold
        self.nms_iou = nms_iou
        self._check_scale_and_thresholds()

    def _check_scale_and_thresholds(self) -> None:
        if self.scale is not None and (self.do_center_crop or not 0 < self.scale < math.inf):
            raise InputError(f"scale={self.scale} must be over 0, and does not go with do_center_crop")
        if self.max_pixels is not None and (self.scale is None or self.max_pixels < 1):
            raise InputError(f"max_pixels={self.max_pixels} must be at least 1, and needs a scale")
        if self.max_whole_pixels is not None and (self.scale is None or "height" not in self.size):
            raise InputError(f"max_whole_pixels={self.max_whole_pixels} needs a scale, and a size of height and width")
        for name, value in (("threshold", self.threshold), ("nms_iou", self.nms_iou)):
            if value is not None and not 0 <= value <= 1:
                raise InputError(f"{name}={value} must be from 0 to 1")

    @classmethod
    def _translate_stock_settings(cls, family: str, settings: Settings) -> Settings:
        if family == "ConvNext":
            crop_fraction = settings.pop("crop_pct")
            settings |= _convnext_size_settings(settings["size"]["shortest_edge"], crop_fraction)
        elif family == "Siglip2":  # the largest square within its budget of patches
            settings["size"] = math.isqrt(settings.pop("max_num_patches")) * settings.pop("patch_size")
        elif family == "DINOv3ViT":
            settings["rescale_first"] = True
        return settings

    @classmethod
    def _apply_overrides(cls, saved: Settings, overrides: Settings) -> Settings:
        implied: Settings = {}
        # The saved crop would cut a new size down, or pad it with black.
        if saved.get("do_center_crop") and "size" in overrides and "crop_size" not in overrides:
            implied["do_center_crop"] = "height" not in size_dict(overrides["size"])
        if "size" in overrides and "scale" not in overrides:
            implied.update(scale=None, max_pixels=None, max_whole_pixels=None)
        num_channels = overrides.get("num_channels")
        for name in ("image_mean", "image_std"):
            values = saved.get(name)
            if num_channels and isinstance(values, Sequence) and len(values) != num_channels:
                implied[name] = sum(values) / len(values)
        return saved | implied | overrides

    def _for_call(self, settings: Settings) -> Self:
        # As in transformers, a call's `size` leaves the crop on.
        if settings.get("size") is not None and settings.get("do_center_crop") is None:
            settings = settings | {"do_center_crop": self.do_center_crop}
        return super()._for_call(settings)

    @classmethod
    def for_new_model(cls, config: VisionConfig, images: Iterable[Any], seed: int) -> Self:
        processor = cls(config.image_size, num_channels=config.num_channels, do_normalize=False)
        values = processor(islice(images, _IMAGES_FOR_STATISTICS))["pixel_values"]
        std, mean = torch.std_mean(values, dim=(0, 2, 3))
        return processor.replace(do_normalize=True, image_mean=mean.tolist(), image_std=std.clamp(min=0.01).tolist())

    def for_fine_tuning(self, overrides: Settings) -> tuple[Self, Settings]:
        settings = {"num_channels": overrides.get("num_channels", self.num_channels)}
        settings.update(threshold=None, nms_iou=None)  # they were chosen for the weights before this run
        if self.do_reduce_labels:  # a run finds the meaning of the masks' values in its own data
            settings["do_reduce_labels"] = False
        if "image_size" in overrides:
            settings.update(size=overrides["image_size"], do_resize=True)
        elif self.scale is not None and (self.max_whole_pixels or "segmentation_head" not in overrides):
            # Only a segmenter that goes on training keeps its scale.
            settings["size"] = self.size
        processor = self.replace(**settings)
        if processor.output_size is None:
            return processor, {}
        # Resizing the position table once is cheaper than resizing it in every step.
        return processor, {"image_size": list(processor.output_size)}

    @property
    def output_size(self) -> tuple[int, int] | None:
        if self.do_center_crop:
            return self.crop_size["height"], self.crop_size["width"]
        if self.do_resize and self.scale is None and "height" in self.size:
            return self.size["height"], self.size["width"]
        return None

    @property
    def min_side(self) -> int | None:
        return super().min_side if self.scale is None else None

    def scaled_size(self, height: int, width: int) -> tuple[int, int]:
        """The size that `scale` and `max_pixels` give an image."""
        if height * width <= (self.max_whole_pixels or 0):
            return self.size["height"], self.size["width"]
        scale = self.scale or 1.0
        if self.max_pixels is not None:
            scale = min(scale, math.sqrt(self.max_pixels / (height * width)))
        return max(1, round(height * scale)), max(1, round(width * scale))

    def describe_size(self) -> str:
        if self.scale is None:
            return super().describe_size()
        if self.max_whole_pixels:
            return self.replace(size=self.size).describe_size()
        resolution = "their own resolution" if self.scale == 1 else f"{self.scale:.3g} times their own resolution"
        limit = "" if self.max_pixels is None else f", up to {self.max_pixels / 1e6:.3g} megapixels"
        return (
            f"images at {resolution}{limit}, in tiles {self.size['height']} pixels high and {self.size['width']} wide"
        )

    @property
    def deep_rescale_factor(self) -> float | None:
        """As in transformers, a chosen factor applies to every image. The default one is meant for bytes alone."""
        if not self.do_rescale:
            return 1.0
        if math.isclose(self.rescale_factor, 1 / 255, rel_tol=1e-4) or self.pixel_ranges:
            return None
        return self.rescale_factor

    def resize_and_crop(self, pixels: Tensor) -> Tensor:
        if self.rescale_first and self.do_rescale and pixels.dtype == torch.uint8:
            pixels = pixels * self.rescale_factor
        resized = self._resize(pixels, partial(resize, resample=self.resample))
        return self._center_crop(resized, fill=0)

    def resize_and_crop_mask(self, ids: Tensor) -> Tensor:
        return self._center_crop(self._resize(ids, resize_mask), fill=_IGNORE_INDEX)

    def _resize(self, pixels: Tensor, resize_to: Resizer) -> Tensor:
        if not self.do_resize:
            return pixels
        if self.scale is not None:
            return resize_to(pixels, self.scaled_size(*pixels.shape[-2:]))
        if "height" in self.size:
            return resize_to(pixels, (self.size["height"], self.size["width"]))
        edge = self.size["shortest_edge"]
        short_side = min(pixels.shape[-2:])
        if self.do_center_crop:
            pixels = _trim_to_middle(pixels, _MAX_ASPECT_RATIO * short_side)
        height, width = pixels.shape[-2:]
        size = (edge * height // short_side, edge * width // short_side)
        if math.prod(size) > _MAX_PIXELS:
            raise InputError(f"an image of {height}x{width} pixels is too thin for shortest_edge={edge} without a crop")
        return resize_to(pixels, size)

    def _center_crop(self, pixels: Tensor, fill: int) -> Tensor:
        """A side that is too short is padded with `fill`."""
        if not self.do_center_crop:
            return pixels
        padding = []
        for axis, name in ((-1, "width"), (-2, "height")):
            excess = pixels.shape[axis] - self.crop_size[name]
            before = round(excess / 2) if self.round_crop else int(excess / 2)
            padding += [-before, before - excess]
        return F.pad(pixels, padding, value=fill)  # negative padding crops

    def _mean_and_std(self) -> Tensor:
        return torch.tensor([self.image_mean, self.image_std])[..., None, None]  # (2, channels, 1, 1)

    def encode(self, frames: Sequence[Tensor]) -> dict[str, Tensor]:
        if len({frame.shape for frame in frames}) > 1:
            raise InputError(
                "images of different sizes cannot share a batch, even with do_pad; "
                "give the processor a height and width"
            )
        scale = self.rescale_factor if self.do_rescale else 1.0
        # Float images were rescaled when they were read.
        values = torch.stack([frame * scale if frame.dtype == torch.uint8 else frame for frame in frames])
        if self.do_normalize:
            mean, std = self._mean_and_std()
            values = (values - mean) / std
        return {"pixel_values": values.contiguous()}

    def preprocess(
        self, images: Any, segmentation_maps: Any = None, *, return_tensors: str | None = None, **settings: Any
    ) -> BatchFeature:
        processor = self._for_call(settings)
        tensors = processor._encode_images(images)
        if segmentation_maps is not None:
            tensors["labels"] = processor._encode_masks(segmentation_maps)
        return processor._as_batch(tensors, return_tensors)

    def _encode_masks(self, masks: Any) -> Tensor:
        ids = torch.stack([self.resize_and_crop_mask(read_mask(mask)) for mask in as_list(masks, image_axes=2)])
        if not self.do_reduce_labels:
            return ids
        is_ignored = (ids == 0) | (ids == _IGNORE_INDEX)
        return torch.where(is_ignored, _IGNORE_INDEX, ids - 1)

    def decode(self, pixel_values: Tensor) -> list[Image]:
        """(batch, channels, height, width) back to images."""
        values = pixel_values.detach().float().cpu()
        if self.do_normalize:
            mean, std = self._mean_and_std()
            values = values * std + mean
        white = 255 * self.rescale_factor if self.do_rescale else 255
        return [to_pil(image) for image in values / white]

    def post_process_semantic_segmentation(
        self, outputs: Any, target_sizes: Sequence[tuple[int, int]] | None = None
    ) -> list[Tensor]:
        """One (height, width) map of class ids for each image, at its target size."""
        logits = outputs["logits"].float()  # (batch, classes, rows, columns)
        if target_sizes is None:
            return list(logits.argmax(1))
        if self.do_center_crop:
            raise InputError("this processor crops the centre, so its masks do not cover the image; set a plain size")
        masks = []
        for image_logits, (height, width) in zip(logits, target_sizes, strict=True):
            ids = torch.empty((int(height), int(width)), dtype=torch.long, device=logits.device)
            masks.append(resize_and_argmax([image_logits], image_logits.shape[1], out=ids))
        return masks

    @property
    def detection_threshold(self) -> float:
        return DEFAULT_THRESHOLD if self.threshold is None else self.threshold

    @property
    def detection_nms_iou(self) -> float:
        return self._default_nms_iou if self.nms_iou is None else self.nms_iou

    def post_process_object_detection(
        self, outputs: Any, threshold: float | None = None, target_sizes: Any = None
    ) -> list[dict[str, Tensor]]:
        """Each image's `scores`, `labels` and `boxes` over `threshold`, which by default is the saved one.

        Boxes are (left, top, right, bottom), in pixels if `target_sizes` gives each image's height and width.
        """
        if self.do_center_crop and target_sizes is not None:
            raise InputError("this processor crops the centre, so its boxes do not cover the image; set a plain size")
        threshold = self.detection_threshold if threshold is None else threshold
        return post_process(outputs, threshold, self.detection_nms_iou, target_sizes)
