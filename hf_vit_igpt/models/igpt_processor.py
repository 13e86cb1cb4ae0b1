"""Images to ids, and back: palette indices, or packed 8-bit colours."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from .base_config import VisionConfig, height_and_width
from .base_processor import Settings, Size, VisionImageProcessor, resize, size_dict
from .errors import InputError
from .igpt_colors import pack_colors, unpack_colors
from .igpt_palette import ColorCounter, channels_in_use, fit_palette, is_pixel_art, nearest_colors, sample_pixels
from .image_files import resize_rgba
from .images import as_list, read_image, to_bytes

_IMAGES_INSPECTED = 200  # for their size, and whether they are pixel art
_MAX_PIXELS_HELD = 20_000_000
_IMAGES_FOR_CHANNELS = 1000
_IMAGES_FOR_PALETTE = 5000
_MAX_IMAGES_COUNTED = 100_000  # to find every colour of data that has few
_KEPT_SIDE = 32  # images of up to this many pixels, squared, keep their size
_PIXEL_ART_COLORS = 256


def _read_as_rgba(images: Iterable[Any]) -> Iterator[Tensor]:
    # `as_list` would decode all of a lazy collection at once.
    if not isinstance(images, Iterable) or isinstance(images, str | bytes | dict | np.ndarray | Tensor):
        images = as_list(images)
    return (read_image(image, pixel_ranges={}, as_rgba=True) for image in images)


def _resize_with_alpha(pixels: Tensor, size: tuple[int, int], resample: int) -> Tensor:
    if pixels.shape[1:] == size or resample == Image.Resampling.NEAREST or pixels[3].min() == 255:
        return resize(pixels, size, resample)
    return torch.from_numpy(resize_rgba(pixels.permute(1, 2, 0).numpy(), *size, resample)).permute(2, 0, 1)


def _look_ahead(images: Iterator[Tensor]) -> tuple[int, Iterator[Tensor]]:
    """The resampling filter for RGBA images, by whether most of the first are pixel art; and all the images again."""
    first: list[Tensor] = []
    num_pixels = 0
    for image in islice(images, _IMAGES_INSPECTED):
        first.append(image)
        num_pixels += image[0].numel()
        if num_pixels > _MAX_PIXELS_HELD:
            break
    is_art = sum(map(is_pixel_art, first)) > len(first) / 2
    return Image.Resampling.NEAREST if is_art else Image.Resampling.BILINEAR, chain(first, images)


def _validate_palette(palette: Any) -> list[list[float]]:
    rows = torch.as_tensor(palette, dtype=torch.float64).cpu()
    if rows.ndim == 1:
        rows = rows[:, None]
    if rows.ndim != 2 or not len(rows) or rows.shape[1] not in (1, 3, 4):
        raise InputError(
            f"a palette has one row of 1 (grey), 3 (RGB) or 4 (RGBA) values per colour, not shape {tuple(rows.shape)}"
        )
    is_fractional = rows.max() <= 1 and (rows != rows.round()).any()
    # Published centres overshoot black and white by a rounding error.
    if not (rows.min() > -0.5 and rows.max() < 255.5) or is_fractional:
        raise InputError(f"palette values run from 0 to 255, but these run from {rows.min():g} to {rows.max():g}")
    return rows.tolist()


class IGPTImageProcessor(VisionImageProcessor):
    """Resizes, then maps each pixel to the index of the nearest colour in a palette, or to its own packed colour.

    Args:
        palette: A row of values from 0 to 255 for each colour: one value for grey, three, or four with opacity.
        clusters: The palette as transformers' ImageGPT processor has it, with values from -1 to 1.
        color_channels: In place of a palette, for a full-colour model: 1 (grey), 3 (RGB) or 4 (RGBA).
        do_resize: False, for full colour only, keeps an image's size. One that lacks `size` then gets `image_sizes`.
    """

    _auto_class = "AutoImageProcessor"
    model_input_names = ["input_ids"]
    keeps_transparency = True

    # transformers' ImageGPT processor has these. It compares pixels with its `clusters` on a scale from -1 to 1.
    _fixed_arguments = VisionImageProcessor._fixed_arguments | {
        "do_color_quantize": (True,),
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
        color_channels: int | None = None,
        do_resize: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(resample, **kwargs)
        if clusters is not None:
            if palette is not None:
                raise InputError("give a palette or clusters, not both")
            palette = (torch.as_tensor(clusters, dtype=torch.float64) + 1) * 127.5
        if palette is None and color_channels is None:
            raise InputError(
                "IGPTImageProcessor needs a palette, which IGPTImageProcessor.fit(images) learns, "
                "or color_channels for a full_color model"
            )
        if palette is not None and color_channels is not None:
            raise InputError("give a palette or color_channels, not both")
        if color_channels not in (None, 1, 3, 4):
            raise InputError(f"color_channels={color_channels} must be 1 (grey), 3 (RGB) or 4 (RGBA)")
        if do_resize is False and palette is not None:
            raise InputError("do_resize=False needs a full_color model; a palette's images have one size")
        self.palette = None if palette is None else _validate_palette(palette)
        self.color_channels = color_channels
        self.do_resize = do_resize is not False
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
        return len(self.palette[0]) if self.palette else int(self.color_channels or 0)

    @property
    def has_alpha(self) -> bool:  # type: ignore[override]
        return self.num_channels == 4

    @property
    def num_colors(self) -> int:
        return len(self.palette) if self.palette else 256**self.num_channels

    @property
    def default_size(self) -> tuple[int, int]:
        """The height and width of the model's training images."""
        return self.size["height"], self.size["width"]

    @property
    def output_size(self) -> tuple[int, int] | None:
        return self.default_size if self.do_resize else None

    @classmethod
    def fit(
        cls,
        images: Iterable[Any],
        num_colors: int = 512,
        size: Size = 32,
        *,
        seed: int = 0,
        resample: int | None = None,
    ) -> Self:
        """Learn a palette by k-means on a sample of the resized pixels, in one pass and bounded memory.

        Images with no more than `num_colors` colours give exactly those. Grey images give a grey palette, and images
        with transparency an RGBA one. By default, pixel art is resized by nearest neighbours.
        """
        return cls._fit(_read_as_rgba(images), num_colors, size, seed, resample, num_sampled=None)

    @classmethod
    def _fit(
        cls,
        images: Iterator[Tensor],
        num_colors: int,
        size: Size,
        seed: int,
        resample: int | None,
        num_sampled: int | None,
    ) -> Self:
        """Pixels are sampled from the first `num_sampled` images. Later ones are read while the colours stay few."""
        sides = size_dict(size)
        if resample is None:
            resample, images = _look_ahead(images)
        resized = (_resize_with_alpha(image, (sides["height"], sides["width"]), resample) for image in images)
        counter = ColorCounter(num_colors)
        pixels = sample_pixels(map(counter.add, islice(resized, num_sampled)), seed)  # (samples, 4)
        for image in islice(resized, _MAX_IMAGES_COUNTED):
            if counter.is_over_limit:
                break
            counter.add(image)
        palette = fit_palette(pixels if counter.is_over_limit else counter.colors, num_colors, seed)
        return cls(palette, sides, resample=resample)

    @classmethod
    def fields_for_images(cls, preset: VisionConfig, images: Iterable[Any]) -> Settings:
        """Small images keep their size, since enlarging adds no information. Pixel art gets room for its colours."""
        heights, widths, votes = [], [], []
        for source in islice(images, _IMAGES_INSPECTED):
            image = read_image(source, as_rgba=True)
            heights.append(image.shape[1])
            widths.append(image.shape[2])
            votes.append(is_pixel_art(image))
        fields: Settings = {}
        if sum(votes) > len(votes) / 2:
            fields["num_colors"] = max(preset.num_colors, _PIXEL_ART_COLORS)
            fields["image_size"] = max(_KEPT_SIDE, *height_and_width(preset.image_size))
        if max(heights) * max(widths) <= max(preset.num_pixels, _KEPT_SIDE**2):
            fields["image_size"] = [max(heights), max(widths)]
        return fields

    @classmethod
    def for_new_model(cls, config: VisionConfig, images: Iterable[Any], seed: int) -> Self:
        rgba_images = _read_as_rgba(images)
        if not config.full_color:
            processor = cls._fit(rgba_images, config.num_colors, config.image_size, seed, None, _IMAGES_FOR_PALETTE)
            config.num_colors = processor.num_colors
            return processor
        resample, rgba_images = _look_ahead(rgba_images)
        sampled = islice(rgba_images, _IMAGES_FOR_CHANNELS)
        config.color_channels = max(channels_in_use(image.flatten(1).T.numpy()) for image in sampled)
        return cls(size=config.image_size, resample=resample, color_channels=config.color_channels)

    def for_fine_tuning(self, overrides: Settings) -> tuple[Self, Settings]:
        size = size_dict(overrides.get("image_size", self.size))
        if size != self.size or overrides.get("num_colors", self.num_colors) != self.num_colors:
            raise InputError("a trained iGPT keeps its image_size and num_colors; start from a preset to change them")
        if overrides.get("full_color", self.palette is None) != (self.palette is None):
            raise InputError("a trained iGPT keeps its palette, or its full_color; start from a preset to change that")
        return self.replace(do_resize=True), {}

    def resize_and_crop(self, pixels: Tensor) -> Tensor:
        if not self.do_resize:
            return pixels
        return (_resize_with_alpha if self.has_alpha else resize)(pixels, self.default_size, self.resample)

    def encode(self, frames: Sequence[Tensor]) -> dict[str, Tensor]:
        sizes = sorted({tuple(frame.shape[1:]) for frame in frames})
        if len(sizes) > 1:
            raise InputError(f"the images of a batch must have one size, not {sizes}; or pass do_resize=True")
        if self.palette is None:
            ids = pack_colors(torch.stack([to_bytes(frame) for frame in frames]), dim=1)
        else:
            values = torch.stack([frame.float() if frame.dtype == torch.uint8 else frame * 255 for frame in frames])
            pixels = values.movedim(1, -1).flatten(0, 2)  # (batch * height * width, channels)
            ids = nearest_colors(pixels, torch.tensor(self.palette, dtype=torch.float64))
        inputs = {"input_ids": ids.reshape(len(frames), -1)}
        if sizes[0] != self.default_size:
            inputs["image_sizes"] = torch.tensor(sizes * len(frames))
        return inputs

    def region(self, keep: float = 0.5, mask: Any = None, image_size: Any = None) -> Tensor:
        """The pixels to inpaint, (pixels,): the bright part of a `mask` image, or all below the top fraction `keep`."""
        height, width = self._size_or_default(image_size)
        if mask is not None:
            brightness = resize(read_image(mask, 1, pixel_ranges={}), (height, width))
            return to_bytes(brightness).flatten() > 127
        if not 0 <= keep <= 1:
            raise InputError(f"keep={keep} must be a fraction from 0 to 1")
        return torch.arange(height * width) >= round(keep * height) * width

    def decode(self, input_ids: Any, image_size: Any = None) -> list[Image.Image]:
        """One image for each row of ids."""
        ids = torch.atleast_2d(torch.as_tensor(input_ids)).cpu().long()
        height, width = self._size_or_default(image_size)
        if ids.ndim != 2 or ids.shape[1] != height * width or ids.min() < 0 or ids.max() >= self.num_colors:
            raise InputError(f"decode takes rows of {height * width} indices from 0 to {self.num_colors - 1}")
        if self.palette is None:
            levels = unpack_colors(ids, self.num_channels, dim=1)
        else:
            levels = torch.tensor(self.palette).round().clamp(0, 255)[ids].mT
        return [self.to_pil(image) for image in levels.to(torch.uint8).unflatten(2, (height, width))]

    def _size_or_default(self, image_size: Any) -> tuple[int, int]:
        return self.default_size if image_size is None else height_and_width(torch.as_tensor(image_size).tolist())
