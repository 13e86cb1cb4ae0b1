"""The size at which the model sees its images: whole, in their own shape, and in a bounded number of patches."""

import math
from itertools import islice

import numpy as np
from datasets import Dataset

from ...data.objects import upright_size
from ...data.rows import download_if_remote
from ...data.summary import shuffled_images
from ...models.base_config import height_and_width
from ...models.base_processor import VisionImageProcessor
from ...models.patch_bank import whole_patch_grid

MAX_PATCHES = 1024
_MAX_ENLARGEMENT = 2  # of a side, beyond the size that the backbone was trained at
_MAX_DISTORTION = 1.2  # of an aspect ratio. Images that differ by more do not share one size.
_NUM_IMAGES_MEASURED = 200


def _measure_sizes(processor: VisionImageProcessor, images: Dataset) -> np.ndarray:
    """(images, 2): the heights and widths of a sample."""
    sizes = []
    for image in islice(shuffled_images(images), _NUM_IMAGES_MEASURED):
        image = download_if_remote(image)
        width_and_height = upright_size(image)
        sizes.append(processor.read(image).shape[-2:] if width_and_height is None else width_and_height[::-1])
    return np.array(sizes, float)


def fit_image_size(
    processor: VisionImageProcessor, images: Dataset, patch_size: int, square_side: int | None
) -> VisionImageProcessor:
    """A processor that crops nothing. Images of one shape get one size, and so can share a batch.

    With `square_side`, they get as many pixels as that square has.
    """
    heights, widths = _measure_sizes(processor, images).T
    own_area = math.prod(processor.output_size or (0,))
    enlarged_area = _MAX_ENLARGEMENT**2 * np.median(heights * widths)
    area = min(MAX_PATCHES * patch_size**2, max(own_area, enlarged_area))
    if square_side is not None:
        area = math.prod(height_and_width(square_side))

    ratios = heights / widths
    usual_ratio = np.median(ratios)
    distortions = np.maximum(ratios / usual_ratio, usual_ratio / ratios)
    if np.quantile(distortions, 0.95) > _MAX_DISTORTION:
        elongation = np.maximum(ratios, 1 / ratios).mean()
        num_patches = max(1, round(math.sqrt(area / elongation) / patch_size))
        size = {"shortest_edge": num_patches * patch_size}
    else:
        num_rows, num_columns = whole_patch_grid(
            math.sqrt(area * usual_ratio), math.sqrt(area / usual_ratio), patch_size
        )
        size = {"height": num_rows * patch_size, "width": num_columns * patch_size}
    return processor.replace(size=size, do_resize=True, do_center_crop=False)
