"""Decoding an image file to the pixels that it stores, and bringing those to a model's range and channels.

An export's `predict.py` holds a copy of this module, so that both read a file alike. It may therefore import only
NumPy and Pillow when it loads, and no other module of this package.
"""

import importlib.util
import io
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageFile, ImageOps, TiffImagePlugin, UnidentifiedImageError

# The stored values that mean black and white, for "integer" and for "float" images of more than 8 bits.
PixelRanges = Mapping[str, Sequence[float]]

LUMA = (0.299, 0.587, 0.114)
DEFAULT_RANGES = {"integer": (0, 65535), "float": (0, 1)}

_GREY_MODES = ("1", "L", "LA", "La")
_DEEP_MODES = ("I", "F")  # how their names begin
_RANGE_TOLERANCE = 1e-3  # floats overshoot 0 and 1 by rounding errors
_MAX_CLIPPED_FRACTION = 0.9  # of an image's distinct values

_TIFF_SIGNATURES = (b"II*\0", b"MM\0*")
_BIGTIFF_SIGNATURES = (b"II+\0", b"MM\0+")
_IMAGE_DEPTH_TAG = 32997
# Values of the TIFF tags PhotometricInterpretation and ExtraSamples.
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = 0, 1, 2
_PREMULTIPLIED_ALPHA, _STRAIGHT_ALPHA = 1, 2
# The EXIF orientations of an image that is stored transposed, upside down, and mirrored.
_TRANSPOSED, _UPSIDE_DOWN, _MIRRORED = (5, 6, 7, 8), (3, 4, 7, 8), (2, 3, 6, 7)


@dataclass(frozen=True)
class StoredImage:
    """An upright image in its file's own data type."""

    pixels: np.ndarray  # (height, width, bands)
    has_alpha: bool  # whether the last band is opacity


@dataclass(frozen=True)
class ImageHeader:
    format: str  # as Pillow names it
    mode: str  # Pillow's, such as RGB; or the bands and their type, such as 4 x uint16
    width: int  # of the upright image
    height: int
    num_values: int  # that decoding would hold: pixels times bands
    is_deep: bool  # whether a value is decoded to more than 8 bits


def allow_heif() -> None:
    """Teach Pillow the format of phones' photos, if pillow-heif is installed."""
    if ".heic" not in Image.registered_extensions() and importlib.util.find_spec("pillow_heif"):
        importlib.import_module("pillow_heif").register_heif_opener()


def open_with_pillow(file: IO[bytes]) -> ImageFile.ImageFile:
    """Only the header is read. The HEIF plugin is slow to import, so it is loaded when a file needs it."""
    try:
        return Image.open(file)
    except UnidentifiedImageError:
        allow_heif()
        return Image.open(file)


def decode_header(file: IO[bytes]) -> ImageHeader:
    if _needs_tifffile(file):
        with _open_tiff(file) as tiff:
            return _tiff_header(_tiff_pages(tiff))
    image = open_with_pillow(file)
    width, height = image.size
    if image.format == "PNG":
        image.info.setdefault("exif", _find_png_exif(file))
    # Pillow already gives the upright size of a TIFF file.
    if image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in _TRANSPOSED:
        width, height = height, width
    num_values = width * height * len(image.getbands())
    is_deep = image.mode.startswith(_DEEP_MODES) or _is_16_bit_color_png(image)
    return ImageHeader(
        format=str(image.format), mode=image.mode, width=width, height=height, num_values=num_values, is_deep=is_deep
    )


def _find_png_exif(file: IO[bytes]) -> bytes:
    """Step over the chunks. Pillow would decode the whole image to see whether EXIF data follows it."""
    file.seek(8)
    while chunk_header := file.read(8):
        length = int.from_bytes(chunk_header[:4], "big")
        if chunk_header[4:] == b"eXIf":
            return file.read(length)
        file.seek(length + 4, io.SEEK_CUR)  # the content and its checksum
    return b""


def decode_file(file: IO[bytes], min_side: int | None = None) -> StoredImage:
    """The file's image, upright and in sRGB.

    With `min_side`, a JPEG file is decoded at a half, a quarter or an eighth of its size, where that leaves enough.
    """
    if _needs_tifffile(file):
        return _decode_tiff(file)
    return _decode_with_pillow(file, min_side)


def _decode_with_pillow(file: IO[bytes], min_side: int | None = None) -> StoredImage:
    image = open_with_pillow(file)
    if min_side is not None:
        image.draft(None, (min_side, min_side))
    profile = image.info.get("icc_profile")
    if _is_16_bit_color_png(image):
        return _convert_to_srgb(_decode_16_bit_png(file, str(image.tile[0].args)), profile)
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "CMYK":
        transform = _srgb_transform(profile, "CMYK")
        return from_pillow(transform.apply(image) if transform else image)
    return _convert_to_srgb(from_pillow(image), profile)


def from_pillow(image: Image.Image) -> StoredImage:
    # Pillow's own conversion would clip these modes to 8 bits.
    if image.mode.startswith(_DEEP_MODES):
        return StoredImage(pixels=np.array(image)[..., None], has_alpha=False)
    has_alpha = image.has_transparency_data
    mode = "L" if image.mode in _GREY_MODES else "RGB"
    if has_alpha:
        mode += "A"
    if image.mode != mode:
        image = image.convert(mode)
    return StoredImage(pixels=np.atleast_3d(np.array(image)), has_alpha=has_alpha)


def _is_16_bit_color_png(image: ImageFile.ImageFile) -> bool:
    return image.format == "PNG" and any(tile.args in ("RGB;16B", "RGBA;16B", "LA;16B") for tile in image.tile)


def _decode_16_bit_png(file: IO[bytes], raw_mode: str) -> StoredImage:
    """Pillow keeps only the high byte of 16-bit colour. Told that the bytes are swapped, it keeps the low one."""

    def decode_as(mode: str) -> np.ndarray:
        image = Image.open(file)
        image.tile = [image.tile[0]._replace(args=mode)]
        return np.array(ImageOps.exif_transpose(image), np.uint16)

    if raw_mode == "LA;16B":  # its four bytes fit one RGBA pixel
        both = decode_as("RGBA")
        high, low = both[..., 0::2], both[..., 1::2]
    else:
        high = decode_as(raw_mode)
        low = decode_as(raw_mode.replace("16B", "16L"))
    return StoredImage(pixels=high * 256 + low, has_alpha=raw_mode != "RGB;16B")


def _needs_tifffile(file: IO[bytes]) -> bool:
    """Pillow opens many TIFF files that it then misreads, so it gets only the kinds that it is known to read whole."""
    file.seek(0)
    file_header = file.read(8)
    if not file_header.startswith(_TIFF_SIGNATURES):
        return file_header.startswith(_BIGTIFF_SIGNATURES)
    # The tags come first, because Pillow logs an error when it opens a file of many bands.
    tags = TiffImagePlugin.ImageFileDirectory_v2(file_header)
    file.seek(tags.next)
    tags.load(file)
    num_bands = tags.get(ExifTags.Base.SamplesPerPixel, 1)
    is_planar = num_bands > 1 and tags.get(ExifTags.Base.PlanarConfiguration) == 2
    has_more_pages = tags.next != 0 or tags.get(_IMAGE_DEPTH_TAG, 1) > 1
    if num_bands > 4 or is_planar or has_more_pages:
        return True
    try:
        image = Image.open(file, formats=["TIFF"])
    except UnidentifiedImageError:
        return True
    if image.mode in ("I;16", "F"):
        return tags.prefix != b"II" or tags.get(ExifTags.Base.PhotometricInterpretation) != _BLACK_IS_ZERO
    has_bytes = max(tags.get(ExifTags.Base.BitsPerSample, [1])) <= 8
    is_unsigned = set(tags.get(ExifTags.Base.SampleFormat, [1])) == {1}
    has_true_alpha = tags.get(ExifTags.Base.ExtraSamples) in ((_PREMULTIPLIED_ALPHA,), (_STRAIGHT_ALPHA,))
    keeps_bands = num_bands == len(image.getbands()) and (has_true_alpha or not image.has_transparency_data)
    return not (has_bytes and is_unsigned and keeps_bands)


@contextmanager
def _open_tiff(file: IO[bytes]) -> Iterator[Any]:
    try:
        import tifffile
    except ImportError as error:
        raise ValueError("this kind of TIFF file needs tifffile: pip install tifffile imagecodecs") from error
    file.seek(0)
    # OME metadata can name other files, which an upload must not make us open.
    with tifffile.TiffFile(file, name="image.tif", _multifile=False) as tiff:
        yield tiff


def _tiff_pages(tiff: Any) -> list[Any]:
    """The page that holds the image, or one page for each channel where the metadata says that pages are channels."""
    pages = [page.aspage() for page in tiff.pages]
    if not pages:
        raise ValueError("it holds no image")
    # Thumbnails, the levels of a pyramid and validity masks are no images of their own.
    pages = [page for page in pages if not page.is_reduced and not page.is_mask] or pages[:1]
    num_planes = sum(page.imagedepth for page in pages)
    if num_planes > 1 and (tiff.series[0].axes != "CYX" or tiff.series[0].shape[0] != len(pages)):
        raise ValueError(f"it has {num_planes} pages, and a model reads one; save each page as a file of its own")
    return pages


def _tiff_header(pages: Sequence[Any]) -> ImageHeader:
    first = pages[0]
    width, height = first.imagewidth, first.imagelength
    if first.tags.valueof("Orientation") in _TRANSPOSED:
        width, height = height, width
    # A tile is decoded whole, even if it is larger than the image.
    num_values = sum(max(page.size, math.prod(page.chunks)) for page in pages)
    is_deep = first.dtype not in (np.uint8, bool)
    mode = f"{len(pages) * first.samplesperpixel} x {first.dtype}"
    return ImageHeader(format="TIFF", mode=mode, width=width, height=height, num_values=num_values, is_deep=is_deep)


def _check_size(header: ImageHeader) -> None:
    """Apply Pillow's limit, in which a pixel has up to four bands."""
    num_pixels = max(header.width * header.height, header.num_values // 4)
    if Image.MAX_IMAGE_PIXELS and num_pixels > 2 * Image.MAX_IMAGE_PIXELS:
        raise Image.DecompressionBombError(f"it has more than {2 * Image.MAX_IMAGE_PIXELS:,} pixels")


def _decode_tiff(file: IO[bytes]) -> StoredImage:
    with _open_tiff(file) as tiff:
        pages = _tiff_pages(tiff)
        _check_size(_tiff_header(pages))
        first = pages[0]
        if first.photometric not in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB) or first.bitspersample < 8:
            return _decode_with_pillow(file)  # a palette, CMYK, YCbCr or a bitmap
        pixels = np.concatenate([_tiff_bands(page) for page in pages], axis=-1)
        orientation = first.tags.valueof("Orientation")
        profile = first.tags.valueof("InterColorProfile")
    if pixels.dtype.kind not in "uif":
        raise ValueError(f"its pixels are of type {pixels.dtype}")

    alpha_kind = first.extrasamples[0] if len(first.extrasamples) == 1 else None
    has_alpha = alpha_kind in (_PREMULTIPLIED_ALPHA, _STRAIGHT_ALPHA)
    colors = pixels[..., :-1] if has_alpha else pixels  # a view
    white = 1 if pixels.dtype.kind == "f" else 2**first.bitspersample - 1
    if alpha_kind == _PREMULTIPLIED_ALPHA:
        opacity = pixels[..., -1:] / white
        colors[:] = np.minimum(colors / np.maximum(opacity, 1e-6), np.maximum(colors, white))
    if first.photometric == _WHITE_IS_ZERO:
        colors[:] = ~colors if pixels.dtype.kind == "i" else white - colors
    stored = StoredImage(pixels=_turn_upright(pixels, orientation), has_alpha=has_alpha)
    return _convert_to_srgb(stored, profile)


def _tiff_bands(page: Any) -> np.ndarray:
    planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # (planes, height, width, bands in a plane)
    return np.concatenate(list(planes), axis=-1)  # (height, width, bands)


def _turn_upright(pixels: np.ndarray, orientation: int | None) -> np.ndarray:
    if orientation in _TRANSPOSED:
        pixels = pixels.swapaxes(0, 1)
    if orientation in _UPSIDE_DOWN:
        pixels = pixels[::-1]
    if orientation in _MIRRORED:
        pixels = pixels[:, ::-1]
    return np.ascontiguousarray(pixels)


@lru_cache(maxsize=16)
def _srgb_transform(profile: bytes | None, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None if there is nothing to convert. Like a viewer, we ignore a profile that is damaged or for another mode."""
    if not profile:
        return None
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    # Most embedded profiles are sRGB under some name, and converting a photo takes longer than decoding it.
    probe = Image.frombytes(mode, (64, 64), np.random.default_rng(0).bytes(64 * 64 * Image.getmodebands(mode)))
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"), int)
    return transform if np.abs(change).max() > 2 else None


def _convert_to_srgb(image: StoredImage, profile: bytes | None) -> StoredImage:
    """Convert grey or RGB pixels of 8 or 16 bits in place."""
    colors = image.pixels[..., :-1] if image.has_alpha else image.pixels  # a view
    num_colors = colors.shape[-1]
    if num_colors not in (1, 3) or colors.dtype.kind != "u" or colors.itemsize > 2:
        return image
    transform = _srgb_transform(profile, "L" if num_colors == 1 else "RGB")
    if transform is None:
        return image

    def convert_bytes(values: np.ndarray) -> np.ndarray:
        source = Image.fromarray(values[..., 0] if num_colors == 1 else values)
        return np.asarray(transform.apply(source))[..., :num_colors]

    if colors.itemsize == 1:
        colors[:] = convert_bytes(colors)
    else:
        # Pillow converts only bytes. Moving each value as far as its nearest byte moves keeps the finer steps.
        coarse = np.round(colors / np.float32(257)).astype(np.uint8)
        shift = (convert_bytes(coarse).astype(np.int32) - coarse) * 257
        colors[:] = np.clip(colors + shift, 0, 65535)
    return image


def check_finite(pixels: np.ndarray) -> None:
    if pixels.dtype.kind == "f" and not np.isfinite(pixels).all():
        count = np.count_nonzero(~np.isfinite(pixels))
        raise ValueError(f"it has NaN or infinite values ({count:,} of {pixels.size:,}); replace them with numbers")


def range_key(pixels: np.ndarray) -> str:
    return "float" if pixels.dtype.kind == "f" else "integer"


def color_bands(image: StoredImage, num_channels: int | None) -> np.ndarray:
    """The bands without alpha. A model with a channel for every band reads alpha as data."""
    is_transparent = image.has_alpha and image.pixels.shape[-1] != num_channels
    return image.pixels[..., :-1] if is_transparent else image.pixels


def _scale_to_unit_range(pixels: np.ndarray, ranges: PixelRanges) -> np.ndarray:
    key = range_key(pixels)
    low, high = ranges.get(key, DEFAULT_RANGES[key])
    # Types wider than 16 bits can hold an offset that float32 would round the signal away with.
    exact = pixels.astype(np.promote_types(pixels.dtype, np.float32))
    with np.errstate(over="ignore"):  # a no-data marker can be the largest float
        scaled = (exact - low) / (high - low)
    if scaled.min() > -_RANGE_TOLERANCE and scaled.max() < 1 + _RANGE_TOLERANCE:
        return scaled.astype(np.float32, copy=False)

    found = f"its pixel values run from {pixels.min():g} to {pixels.max():g}"
    if key not in ranges:
        raise ValueError(
            f"{found}, and the model was not trained on such images; "
            "give it integers from 0 to 255, uint16, or floats from 0 to 1"
        )
    distinct = np.unique(scaled)
    is_clipped = (distinct < 0) | (distinct > 1)
    if len(distinct) > 1 and is_clipped.mean() > _MAX_CLIPPED_FRACTION:
        raise ValueError(f"{found}, but those of the training images run from {low:g} to {high:g}")
    return scaled.clip(0, 1).astype(np.float32, copy=False)


def to_model_pixels(
    image: StoredImage, num_channels: int | None, ranges: PixelRanges, rescale_factor: float | None = None
) -> np.ndarray:
    """(height, width, channels): bytes stay bytes, and deeper values become float32 from 0 to 1.

    Transparent pixels show white. Without `num_channels`, the image keeps its bands. With `rescale_factor`, deeper
    values are multiplied by that, and `ranges` are not used.
    """
    colors = color_bands(image, num_channels)
    num_bands = colors.shape[-1]
    if num_channels is not None and num_bands not in (1, num_channels) and (num_bands, num_channels) != (3, 1):
        raise ValueError(f"it has {num_bands} channels, but the model's num_channels is {num_channels}")

    has_bytes = colors.dtype == np.uint8
    if has_bytes:
        pixels = colors
    elif rescale_factor is None:
        pixels = _scale_to_unit_range(colors, ranges)
    else:
        pixels = colors.astype(np.float32) * rescale_factor

    if num_bands < image.pixels.shape[-1]:
        opaque = 1 if range_key(colors) == "float" else np.iinfo(colors.dtype).max
        opacity = image.pixels[..., -1:].astype(np.float32) / opaque
        white = 255 if has_bytes else 1
        pixels = pixels * opacity + white * (1 - opacity)
    if num_bands == 3 and num_channels == 1:
        pixels = (pixels * np.array(LUMA, np.float32)).sum(-1, keepdims=True)
    if has_bytes and pixels.dtype != np.uint8:
        pixels = pixels.round().astype(np.uint8)
    if num_bands == 1 and num_channels not in (None, 1):
        pixels = np.repeat(pixels, num_channels, axis=-1)
    return pixels


def to_rgba_pixels(image: StoredImage, ranges: PixelRanges) -> np.ndarray:
    """(height, width, 4) bytes, for a model that keeps transparency."""
    colors = StoredImage(pixels=color_bands(image, None), has_alpha=False)
    rgb = to_model_pixels(colors, 3, ranges)
    if rgb.dtype != np.uint8:
        rgb = (rgb * 255).round()
    opacity: np.ndarray = np.ones_like(image.pixels[..., :1], np.float32)
    if image.has_alpha:
        opaque = 1 if range_key(image.pixels) == "float" else np.iinfo(image.pixels.dtype).max
        opacity = image.pixels[..., -1:].astype(np.float32) / opaque
    alpha = (opacity.clip(0, 1) * 255).round()
    return _clear_hidden_colors(np.concatenate([rgb, alpha], axis=-1).astype(np.uint8))


def resize_rgba(pixels: np.ndarray, height: int, width: int, resample: int) -> np.ndarray:
    """Resize (height, width, 4) bytes. Pillow weights colours by their opacity, so edges get no dark fringe."""
    resized = Image.fromarray(pixels).resize((width, height), resample)
    return _clear_hidden_colors(np.asarray(resized))


def _clear_hidden_colors(pixels: np.ndarray) -> np.ndarray:
    """Files hold any colour under a transparent pixel. To a model they must all be one, (0, 0, 0, 0)."""
    return pixels * (pixels[..., 3:] > 0)
