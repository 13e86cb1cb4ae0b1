"""Reading images and masks from paths, bytes, dataset records, PIL images, arrays and tensors.

Training, prediction and the processors all read through this module. Its errors name the file.
"""

import io
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from .errors import FileError, InputError, as_input_error
from .image_files import (
    ImageHeader,
    PixelRanges,
    StoredImage,
    check_finite,
    color_bands,
    decode_file,
    decode_header,
    from_pillow,
    open_with_pillow,
    range_key,
    to_model_pixels,
    to_rgba_pixels,
)

CHANNELS_FIRST, CHANNELS_LAST = "channels_first", "channels_last"


def is_file(source: Any) -> bool:
    """A path, a file's bytes, or a `datasets` record of `bytes` and `path`."""
    return isinstance(source, str | os.PathLike | bytes | bytearray | dict)


def describe_source(source: Any) -> str:
    """What an error calls the image."""
    if isinstance(source, str | os.PathLike):
        return str(source)
    if isinstance(source, dict):
        return source.get("path") or "an image stored in the dataset"
    if isinstance(source, bytes | bytearray):
        return getattr(source, "name", None) or f"the image of {len(source):,} bytes"
    return getattr(source, "filename", None) or "the image"


@contextmanager
def _name_errors(source: Any) -> Iterator[None]:
    prefix = f"cannot read {describe_source(source)}"
    try:
        yield
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise FileError(f"{prefix}: it has more than {2 * (Image.MAX_IMAGE_PIXELS or 0):,} pixels") from error
    except UnidentifiedImageError as error:
        raise FileError(f"{prefix}: it is empty, or not in a format that Pillow opens") from error
    except Exception as error:  # decoders and EXIF parsers raise all kinds, from struct.error to RuntimeError
        raise FileError(f"{prefix}: {error}") from error


def _open_file(source: Any) -> IO[bytes]:
    if isinstance(source, dict):
        source = source["path"] if source.get("bytes") is None else source["bytes"]
    if source is None:
        raise FileError("a row of the dataset holds no image")
    if isinstance(source, bytes | bytearray):
        return io.BytesIO(source)
    return Path(source).open("rb")


def read_header(source: Any) -> ImageHeader:
    """The format and the upright size of a file, without decoding its pixels."""
    with _name_errors(source), _open_file(source) as file:
        return decode_header(file)


def open_image(source: Any) -> Image.Image:
    """A file or a PIL image as Pillow decodes it, upright, with its palette and colours untouched.

    This is for masks. Pillow misreads some images, so use `read_image` for those.
    """
    with _name_errors(source):
        if isinstance(source, Image.Image):
            return ImageOps.exif_transpose(source)
        with _open_file(source) as file:
            image = open_with_pillow(file)
            ImageOps.exif_transpose(image, in_place=True)  # a copy would take half as long as decoding
            return image


def _as_array(array: Any) -> np.ndarray:
    if isinstance(array, Tensor):
        tensor = array.float() if array.dtype == torch.bfloat16 else array  # NumPy has no bfloat16
        return tensor.numpy(force=True)
    expected = "an image is a path, bytes, a PIL image, an array or a tensor"
    with as_input_error(expected, TypeError, ValueError):
        values = np.asarray(array)
    if values.dtype.kind not in "buif":
        raise InputError(f"{expected}, not {type(array).__name__} of {values.dtype}")
    return values.astype(values.dtype.newbyteorder("="), order="C")


def _infer_data_format(shape: tuple[int, ...], num_channels: int | None, is_tensor: bool) -> str:
    for counts in ({num_channels}, {1, 3}, {2, 4}):
        fits_first = shape[0] in counts
        fits_last = shape[-1] in counts
        if fits_first and fits_last:  # each library's own convention decides
            return CHANNELS_FIRST if is_tensor else CHANNELS_LAST
        if fits_first or fits_last:
            return CHANNELS_FIRST if fits_first else CHANNELS_LAST
    if num_channels is not None:
        raise InputError(f"an image of shape {shape} does not have the {num_channels} channels expected")
    return CHANNELS_FIRST if shape[0] < shape[-1] else CHANNELS_LAST


def _from_array(source: Any, num_channels: int | None, data_format: str | None) -> StoredImage:
    pixels = _as_array(source)
    if pixels.ndim not in (2, 3):
        raise InputError(f"an image has 2 or 3 axes, not shape {pixels.shape}")
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    elif (data_format or _infer_data_format(pixels.shape, num_channels, isinstance(source, Tensor))) == CHANNELS_FIRST:
        pixels = pixels.transpose(1, 2, 0)
    if pixels.dtype == bool:
        pixels = pixels.astype(np.uint8) * 255
    return StoredImage(pixels=pixels, has_alpha=pixels.shape[-1] in (2, 4))


def decode_image(
    source: Any, num_channels: int | None = None, *, min_side: int | None = None, data_format: str | None = None
) -> StoredImage:
    """Any image in its own data type and bands. A file that cannot be used, for any model, raises `FileError`.

    A file's colour profile is converted to sRGB. That of a PIL image is ignored, as it is in transformers.
    `num_channels` and `data_format` tell which axis of an array holds the channels.
    """
    with _name_errors(source):
        if isinstance(source, Image.Image):
            image = from_pillow(ImageOps.exif_transpose(source))
        elif source is None or is_file(source):
            with _open_file(source) as file:
                image = decode_file(file, min_side)
        else:
            image = _from_array(source, num_channels, data_format)
        if image.pixels.size == 0:
            raise ValueError("it has no pixels")
        check_finite(image.pixels)
    return image


def holds_bytes(source: Any, image: StoredImage) -> bool:
    """Whether the image has 8 bits. An array may hold those in a wider type, such as NumPy's default int64."""
    pixels = image.pixels
    if pixels.dtype == np.uint8:
        return True
    return _is_plain_integer_array(source, pixels) and pixels.min() >= 0 and pixels.max() <= 255


def _is_plain_integer_array(source: Any, pixels: np.ndarray) -> bool:
    is_array = not is_file(source) and not isinstance(source, Image.Image)
    return is_array and range_key(pixels) == "integer" and pixels.dtype not in (np.uint8, np.uint16)


def _display_range(image: StoredImage) -> PixelRanges:
    """The image's own extremes, unless it is a float image from 0 to 1."""
    colors = color_bands(image, None)
    low = colors.min().item()
    high = colors.max().item()
    if range_key(colors) == "float" and low >= 0 and high <= 1:
        return {}
    if low == high:
        low = min(low, 0)
        high = max(high, 65535)
    return {range_key(colors): (low, high)}


def read_image(
    source: Any,
    num_channels: int | None = None,
    *,
    pixel_ranges: PixelRanges | None = None,
    rescale_factor: float | None = None,
    min_side: int | None = None,
    data_format: str | None = None,
    as_rgba: bool = False,
) -> Tensor:
    """An image as (channels, height, width): uint8, or float32 from 0 to 1 for deeper input.

    Transparent pixels show white. Without `num_channels`, grey stays grey and colour stays colour.
    `as_rgba` keeps transparency instead: it gives any image as four channels of bytes.

    A model's input comes from its processor's `read`, which passes the `pixel_ranges` that it was fitted to. Without
    them, a deeper image is stretched between its own extremes, which suits showing it.
    """
    image = decode_image(source, num_channels, min_side=min_side, data_format=data_format)
    if _is_plain_integer_array(source, image.pixels) and "integer" not in (pixel_ranges or {}):
        if holds_bytes(source, image):
            image = StoredImage(pixels=image.pixels.astype(np.uint8), has_alpha=image.has_alpha)
        elif pixel_ranges is not None and rescale_factor is None:
            raise InputError(
                f"pixel values run from {image.pixels.min()} to {image.pixels.max()}; "
                "pass integers from 0 to 255, uint16, or floats from 0 to 1"
            )
    if pixel_ranges is None:
        pixel_ranges = {} if image.pixels.dtype == np.uint8 else _display_range(image)
    with as_input_error(f"cannot use {describe_source(source)}", ValueError):
        if as_rgba:
            pixels = to_rgba_pixels(image, pixel_ranges)
        else:
            pixels = to_model_pixels(image, num_channels, pixel_ranges, rescale_factor)
    return torch.from_numpy(pixels).permute(2, 0, 1)


def read_mask(source: Any) -> Tensor:
    """A segmentation mask as int64 class ids, (height, width). A palette file gives its indices, not its colours."""
    is_encoded = is_file(source) or isinstance(source, Image.Image)
    ids = _as_array(open_image(source) if is_encoded else source)
    if ids.ndim == 3 and ids.shape[-1] in (1, 3) and (ids == ids[..., :1]).all():
        ids = ids[..., 0]
    elif ids.ndim == 3 and len(ids) == 1:
        ids = ids[0]
    has_fractions = ids.dtype.kind == "f" and (ids != ids.round()).any()
    if ids.ndim != 2 or has_fractions:
        name = describe_source(source) if is_file(source) else "a mask"
        raise InputError(f"{name} must hold one class id per pixel, not colours or fractions")
    return torch.from_numpy(ids.astype(np.int64))


def as_list(images: Any, image_axes: int = 3) -> list[Any]:
    """One image, or any batch of them, as a list."""
    if isinstance(images, np.ndarray | Tensor):
        return list(images) if images.ndim > image_axes else [images]
    if is_file(images) or not isinstance(images, Iterable):
        return [images]
    return list(images)


def to_bytes(pixels: Tensor) -> Tensor:
    if pixels.dtype == torch.uint8:
        return pixels
    return (pixels * 255).round().clamp(0, 255).to(torch.uint8)


def over_white(image: Image.Image) -> Image.Image:
    """An RGB image, in which transparent pixels show white."""
    if not image.has_transparency_data:
        return image.convert("RGB")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def to_rgba_pil(pixels: Tensor) -> Image.Image:
    """(4, height, width) as an image whose last channel is opacity."""
    return Image.fromarray(to_bytes(pixels).permute(1, 2, 0).cpu().numpy())


def to_pil(pixels: Tensor) -> Image.Image:
    """(channels, height, width) as a grey or RGB image. Of more than three channels, the first three are shown."""
    shown = pixels[0] if len(pixels) < 3 else pixels[:3].permute(1, 2, 0)
    return Image.fromarray(to_bytes(shown).cpu().numpy())
