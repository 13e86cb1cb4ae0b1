"""Images to palette indices, and back."""

import logging
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from .base_config import VisionConfig
from .base_processor import Settings, Size, VisionImageProcessor, resize, size_dict
from .errors import InputError
from .igpt_palette import fit_palette, nearest_colors, sample_pixels
from .images import as_list, read_image, to_bytes, to_pil

logger = logging.getLogger(__name__)

_IMAGES_FOR_PALETTE = 5000


def _validate_palette(palette: Any) -> list[list[float]]:
    rows = torch.as_tensor(palette, dtype=torch.float64).cpu()
    if rows.ndim == 1:
        rows = rows[:, None]
    if rows.ndim != 2 or not len(rows) or rows.shape[1] not in (1, 3):
        raise InputError(
            f"a palette has one row of 1 (grey) or 3 (RGB) values per colour, not shape {tuple(rows.shape)}"
        )
    is_fractional = rows.max() <= 1 and (rows != rows.round()).any()
    # Published centres overshoot black and white by a rounding error.
    if not (rows.min() > -0.5 and rows.max() < 255.5) or is_fractional:
        raise InputError(f"palette values run from 0 to 255, but these run from {rows.min():g} to {rows.max():g}")
    return rows.tolist()


class IGPTImageProcessor(VisionImageProcessor):
    """Resizes, then maps each pixel to the index of the nearest colour in a palette.

    Args:
        palette: A row of values from 0 to 255 for each colour: one value for grey, or three.
        clusters: The palette as transformers' ImageGPT processor has it, with values from -1 to 1.
    """

    _auto_class = "AutoImageProcessor"
    model_input_names = ["input_ids"]

    # transformers' ImageGPT processor has these. It compares pixels with its `clusters` on a scale from -1 to 1.
    _fixed_arguments = VisionImageProcessor._fixed_arguments | {
        "do_color_quantize": (True,),
        "do_resize": (True,),
        "default_to_square": (True,),
        "do_center_crop": (False,),
        "do_rescale": (True,),
        "rescale_factor": (1 / 255,),
        "do_normalize": (True,),
        "image_mean": (0.5, [0.5] * 3),
        "image_std": (0.5, [0.5] * 3),
    }
    _inert_arguments = (*VisionImageProcessor._inert_arguments, "crop_size")

    def __init__(
        self,
        palette: Any = None,
        size: Size = 32,
        *,
        resample: int = Image.Resampling.BILINEAR,
        clusters: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(resample, **kwargs)
        if clusters is not None:
            if palette is not None:
                raise InputError("give a palette or clusters, not both")
            palette = (torch.as_tensor(clusters, dtype=torch.float64) + 1) * 127.5
        if palette is None:
            raise InputError("IGPTImageProcessor needs a palette; IGPTImageProcessor.fit(images) learns one")
        self.palette = _validate_palette(palette)
        self.size = size_dict(size)
        if "height" not in self.size:
            raise InputError("iGPT reads images of one size: give a height and a width")

    @classmethod
    def _apply_overrides(cls, saved: Settings, overrides: Settings) -> Settings:
        if "palette" in overrides or "clusters" in overrides:
            saved = saved | {"palette": None, "clusters": None}
        return saved | overrides

    @property
    def num_channels(self) -> int:  # type: ignore[override]
        return len(self.palette[0])

    @property
    def num_colors(self) -> int:
        return len(self.palette)

    @classmethod
    def fit(cls, images: Iterable[Any], num_colors: int = 512, size: Size = 32, *, seed: int = 0) -> Self:
        """Learn a palette by k-means on a sample of the resized pixels, in one pass and bounded memory.

        Grey images give a grey palette. Images with fewer than `num_colors` colours give a shorter one.
        """
        sides = size_dict(size)
        size = (sides["height"], sides["width"])
        # `as_list` would decode all of a lazy collection at once.
        if not isinstance(images, Iterable) or isinstance(images, str | bytes | dict | np.ndarray | Tensor):
            images = as_list(images)
        resized = (to_bytes(resize(read_image(image, 3, pixel_ranges={}), size)) for image in images)
        pixels = sample_pixels(resized, seed)  # (samples, 3)
        if (pixels == pixels[:, :1]).all():
            pixels = pixels[:, :1]
        palette = fit_palette(pixels, num_colors, seed)
        if len(palette) < num_colors:
            logger.warning(f"The palette has {len(palette)} colours, not {num_colors}: the images hold no more.")
        return cls(palette, sides)

    @classmethod
    def for_new_model(cls, config: VisionConfig, images: Iterable[Any], seed: int) -> Self:
        processor = cls.fit(islice(images, _IMAGES_FOR_PALETTE), config.num_colors, config.image_size, seed=seed)
        config.num_colors = processor.num_colors
        return processor

    def for_fine_tuning(self, overrides: Settings) -> tuple[Self, Settings]:
        size = size_dict(overrides.get("image_size", self.size))
        if size != self.size or overrides.get("num_colors", self.num_colors) != self.num_colors:
            raise InputError("a trained iGPT keeps its image_size and num_colors; start from a preset to change them")
        return self, {}

    def encode(self, frames: Sequence[Tensor]) -> dict[str, Tensor]:
        values = torch.stack([frame.float() if frame.dtype == torch.uint8 else frame * 255 for frame in frames])
        pixels = values.movedim(1, -1).flatten(0, 2)  # (batch * height * width, channels)
        ids = nearest_colors(pixels, torch.tensor(self.palette, dtype=torch.float64))
        return {"input_ids": ids.view(len(frames), -1)}

    def region(self, keep: float = 0.5, mask: Any = None) -> Tensor:
        """The pixels to inpaint, (pixels,): the bright part of a `mask` image, or all below the top fraction `keep`."""
        height, width = self.size["height"], self.size["width"]
        if mask is not None:
            brightness = resize(read_image(mask, 1, pixel_ranges={}), (height, width))
            return to_bytes(brightness).flatten() > 127
        if not 0 <= keep <= 1:
            raise InputError(f"keep={keep} must be a fraction from 0 to 1")
        return torch.arange(height * width) >= round(keep * height) * width

    def decode(self, input_ids: Any) -> list[Image.Image]:
        """One image for each row of palette indices."""
        ids = torch.atleast_2d(torch.as_tensor(input_ids)).cpu().long()
        height, width = self.size["height"], self.size["width"]
        if ids.ndim != 2 or ids.shape[1] != height * width or ids.min() < 0 or ids.max() >= self.num_colors:
            raise InputError(f"decode takes rows of {height * width} indices from 0 to {self.num_colors - 1}")
        colors = torch.tensor(self.palette).round().clamp(0, 255).to(torch.uint8)
        return [to_pil(colors[row].T.reshape(-1, height, width)) for row in ids]
