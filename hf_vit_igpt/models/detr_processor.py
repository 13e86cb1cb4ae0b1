"""Images of any shape to a padded batch, and DETR's outputs back to boxes in pixels."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

import torch
from PIL.Image import Resampling
from torch import Tensor
from torch.nn import functional as F

from .base_config import VisionConfig
from .base_processor import resize, size_dict
from .detr_loss import corners
from .vit_processor import PatchViTImageProcessor

_LONGEST_FRACTION = 1333 / 800  # the paper's limit on the long side


def _sides(size: Any, longest: int | None) -> dict[str, int]:
    given = {"shortest_edge": size} if isinstance(size, int) else size
    if isinstance(given, Sequence):
        return size_dict(given)
    longest = dict(given).get("longest_edge") or longest
    sides = size_dict({**given, "longest_edge": None})
    if "shortest_edge" in sides:
        sides["longest_edge"] = longest or round(sides["shortest_edge"] * _LONGEST_FRACTION)
    return sides


class QueryDETRImageProcessor(PatchViTImageProcessor):
    """One number as `size` is the short side, and images keep their shape; two are a fixed height and width."""

    _auto_class = "AutoImageProcessor"
    model_input_names = ["pixel_values", "pixel_mask"]

    def __init__(
        self,
        size: Any = 800,
        *,
        do_resize: bool = True,
        resample: int = Resampling.BILINEAR,
        do_rescale: bool = True,
        rescale_factor: float = 1 / 255,
        do_normalize: bool = True,
        image_mean: float | Sequence[float] = (0.485, 0.456, 0.406),
        image_std: float | Sequence[float] = (0.229, 0.224, 0.225),
        **kwargs: Any,
    ) -> None:
        super().__init__(
            do_resize=do_resize,
            resample=resample,
            do_rescale=do_rescale,
            rescale_factor=rescale_factor,
            do_normalize=do_normalize,
            image_mean=image_mean,
            image_std=image_std,
        )
        self.size = _sides(size, kwargs.get("max_size"))  # its name in older files

    @classmethod
    def _overridden(cls, saved: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
        return saved | overrides  # there is no crop to bring along

    @classmethod
    def for_new_model(cls, config: VisionConfig, images: Iterable[Any], seed: int) -> Self:
        return cls(config.image_size)

    def for_fine_tuning(self, overrides: dict[str, Any]) -> tuple[Self, dict[str, Any]]:
        processor = self.replace(size=overrides["image_size"], do_resize=True) if "image_size" in overrides else self
        return processor, {"image_size": processor.size.get("shortest_edge") or processor.output_size}

    def resize_and_crop(self, pixels: Tensor) -> Tensor:
        if not self.do_resize or self.output_size:
            return super().resize_and_crop(pixels)
        short, long = sorted(pixels.shape[-2:])
        edge = min(self.size["shortest_edge"], self.size["longest_edge"] * short / long)
        # Rounded as transformers does, so that both see the same pixels.
        sides = (short, long) if round(edge) == short else (max(1, round(edge)), int(edge * long / short))
        return resize(pixels, sides if pixels.shape[-2] <= pixels.shape[-1] else sides[::-1], self.resample)

    def encode(self, frames: Sequence[Tensor]) -> dict[str, Tensor]:
        height, width = (max(frame.shape[axis] for frame in frames) for axis in (-2, -1))
        values, masks = [], []
        for frame in frames:
            padding = 0, width - frame.shape[-1], 0, height - frame.shape[-2]
            values.append(F.pad(super().encode([frame])["pixel_values"], padding))
            masks.append(F.pad(torch.ones(frame.shape[-2:], dtype=torch.bool), padding))
        return {"pixel_values": torch.cat(values), "pixel_mask": torch.stack(masks)}

    def post_process_object_detection(
        self, outputs: Any, threshold: float = 0.5, target_sizes: Any = None
    ) -> list[dict[str, Tensor]]:
        """Each image's `scores`, `labels` and `boxes` over `threshold`, with each query under its best class.

        Boxes are (left, top, right, bottom), in pixels if `target_sizes` gives each image's height and width.
        """
        scores, classes = outputs["logits"].float().softmax(-1)[..., :-1].max(-1)
        boxes = corners(outputs["pred_boxes"].float())
        if target_sizes is not None:
            boxes = boxes * torch.as_tensor(target_sizes).to(boxes).flip(-1).repeat(1, 2)[:, None]
        return [
            {"scores": scores[image, kept], "labels": classes[image, kept], "boxes": boxes[image, kept]}
            for image, kept in enumerate(scores > threshold)
        ]
