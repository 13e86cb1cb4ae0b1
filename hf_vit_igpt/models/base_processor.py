"""What every image processor shares: reading and resizing, in steps that augmentation can come between."""

import inspect
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from PIL.Image import Resampling
from torch import Tensor
from torch.nn import functional as F
from transformers import BaseImageProcessor, BatchFeature

from .base_config import VisionConfig, height_and_width
from .errors import InputError
from .images import as_list, read_image
from .migrations import FORMAT_VERSION, migrate
from .remote_code import CarriesCode

_MODES = {
    Resampling.NEAREST: "nearest-exact",
    Resampling.BILINEAR: "bilinear",
    Resampling.BICUBIC: "bicubic",
    Resampling.LANCZOS: "lanczos",
}


def size_dict(size: Any) -> dict[str, int]:
    """A number, a (height, width) pair or a dict, in transformers' dict form."""
    if isinstance(size, int | Sequence):
        return dict(zip(("height", "width"), height_and_width(size), strict=True))
    sides = {name: side for name, side in dict(size).items() if side is not None}
    if set(sides) not in ({"height", "width"}, {"shortest_edge"}):
        raise InputError(f"size={size} must have the keys height and width, or shortest_edge")
    return sides


def resize(pixels: Tensor, size: tuple[int, int], resample: int = Resampling.BILINEAR) -> Tensor:
    """Resize (channels, height, width), with antialiasing."""
    if pixels.shape[-2:] == size:
        return pixels
    if (mode := _MODES[Resampling(resample)]) == "lanczos":  # which older releases of PyTorch lack
        planes = [Image.fromarray(plane).resize(size[::-1], Resampling.LANCZOS) for plane in pixels.numpy()]
        return torch.from_numpy(np.array(planes))
    return F.interpolate(pixels[None], size, mode=mode, antialias=mode != "nearest-exact")[0]


def resize_mask(ids: Tensor, size: tuple[int, int]) -> Tensor:
    return F.interpolate(ids[None, None].double(), size, mode="nearest-exact")[0, 0].long()


class VisionImageProcessor(CarriesCode, BaseImageProcessor):
    """`read`, then `resize_and_crop`, then `encode`. Subclasses take their settings as keyword arguments."""

    num_channels: int
    size: dict[str, int]

    def __init__(self, resample: int, **kwargs: Any) -> None:
        if resample not in _MODES:
            raise InputError(f"resample={resample} must be nearest (0), Lanczos (1), bilinear (2) or bicubic (3)")
        super().__init__()  # other processors' files carry settings that mean nothing here, and are not saved again
        self.resample = int(resample)
        self.format_version = FORMAT_VERSION

    @classmethod
    def _settings(cls) -> list[str]:
        return [name for name in inspect.signature(cls.__init__).parameters if name not in ("self", "kwargs")]

    @classmethod
    def _overridden(cls, saved: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
        """The settings after `overrides`, with those that depend on them brought along."""
        return saved | overrides

    @classmethod
    def from_dict(cls, image_processor_dict: dict[str, Any], **kwargs: Any) -> Any:
        overrides = {name: kwargs.pop(name) for name in cls._settings() if name in kwargs}
        processor = cls(**cls._overridden(migrate(image_processor_dict).settings, overrides))
        return (processor, kwargs) if kwargs.pop("return_unused_kwargs", False) else processor

    def to_dict(self) -> dict[str, Any]:
        code = {"auto_map": {self._auto_class: self._code_reference()}} if self._auto_class else {}
        return {**super().to_dict(), **code}

    def save_pretrained(self, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
        self._check_room_for_code(save_directory)
        return super().save_pretrained(save_directory, *args, **kwargs)

    @classmethod
    def for_new_model(cls, config: VisionConfig, images: Iterable[Any], seed: int) -> Self:
        """A processor fitted to training images, for a model trained from scratch. May update `config` to match."""
        raise NotImplementedError

    def for_fine_tuning(self, overrides: dict[str, Any]) -> tuple[Self, dict[str, Any]]:
        """This processor under a user's config overrides, and further overrides that make the model match it."""
        raise NotImplementedError

    def replace(self, **settings: Any) -> Self:
        if unknown := sorted(set(settings) - set(self._settings())):
            raise TypeError(f"{type(self).__name__} has no setting {', '.join(unknown)}")
        return type(self)(**self._overridden(self.to_dict(), settings)) if settings else self

    @property
    def output_size(self) -> tuple[int, int] | None:
        """Height and width after `resize_and_crop`, or None where they depend on the image."""
        return self.size["height"], self.size["width"]

    @property
    def min_side(self) -> int | None:
        """The short side to which an image may be reduced before resizing. None if images keep their scale."""
        return max(self.size.values()) if getattr(self, "do_resize", True) else None

    def read(self, image: Any) -> Tensor:
        return self._read(image, None)

    def _read_reduced(self, image: Any, min_side: int | None) -> Tensor:
        """Decode a large JPEG file at a reduced size, unless a subclass overrides `read`."""
        return self._read(image, min_side) if type(self).read is VisionImageProcessor.read else self.read(image)

    def _read(self, image: Any, min_side: int | None) -> Tensor:
        return read_image(image, self.num_channels, min_side=min_side)

    def resize_and_crop(self, pixels: Tensor) -> Tensor:
        """Bring one (channels, height, width) image to the size that the model reads."""
        return resize(pixels, (self.size["height"], self.size["width"]), self.resample)

    def encode(self, frames: Sequence[Tensor]) -> dict[str, Tensor]:
        """The model's inputs for framed images."""
        raise NotImplementedError

    def preprocess(self, images: Any, *, return_tensors: str | None = None, **settings: Any) -> BatchFeature:
        processor = self.replace(**settings)
        frames = [processor.resize_and_crop(processor.read(image)) for image in as_list(images)]
        if not frames:
            raise InputError("no images were given")
        return BatchFeature(processor.encode(frames), tensor_type=return_tensors)
