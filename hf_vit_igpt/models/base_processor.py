"""What every image processor shares: its settings, and reading and resizing in steps that augmentation can part."""

import inspect
import re
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch
import transformers
from PIL import Image
from PIL.Image import Resampling
from torch import Tensor
from torch.nn import functional as F
from transformers import BaseImageProcessor, BatchFeature

from .base_config import VisionConfig, height_and_width
from .errors import InputError, as_input_error
from .image_files import PixelRanges
from .images import (
    CHANNELS_FIRST,
    CHANNELS_LAST,
    as_list,
    decode_image,
    describe_source,
    read_image,
    to_pil,
    to_rgba_pil,
)
from .migrations import FORMAT_VERSION, migrate
from .pixel_ranges import validate_pixel_ranges
from .remote_code import CarriesCode

Size = int | Sequence[int] | dict[str, Any]
Settings = dict[str, Any]

_INTERPOLATION_MODES = {
    Resampling.NEAREST: "nearest-exact",
    Resampling.BILINEAR: "bilinear",
    Resampling.BICUBIC: "bicubic",
    Resampling.LANCZOS: "lanczos",
}
# What a saved file says about itself.
_METADATA = ("auto_map", "format_version", "image_processor_type")


def size_dict(size: Size) -> dict[str, int]:
    """A number, a (height, width) pair or a dict, in transformers' dict form."""
    if isinstance(size, int | Sequence):
        height, width = height_and_width(size)
        return {"height": height, "width": width}
    sides = {name: side for name, side in dict(size).items() if side is not None}
    if set(sides) not in ({"height", "width"}, {"shortest_edge"}):
        raise InputError(f"size={size} must have the keys height and width, or shortest_edge")
    return sides


def resize(pixels: Tensor, size: tuple[int, int], resample: int = Resampling.BILINEAR) -> Tensor:
    """Resize (channels, height, width), with antialiasing."""
    if pixels.shape[-2:] == size:
        return pixels
    mode = _INTERPOLATION_MODES[Resampling(resample)]
    if mode == "lanczos":  # older releases of PyTorch lack it
        planes = [Image.fromarray(plane).resize(size[::-1], Resampling.LANCZOS) for plane in pixels.numpy()]
        return torch.from_numpy(np.array(planes))
    return F.interpolate(pixels[None], size, mode=mode, antialias=mode != "nearest-exact")[0]


def resize_mask(ids: Tensor, size: tuple[int, int]) -> Tensor:
    return F.interpolate(ids[None, None].double(), size, mode="nearest-exact")[0, 0].long()


def _without_none(settings: Settings) -> Settings:
    """In transformers, None asks for a setting's default."""
    return {name: value for name, value in settings.items() if value is not None}


def _load_stock_processor(saved: Settings) -> BaseImageProcessor | None:
    """transformers' own processor for a file that it saved. Only that class knows what an old file leaves out."""
    class_name = saved.get("image_processor_type") or saved.get("feature_extractor_type")
    match = re.fullmatch(r"(\w+?)(ImageProcessor|FeatureExtractor)(Fast|Pil)?", str(class_name))
    if match is None or "format_version" in saved:
        return None
    stock_class = getattr(transformers, f"{match[1]}ImageProcessor", None)
    if stock_class is None or not hasattr(stock_class, "backend"):  # such as the wrapper of timm's transforms
        return None
    return stock_class(**saved)


class VisionImageProcessor(CarriesCode, BaseImageProcessor):
    """Prepares images in three steps: `read`, `resize_and_crop` and `encode`.

    Its settings are the named arguments of its `__init__` and its parents'. Each can also be given to
    `from_pretrained` or to a call. Any other argument of transformers' processors is refused by name, unless its value
    asks for what this processor does anyway.

    Args:
        pixel_ranges: The values that are black and white in images of more than 8 bits, such as
            `{"integer": [0, 4095]}`. Without an entry, `integer` images run to 65,535 and `float` images to 1.
        do_convert_rgb: By default an image is converted to the model's channels. False refuses one that needs this.
        input_data_format: `channels_first` or `channels_last`, for arrays and tensors. It is inferred by default.
        device: Where a call puts its tensors.
    """

    num_channels: int
    size: dict[str, int]
    has_alpha = False  # whether the model reads RGBA
    keeps_transparency: ClassVar[bool] = False  # whether `for_new_model` gives it `has_alpha` where the data has alpha

    # Arguments of transformers' processors that are no settings here, each with the values that this class can honour.
    _fixed_arguments: ClassVar[dict[str, tuple[Any, ...]]] = {
        "data_format": (CHANNELS_FIRST,),
        "do_pad": (False, True),  # a batch is of one size or is refused, so there is nothing to pad
        "pad_size": (),
        "return_tensors": (),  # it belongs to a call
    }
    # Arguments of transformers' processors that do not change what they give for an image.
    _inert_arguments: ClassVar[tuple[str, ...]] = ("disable_grouping", "image_seq_length")

    def __init__(
        self,
        resample: int,
        *,
        pixel_ranges: PixelRanges | None = None,
        do_convert_rgb: bool | None = None,
        input_data_format: str | None = None,
        device: str | torch.device | None = None,
        **kwargs: Any,
    ) -> None:
        self._check_fixed_arguments(kwargs)
        unknown = kwargs.keys() - {*self._fixed_arguments, *self._inert_arguments, *_METADATA}
        if unknown:
            raise TypeError(f"{type(self).__name__} has no setting {', '.join(sorted(unknown))}")
        if resample not in _INTERPOLATION_MODES:
            raise InputError(f"resample={resample} must be nearest (0), Lanczos (1), bilinear (2) or bicubic (3)")
        if input_data_format not in (None, CHANNELS_FIRST, CHANNELS_LAST):
            raise InputError(f"input_data_format={input_data_format!r} must be {CHANNELS_FIRST} or {CHANNELS_LAST}")
        super().__init__()
        self.format_version = FORMAT_VERSION
        self.resample = int(resample)
        self.pixel_ranges = validate_pixel_ranges(pixel_ranges or {})
        self.do_convert_rgb = do_convert_rgb
        self.input_data_format = input_data_format
        with as_input_error(f"device={device!r} is no device", RuntimeError, TypeError):
            self.device = None if device is None else str(torch.device(device))

    @classmethod
    def _check_fixed_arguments(cls, arguments: Settings) -> None:
        for name, supported in cls._fixed_arguments.items():
            value = arguments.get(name)
            comparable = list(value) if isinstance(value, tuple) else value
            if value is not None and comparable not in supported:
                raise InputError(f"{cls.__name__} does not support {name}={value}")

    @classmethod
    def _settings(cls) -> list[str]:
        names = []
        for parent in cls.__mro__:
            if issubclass(parent, VisionImageProcessor):
                parameters = list(inspect.signature(parent.__init__).parameters.values())[1:]  # without `self`
                names += [each.name for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
        return [name for name in dict.fromkeys(names) if name not in cls._fixed_arguments]

    @classmethod
    def _apply_overrides(cls, saved: Settings, overrides: Settings) -> Settings:
        """A subclass also updates the settings that depend on those in `overrides`."""
        return saved | overrides

    @classmethod
    def _translate_stock_settings(cls, family: str, settings: Settings) -> Settings:
        """The settings of one of transformers' processors, such as `CLIP`'s, in this class's terms."""
        return settings

    @classmethod
    def from_dict(cls, image_processor_dict: Settings, **kwargs: Any) -> Any:
        """Apply or refuse everything in the file and in `kwargs` that bears on preprocessing.

        The rest has no effect in transformers either. `pipeline` passes the model's own arguments here.
        """
        return_unused_kwargs = kwargs.pop("return_unused_kwargs", False)
        saved = migrate(image_processor_dict).settings
        known = {*cls._settings(), *cls._fixed_arguments, *cls.valid_kwargs.__annotations__}
        stock = _load_stock_processor(saved)
        if stock is not None:
            known |= set(stock.valid_kwargs.__annotations__)
            saved = cls._settings_of_stock_processor(stock)

        def bears_on_preprocessing(name: str) -> bool:
            return name in known or name.startswith("do_")

        settings = {name: value for name, value in saved.items() if bears_on_preprocessing(name)}
        overrides = {name: kwargs.pop(name) for name in list(kwargs) if bears_on_preprocessing(name)}
        processor = cls(**cls._apply_overrides(_without_none(settings), _without_none(overrides)))
        return (processor, kwargs) if return_unused_kwargs else processor

    @classmethod
    def _settings_of_stock_processor(cls, stock: BaseImageProcessor) -> Settings:
        values = stock.to_dict()
        settings = {}
        for name in stock.valid_kwargs.__annotations__:
            value = values.get(name)
            if not name.startswith("do_"):
                settings[name] = value
            elif value or name in cls._settings() or name in cls._fixed_arguments:
                settings[name] = bool(value)  # there, None turns a step off
        # Whatever the file says, images are converted to the model's channels, and a new `size` has our meaning.
        del settings["do_convert_rgb"]
        del settings["default_to_square"]
        family = type(stock).__name__.partition("ImageProcessor")[0]
        return cls._translate_stock_settings(family, settings)

    @classmethod
    def from_json_file(cls, json_file: Any) -> Self:
        return cls.from_pretrained(json_file)  # transformers' own method would skip `from_dict`

    def to_dict(self) -> Settings:
        saved = _without_none(super().to_dict())
        if self._auto_class:
            saved["auto_map"] = {self._auto_class: self._code_reference()}
        return saved

    def save_pretrained(self, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
        self._check_room_for_code(save_directory)
        return super().save_pretrained(save_directory, *args, **kwargs)

    @classmethod
    def fields_for_images(cls, preset: VisionConfig, images: Iterable[Any]) -> Settings:
        """Config fields that fit a preset to what the training images show. The user's own fields override them."""
        return {}

    @classmethod
    def for_new_model(cls, config: VisionConfig, images: Iterable[Any], seed: int) -> Self:
        """A processor fitted to training images, for a model trained from scratch. May update `config` to match."""
        raise NotImplementedError

    def for_fine_tuning(self, overrides: Settings) -> tuple[Self, Settings]:
        """This processor under a user's config overrides, and further overrides that make the model match it."""
        raise NotImplementedError

    def replace(self, **settings: Any) -> Self:
        """A copy with other settings."""
        if not settings:
            return self
        names = self._settings()
        current = {name: value for name, value in self.to_dict().items() if name in names}
        return type(self)(**self._apply_overrides(current, settings))

    @property
    def output_size(self) -> tuple[int, int] | None:
        """Height and width after `resize_and_crop`, or None where they depend on the image."""
        return self.size["height"], self.size["width"]

    def describe_size(self) -> str:
        """What the model sees, for a run's console and its card."""
        if self.output_size is None:
            return "images of any shape"
        height, width = self.output_size
        return f"images {height} pixels high and {width} wide"

    @property
    def min_side(self) -> int | None:
        """The short side to which an image may be reduced before resizing. None if images keep their scale."""
        return max(self.size.values()) if getattr(self, "do_resize", True) else None

    @property
    def deep_rescale_factor(self) -> float | None:
        """What images of more than 8 bits are multiplied by, or None if they are scaled by their range."""
        return None

    def read(self, image: Any) -> Tensor:
        """One image as (channels, height, width): uint8, or float32 from 0 to 1 for deeper input."""
        return self._read(image, None)

    def read_reduced(self, image: Any, min_side: int | None) -> Tensor:
        """As `read`, but a large JPEG file is decoded at a reduced size, unless a subclass overrides `read`."""
        if type(self).read is not VisionImageProcessor.read:
            return self.read(image)
        return self._read(image, min_side)

    def _read(self, image: Any, min_side: int | None) -> Tensor:
        if self.do_convert_rgb is not None:
            self._check_conversion(image)
        return read_image(
            image,
            self.num_channels,
            pixel_ranges=self.pixel_ranges,
            rescale_factor=self.deep_rescale_factor,
            min_side=min_side,
            data_format=self.input_data_format,
            as_rgba=self.has_alpha,
        )

    def _check_conversion(self, image: Any) -> None:
        if self.do_convert_rgb:
            if self.num_channels != 3:
                raise InputError(f"do_convert_rgb=True needs a model of 3 channels, not {self.num_channels}")
            return
        stored = decode_image(image, self.num_channels, min_side=1, data_format=self.input_data_format)
        num_bands = len(image.getbands()) if isinstance(image, Image.Image) else stored.pixels.shape[-1]
        if num_bands != self.num_channels:
            raise InputError(
                f"do_convert_rgb=False, but {describe_source(image)} has {num_bands} channels "
                f"and the model reads {self.num_channels}"
            )

    def load_image(self, image: Any) -> Image.Image:
        """One image as this processor reads it, rounded to 8 bits, to give to a `pipeline`.

        A pipeline that opens the file itself ignores its colour profile and transparency, and clips deeper values.
        """
        if self.num_channels not in (1, 3):
            raise InputError(f"a pipeline takes no image of {self.num_channels} channels; call the processor itself")
        return self.to_pil(self.read(image))

    def without_alpha(self, pixels: Tensor | None) -> Tensor | None:
        """What `read` returned, with any transparent pixels in white."""
        if pixels is None or not self.has_alpha:
            return pixels
        return read_image(pixels, 3, data_format=CHANNELS_FIRST)

    def to_pil(self, pixels: Tensor) -> Image.Image:
        """What `read` or `resize_and_crop` returned, as an image to show."""
        return to_rgba_pil(pixels) if self.has_alpha else to_pil(pixels)

    def resize_and_crop(self, pixels: Tensor) -> Tensor:
        """Bring one (channels, height, width) image to the size that the model reads."""
        return resize(pixels, (self.size["height"], self.size["width"]), self.resample)

    def encode(self, frames: Sequence[Tensor]) -> dict[str, Tensor]:
        """The model's inputs, for images from `resize_and_crop`."""
        raise NotImplementedError

    def preprocess(self, images: Any, *, return_tensors: str | None = None, **settings: Any) -> BatchFeature:
        processor = self._for_call(settings)
        return processor._as_batch(processor._encode_images(images), return_tensors)

    def _for_call(self, settings: Settings) -> Self:
        return self.replace(**_without_none(settings))

    def _encode_images(self, images: Any) -> dict[str, Tensor]:
        resized = [self.resize_and_crop(self.read(image)) for image in as_list(images)]
        if not resized:
            raise InputError("no images were given")
        return self.encode(resized)

    def _as_batch(self, tensors: dict[str, Tensor], return_tensors: str | None) -> BatchFeature:
        if self.device is not None:
            tensors = {name: tensor.to(self.device) for name, tensor in tensors.items()}
        return BatchFeature(tensors, tensor_type=return_tensors)
