"""The one way in for images and masks, shared by training, prediction and the processors."""

import importlib.util
import io
import os
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from .errors import FileError, InputError, as_input_error

_GREY_MODES = ("1", "L", "LA", "La", "I", "F")
LUMA = (0.299, 0.587, 0.114)


def allow_heif() -> None:
    """Teach Pillow the format of phones' photos. A model that runs without this package may lack the plugin."""
    if ".heic" not in Image.registered_extensions() and importlib.util.find_spec("pillow_heif"):
        importlib.import_module("pillow_heif").register_heif_opener()


def opened(file: Any) -> Image.Image:
    """With only the header read."""
    try:
        return Image.open(file)
    except UnidentifiedImageError:
        allow_heif()
        return Image.open(file)


def open_image(source: Any, min_side: int | None = None) -> Image.Image:
    """Decode a path, a file's bytes, a PIL image or a `datasets` record of `bytes` and `path`, turned upright.

    With `min_side`, a JPEG file is decoded at a half, a quarter or an eighth of its size, where that leaves enough.
    """
    name = source
    if isinstance(source, bytes | bytearray):
        source = {"bytes": source, "path": f"the image of {len(source):,} bytes"}
    if isinstance(source, dict):
        name = source.get("path") or "an image stored in the dataset"
        source = source["path"] if source.get("bytes") is None else io.BytesIO(source["bytes"])
    if source is None:
        raise FileError("a row of the dataset holds no image")
    try:
        if isinstance(source, Image.Image):
            return ImageOps.exif_transpose(source)
        with opened(source) as image:
            if min_side is not None:
                image.draft(None, (min_side, min_side))
            return ImageOps.exif_transpose(image)
    except Image.DecompressionBombError as error:
        raise FileError(f"cannot read {name}: it has more than {2 * (Image.MAX_IMAGE_PIXELS or 0):,} pixels") from error
    except UnidentifiedImageError as error:
        raise FileError(f"cannot read {name}: it is empty, or not in a format that Pillow opens") from error
    except Exception as error:  # decoders and EXIF parsers raise all kinds, from struct.error to RuntimeError
        raise FileError(f"cannot read {getattr(name, 'filename', name)}: {error}") from error


def _is_encoded(source: Any) -> bool:
    return isinstance(source, str | os.PathLike | bytes | bytearray | dict | Image.Image)


def _as_tensor(array: Any) -> Tensor:
    if isinstance(array, Tensor):
        return array.detach().cpu()
    with as_input_error("an image is a path, bytes, a PIL image, an array or a tensor", TypeError, ValueError):
        array = np.asarray(array)
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))


def _decode(image: Image.Image, num_channels: int | None) -> Tensor:
    if image.mode.startswith("I"):  # 16 bits, which Pillow's own conversion clips to white
        deep = _as_tensor(image).float()
        if deep.min() < 0 or deep.max() > 65535:
            raise InputError("a 32-bit integer image has no known range; scale it to floats from 0 to 1")
        return deep[None] / 65535
    if image.mode != "F" and len(image.getbands()) not in {num_channels} - {1, 3}:
        mode = "L" if image.mode in _GREY_MODES else "RGB"
        image = image.convert(f"{mode}A" if image.has_transparency_data else mode)
    return torch.atleast_3d(_as_tensor(image)).permute(2, 0, 1)


def _channels_first(array: Tensor, num_channels: int | None, is_tensor: bool) -> Tensor:
    if array.ndim == 2:
        return array[None]
    if array.ndim != 3:
        raise InputError(f"an image has 2 or 3 axes, not shape {tuple(array.shape)}")
    for counts in ({num_channels}, {1, 3}, {2, 4}):
        first, last = array.shape[0] in counts, array.shape[-1] in counts
        if first or last:
            # Where both ends could be channels, each library's own convention decides.
            return array if first and (is_tensor or not last) else array.permute(2, 0, 1)
    if num_channels is None:
        return array if array.shape[0] < array.shape[-1] else array.permute(2, 0, 1)
    raise InputError(f"an image of shape {tuple(array.shape)} does not have the {num_channels} channels expected")


def _standard_dtype(pixels: Tensor, check_range: bool) -> Tensor:
    if pixels.dtype == torch.uint8:
        return pixels
    if pixels.dtype == torch.bool:
        return pixels.to(torch.uint8) * 255
    if pixels.dtype == torch.uint16:
        return pixels.float() / 65535
    low, high = pixels.float().aminmax()
    if not pixels.is_floating_point() and low >= 0 and high <= 255:
        return pixels.to(torch.uint8)
    if check_range and not (pixels.is_floating_point() and low > -1e-3 and high < 1 + 1e-3):
        raise InputError(
            f"pixel values run from {low:g} to {high:g}; pass integers from 0 to 255, uint16, or floats from 0 to 1"
        )
    return pixels.float()


def _with_channels(pixels: Tensor, num_channels: int | None) -> Tensor:
    if len(pixels) == num_channels or (num_channels is None and len(pixels) not in (2, 4)):
        return pixels
    if len(pixels) > 4 or (num_channels not in (None, 1, 3) and len(pixels) != 1):
        raise InputError(f"the image has {len(pixels)} channels, but {num_channels} are expected")
    converted = pixels.float()
    if len(pixels) in (2, 4):
        white = 255 if pixels.dtype == torch.uint8 else 1
        alpha = converted[-1:] / white
        converted = converted[:-1] * alpha + white * (1 - alpha)
    if len(converted) == 3 and num_channels == 1:
        converted = (converted * torch.tensor(LUMA)[:, None, None]).sum(0, keepdim=True)
    if pixels.dtype == torch.uint8:
        converted = converted.round().to(torch.uint8)
    # A copy, since a view that repeats one channel cannot be pinned.
    return converted.repeat(num_channels, 1, 1) if num_channels and len(converted) == 1 else converted


def read_image(
    source: Any, num_channels: int | None = None, *, check_range: bool = True, min_side: int | None = None
) -> Tensor:
    """An image as (channels, height, width): uint8, or float32 from 0 to 1 for deeper input.

    Transparent pixels show white. Without `num_channels`, grey stays grey and colour stays colour.
    """
    if source is None or _is_encoded(source):
        pixels = _decode(open_image(source, min_side), num_channels)
    else:
        pixels = _channels_first(_as_tensor(source), num_channels, isinstance(source, Tensor))
    if pixels.numel() == 0:
        raise InputError("the image has no pixels")
    return _with_channels(_standard_dtype(pixels, check_range), num_channels)


def read_mask(source: Any) -> Tensor:
    """A segmentation mask as int64 class ids, (height, width). A palette file gives its indices, not its colours."""
    ids = _as_tensor(open_image(source) if _is_encoded(source) else source)
    if ids.ndim == 3 and ids.shape[-1] in (1, 3) and (ids == ids[..., :1]).all():
        ids = ids[..., 0]
    elif ids.ndim == 3 and len(ids) == 1:
        ids = ids[0]
    if ids.ndim != 2 or (ids.is_floating_point() and (ids != ids.round()).any()):
        name = source.get("path") if isinstance(source, dict) else source if isinstance(source, str) else None
        raise InputError(f"{name or 'a mask'} must hold one class id per pixel, not colours or fractions")
    return ids.long()


def as_list(images: Any, image_axes: int = 3) -> list[Any]:
    """One image, or any batch of them, as a list."""
    if isinstance(images, np.ndarray | Tensor):
        return list(images) if images.ndim > image_axes else [images]
    return [images] if _is_encoded(images) or not isinstance(images, Iterable) else list(images)


def to_bytes(pixels: Tensor) -> Tensor:
    return pixels if pixels.dtype == torch.uint8 else (pixels * 255).round().clamp(0, 255).to(torch.uint8)


def to_pil(pixels: Tensor) -> Image.Image:
    """(channels, height, width) as a grey or RGB image; of more channels, the first three."""
    shown = pixels[0] if len(pixels) < 3 else pixels[:3].permute(1, 2, 0)
    return Image.fromarray(to_bytes(shown).cpu().numpy())
