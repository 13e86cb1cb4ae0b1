"""Finding the range of 16-bit and float images, whose data type does not say which values are black and white."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from .errors import FileError, InputError
from .image_files import DEFAULT_RANGES, PixelRanges, color_bands, range_key
from .images import decode_image, holds_bytes, is_file, read_header

_EXTREMES_PER_IMAGE = 8  # at each end
_OUTLIER_FRACTION = 0.01


def fit_pixel_ranges(images: Iterable[Any], num_channels: int | None = None) -> dict[str, list[float]]:
    """One range for the integer images of more than 8 bits, and one for the float images, where there are any.

    All images and channels share a range, so differences in brightness and colour are kept.
    """
    extremes: dict[str, set[float]] = {}
    for source in images:
        try:
            if is_file(source) and not read_header(source).is_deep:
                continue
            image = decode_image(source, num_channels)
        except FileError:
            continue  # it is reported where it is used
        if holds_bytes(source, image):
            continue
        values = np.unique(color_bands(image, num_channels))
        found = extremes.setdefault(range_key(values), set())
        found.update(values[:_EXTREMES_PER_IMAGE].tolist(), values[-_EXTREMES_PER_IMAGE:].tolist())
    return {key: _range_without_outliers(sorted(values)) for key, values in extremes.items() if len(values) > 1}


def _range_without_outliers(values: list[float]) -> list[float]:
    """The smallest and the largest of sorted, distinct values, except for a few that lie far from all the others.

    Those are hot pixels, or no-data markers such as -9999. A percentile of the pixels would not do: it clips small
    bright objects, and keeps a marker that fills a large area.
    """
    if len(values) < 2 * _EXTREMES_PER_IMAGE:
        return [values[0], values[-1]]
    num_suspects = math.ceil(_OUTLIER_FRACTION * len(values))
    low = values[num_suspects]
    high = values[-1 - num_suspects]
    margin = high - low
    inliers = [value for value in values if low - margin <= value <= high + margin]
    return [inliers[0], inliers[-1]]


def validate_pixel_ranges(ranges: PixelRanges) -> dict[str, list[float]]:
    """A user's or a file's ranges, as JSON values."""
    message = f"pixel_ranges={ranges} must map 'integer' or 'float' to two numbers, the lower one first"
    try:
        validated = {key: [float(low), float(high)] for key, (low, high) in ranges.items()}
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(message) from error
    for key, (low, high) in validated.items():
        if key not in DEFAULT_RANGES or not -math.inf < low < high < math.inf:
            raise InputError(message)
    return validated
