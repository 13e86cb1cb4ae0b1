"""Images of any shape to a padded batch, for DETR."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

import torch
from PIL.Image import Resampling
from torch import Tensor
from torch.nn import functional as F
from transformers import BatchFeature

from .base_config import VisionConfig
from .base_processor import Settings, Size, resize, size_dict
from .errors import InputError
from .vit_processor import PatchViTImageProcessor

_LONG_SIDE_RATIO = 1333 / 800  # the paper's limit on the long side


def _detr_size_dict(size: Size, max_size: int | None) -> dict[str, int]:
    if isinstance(size, Sequence):
        return size_dict(size)
    given = {"shortest_edge": size} if isinstance(size, int) else dict(size)
    longest_edge = given.pop("longest_edge", None) or max_size
    sides = size_dict(given)
    if "shortest_edge" in sides:
        sides["longest_edge"] = longest_edge or round(sides["shortest_edge"] * _LONG_SIDE_RATIO)
    return sides


class QueryDETRImageProcessor(PatchViTImageProcessor):
    """Resizes and normalises images, and pads them to the largest of their batch.

    Args:
        size: One number is the short side, and images keep their shape. Two are a fixed height and width.
        max_size: The limit on the long side, where `size` gives none. By default it is 1333/800 of the short side.
    """

    _auto_class = "AutoImageProcessor"
    model_input_names = ["pixel_values", "pixel_mask"]
    _default_nms_iou = 1.0  # a DETR that is trained to the end gives each object one box

    _fixed_arguments = PatchViTImageProcessor._fixed_arguments | {
        "do_pad": (True,),
        "default_to_square": (False,),
        "do_center_crop": (False,),
        "do_reduce_labels": (False,),
    }
    # These two describe `annotations`, which are refused.
    _inert_arguments = (*PatchViTImageProcessor._inert_arguments, "format", "do_convert_annotations")

    def __init__(
        self,
        size: Size = 800,
        *,
        max_size: int | None = None,
        resample: int = Resampling.BILINEAR,
        image_mean: float | Sequence[float] = (0.485, 0.456, 0.406),
        image_std: float | Sequence[float] = (0.229, 0.224, 0.225),
        **kwargs: Any,
    ) -> None:
        self._check_fixed_arguments(kwargs)
        super().__init__(resample=resample, image_mean=image_mean, image_std=image_std, **kwargs)
        self.size = _detr_size_dict(size, max_size)

    @classmethod
    def for_new_model(cls, config: VisionConfig, images: Iterable[Any], seed: int) -> Self:
        return cls(config.image_size)

    def for_fine_tuning(self, overrides: Settings) -> tuple[Self, Settings]:
        processor = self.replace(size=overrides["image_size"], do_resize=True) if "image_size" in overrides else self
        processor = processor.replace(threshold=None, nms_iou=None)
        return processor, {"image_size": processor.size.get("shortest_edge") or processor.output_size}

    def resize_and_crop(self, pixels: Tensor) -> Tensor:
        if not self.do_resize or self.output_size:
            return super().resize_and_crop(pixels)
        height, width = pixels.shape[-2:]
        short, long = sorted((height, width))
        edge = min(self.size["shortest_edge"], self.size["longest_edge"] * short / long)
        # The sides are rounded as transformers rounds them, so that both see the same pixels.
        if round(edge) == short:
            return pixels
        new_short = max(1, round(edge))
        new_long = int(edge * long / short)
        size = (new_short, new_long) if height <= width else (new_long, new_short)
        return resize(pixels, size, self.resample)

    def encode(self, frames: Sequence[Tensor]) -> dict[str, Tensor]:
        height = max(frame.shape[-2] for frame in frames)
        width = max(frame.shape[-1] for frame in frames)
        values, masks = [], []
        for frame in frames:
            padding = (0, width - frame.shape[-1], 0, height - frame.shape[-2])  # on the right and at the bottom
            values.append(F.pad(super().encode([frame])["pixel_values"], padding))
            masks.append(F.pad(torch.ones(frame.shape[-2:], dtype=torch.bool), padding))
        return {"pixel_values": torch.cat(values), "pixel_mask": torch.stack(masks)}

    def preprocess(  # type: ignore[override]
        self, images: Any, annotations: Any = None, *, return_tensors: str | None = None, **settings: Any
    ) -> BatchFeature:
        if annotations is not None:
            raise InputError(f"{type(self).__name__} takes no annotations; give the boxes to VisionTrainer or `train`")
        return super().preprocess(images, return_tensors=return_tensors, **settings)
