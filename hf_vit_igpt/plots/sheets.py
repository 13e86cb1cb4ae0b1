"""Small images side by side."""

import io
import math
from collections.abc import Sequence

import numpy as np
from PIL import Image

_MIN_SHOWN_SIDE = 64
_GAP = 4
_FRAME_MILLISECONDS = 50
_LAST_FRAME_MILLISECONDS = 2000


def contact_sheet(images: Sequence[Image.Image], num_columns: int | None = None) -> Image.Image:
    """A grid of equal-sized images. Tiny ones are enlarged by a whole factor, so that pixels stay square."""
    num_columns = num_columns or math.ceil(math.sqrt(len(images)))
    zoom = math.ceil(_MIN_SHOWN_SIDE / max(images[0].size))
    width, height = (side * zoom for side in images[0].size)
    num_rows = math.ceil(len(images) / num_columns)
    sheet = Image.new("RGB", (num_columns * (width + _GAP) + _GAP, num_rows * (height + _GAP) + _GAP), "white")
    for index, image in enumerate(images):
        row, column = divmod(index, num_columns)
        corner = (_GAP + column * (width + _GAP), _GAP + row * (height + _GAP))
        sheet.paste(image.resize((width, height), Image.Resampling.NEAREST), corner)
    return sheet


def grey_out(image: Image.Image, hidden: np.ndarray) -> Image.Image:
    """Cover the pixels where `hidden`, (height, width), is true."""
    cover = Image.new("RGB", image.size, "lightsteelblue")
    return Image.composite(cover, image.convert("RGB"), Image.fromarray(hidden))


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
    first_and_last = Image.fromarray(np.concatenate([frames[0], frames[-1]]))
    palette = first_and_last.quantize(method=Image.Quantize.MAXCOVERAGE)
    first, *others = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    durations = [_FRAME_MILLISECONDS] * len(others) + [_LAST_FRAME_MILLISECONDS]
    file = io.BytesIO()
    first.save(file, "GIF", save_all=True, append_images=others, duration=durations, loop=0)
    return file.getvalue()
