"""Small images side by side."""

import io
import math
from collections.abc import Sequence

import numpy as np
from PIL import Image

from ..models.images import over_white

_MIN_SHOWN_SIDE = 64
_GAP = 4
_CLEAR_WHITE = (255, 255, 255, 0)
_TRANSPARENT_INDEX = 255  # in a GIF
_FRAME_MILLISECONDS = 50
_LAST_FRAME_MILLISECONDS = 2000


def contact_sheet(images: Sequence[Image.Image], num_columns: int | None = None) -> Image.Image:
    """A grid of equal-sized images. Tiny ones are enlarged by a whole factor, so that pixels stay square.

    The sheet is transparent if any image can be.
    """
    num_columns = num_columns or math.ceil(math.sqrt(len(images)))
    zoom = math.ceil(_MIN_SHOWN_SIDE / max(images[0].size))
    width, height = (side * zoom for side in images[0].size)
    num_rows = math.ceil(len(images) / num_columns)
    mode = "RGBA" if any(image.mode == "RGBA" for image in images) else "RGB"
    size = (num_columns * (width + _GAP) + _GAP, num_rows * (height + _GAP) + _GAP)
    sheet = Image.new(mode, size, _CLEAR_WHITE[: len(mode)])
    for index, image in enumerate(images):
        row, column = divmod(index, num_columns)
        corner = (_GAP + column * (width + _GAP), _GAP + row * (height + _GAP))
        sheet.paste(image.resize((width, height), Image.Resampling.NEAREST), corner)
    return sheet


def grey_out(image: Image.Image, hidden: np.ndarray) -> Image.Image:
    """Cover the pixels where `hidden`, (height, width), is true."""
    mode = "RGBA" if image.mode == "RGBA" else "RGB"
    cover = Image.new(mode, image.size, "lightsteelblue")
    return Image.composite(cover, image.convert(mode), Image.fromarray(hidden))


def completion_sheet(
    originals: Sequence[Image.Image], hidden: np.ndarray, completions: Sequence[Image.Image]
) -> Image.Image:
    """A row for each original: itself, the part that is not `hidden`, then its completions."""
    count = len(completions) // len(originals)
    images = []
    for row, original in enumerate(originals):
        images += [original, grey_out(original, hidden), *completions[row * count : (row + 1) * count]]
    return contact_sheet(images, 2 + count)


def make_gif(frames: Sequence[Image.Image]) -> bytes:
    """A GIF that pauses on its last frame. All frames share one palette, so that no colour flickers."""
    has_alpha = frames[0].mode == "RGBA"
    first_and_last = Image.fromarray(np.concatenate([over_white(frames[0]), over_white(frames[-1])]))
    palette = first_and_last.quantize(_TRANSPARENT_INDEX if has_alpha else 256, method=Image.Quantize.MAXCOVERAGE)
    indexed = [over_white(frame).quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames]
    options = {}
    if has_alpha:  # a GIF's pixel is either transparent or opaque
        for frame, original in zip(indexed, frames, strict=True):
            frame.paste(_TRANSPARENT_INDEX, mask=Image.fromarray(np.asarray(original)[..., 3] < 128))
        options = {"transparency": _TRANSPARENT_INDEX, "disposal": 2}  # 2 clears each frame before the next
    first, *others = indexed
    durations = [_FRAME_MILLISECONDS] * len(others) + [_LAST_FRAME_MILLISECONDS]
    file = io.BytesIO()
    first.save(file, "GIF", save_all=True, append_images=others, duration=durations, loop=0, **options)
    return file.getvalue()
