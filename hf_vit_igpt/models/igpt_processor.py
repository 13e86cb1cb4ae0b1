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
from .base_processor import VisionImageProcessor, resize, size_dict
from .errors import InputError
from .igpt_palette import fit_palette, nearest_colors, sample_pixels
from .images import as_list, read_image, to_bytes, to_pil

logger = logging.getLogger(__name__)

_IMAGES_FOR_PALETTE = 5000


def _checked_palette(palette: Any) -> list[list[float]]:
    rows = torch.as_tensor(palette, dtype=torch.float64).cpu()
    rows = rows[:, None] if rows.ndim == 1 else rows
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
    """Resizes, then maps each pixel to the nearest row of `palette`: 0-255 values, one column for grey or three."""

    _auto_class = "AutoImageProcessor"
    model_input_names = ["input_ids"]

    def __init__(
        self, palette: Any = None, size: Any = 32, *, resample: int = Image.Resampling.BILINEAR, **kwargs: Any
    ) -> None:
        super().__init__(resample, **kwargs)
        if palette is None and kwargs.get("clusters") is not None:  # ImageGPT's file, whose colours run from -1 to 1
            palette = (np.asarray(kwargs["clusters"], dtype=np.float64) + 1) * 127.5
        if palette is None:
            raise InputError("IGPTImageProcessor needs a palette; IGPTImageProcessor.fit(images) learns one")
        self.palette = _checked_palette(palette)
        self.size = size_dict(size)
        if "height" not in self.size:
            raise InputError("iGPT reads images of one size: give a height and a width")

    @property
    def num_channels(self) -> int:  # type: ignore[override]
        return len(self.palette[0])

    @property
    def num_colors(self) -> int:
        return len(self.palette)

    @classmethod
    def fit(cls, images: Iterable[Any], num_colors: int = 512, size: Any = 32, *, seed: int = 0) -> Self:
        """Learn a palette by k-means on a sample of the resized pixels, in one pass and bounded memory.

        Grey images give a grey palette. Images with fewer than `num_colors` colours give a shorter one.
        """
        sides = size_dict(size)
        # A lazy collection stays lazy; anything else may be a single image or an array of them.
        lazy = isinstance(images, Iterable) and not isinstance(images, str | dict | np.ndarray | Tensor)
        frames = (
            to_bytes(resize(read_image(image, 3), (sides["height"], sides["width"])))
            for image in (images if lazy else as_list(images))
        )
        pixels = sample_pixels(frames, seed)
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

    def for_fine_tuning(self, overrides: dict[str, Any]) -> tuple[Self, dict[str, Any]]:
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
            return to_bytes(resize(read_image(mask, 1), (height, width))).flatten() > 127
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
