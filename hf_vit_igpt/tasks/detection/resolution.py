"""The size at which a ViT detector sees its images, and whether it needs tiles, from the sizes of their boxes."""

import math
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from datasets import Dataset

from ...data.rows import download_if_remote, without_decoding
from ...models.base_processor import VisionImageProcessor
from ...models.tiles import cover_with_tiles
from ..base.patch_budget import PATCHES_PER_DATASET
from ..base.tile_views import image_size_of

Size = tuple[int, int]  # height and width

MAX_PATCHES = 1024  # of one view
MIN_PATCHES = 256

_NUM_MEASURED_IMAGES = 256
_MAX_ENLARGEMENT = 4
# Sides of boxes, in patches.
_LARGE_SIDE = 12  # a median box that is larger only costs time
_ENOUGH_SIDE = 2.5  # a small box should have this much
_TILED_SIDE = 2  # and gets this much where that takes tiles
_MIN_TILING_GAIN = 1.5  # tiles must enlarge the boxes by this factor, as they cost its square in time
_MAX_BOX_IN_TILE = 0.75  # of a tile's side, for nine boxes in ten
_MIN_BOXES_OF_CLASS = 5
_LARGER_THAN_TRAINED = 1.9  # in area: an image that is this much larger may show a wider field
_MAX_TRIED_PIXELS = 4096**2
_TOO_FEW_PIXELS = 8  # across a box


@dataclass(frozen=True, kw_only=True)
class BoxSizes:
    """Measurements of a sample of the training images. A box's side is the square root of its area, in pixels."""

    image_sizes: np.ndarray  # (images, 2), as height and width
    sides: np.ndarray  # (boxes,)
    image_sides: np.ndarray  # (boxes,): the side of each box's image
    labels: np.ndarray  # (boxes,)

    @property
    def typical_size(self) -> tuple[float, float]:
        """The median area, in the shape that distorts the images the least."""
        heights, widths = self.image_sizes.T
        side = math.sqrt(np.median(heights * widths))
        stretch = math.exp(np.log(heights / widths).mean() / 2)
        return side * stretch, side / stretch

    def small(self, sides: np.ndarray) -> float:
        """Of a measure of the boxes, the first decile or the median of the smallest class, whichever is lower."""
        by_class = [sides[self.labels == label] for label in np.unique(self.labels)]
        medians = [np.median(each) for each in by_class if len(each) >= _MIN_BOXES_OF_CLASS]
        return float(min([np.quantile(sides, 0.1), *medians]))


def measure_boxes(train: Dataset, processor: VisionImageProcessor) -> BoxSizes:
    rows = without_decoding(train.select_columns(["image", "objects"]))
    indices = np.random.default_rng(0).permutation(len(rows))[:_NUM_MEASURED_IMAGES]
    image_sizes, sides, image_sides, labels = [], [], [], []
    for index in indices.tolist():
        row = rows[index]
        height, width = image_size_of(download_if_remote(row["image"]), processor)
        image_sizes.append((height, width))
        objects = row["objects"]
        for (left, top, right, bottom), label, is_crowd in zip(
            objects["xyxy"], objects["label"], objects["crowd"], strict=True
        ):
            if not is_crowd:
                sides.append(math.sqrt((right - left) * (bottom - top)))
                image_sides.append(math.sqrt(height * width))
                labels.append(label)
    if not sides:  # the sample has no box, so take each image for one
        sides = image_sides = [math.sqrt(height * width) for height, width in image_sizes]
        labels = [0] * len(sides)
    return BoxSizes(
        image_sizes=np.array(image_sizes, float),
        sides=np.array(sides),
        image_sides=np.array(image_sides),
        labels=np.array(labels),
    )


def choose_view_size(sizes: BoxSizes, patch_size: int, num_images: int) -> Size:
    """The height and width to which images are resized, or of their tiles.

    Detail within large boxes gets only what the dataset's budget allows. Small boxes get what they need.
    """
    fractions = sizes.sides / sizes.image_sides
    detailed_side = min(_LARGE_SIDE / np.median(fractions), math.sqrt(PATCHES_PER_DATASET / num_images))
    side = max(detailed_side, _ENOUGH_SIDE / sizes.small(fractions), math.sqrt(MIN_PATCHES))
    height, width = sizes.typical_size
    side = min(side, math.sqrt(MAX_PATCHES), _MAX_ENLARGEMENT * math.sqrt(height * width) / patch_size)
    rows = max(2, math.floor(side * math.sqrt(height / width)))
    columns = max(2, min(round(rows * width / height), MAX_PATCHES // rows))
    return rows * patch_size, columns * patch_size


def _small_side_in_view(sizes: BoxSizes, view_size: Size) -> float:
    """How many pixels wide the small boxes are, in images that are resized to the view."""
    return sizes.small(sizes.sides / sizes.image_sides) * math.sqrt(math.prod(view_size))


def _wanted_tile_scale(sizes: BoxSizes, view_size: Size, patch_size: int) -> float:
    enough = _TILED_SIDE * patch_size / sizes.small(sizes.sides)
    fitting = _MAX_BOX_IN_TILE * math.sqrt(math.prod(view_size)) / np.quantile(sizes.sides, 0.9)
    return float(min(enough, fitting, 1.0))


def needs_tiles(sizes: BoxSizes, view_size: Size, patch_size: int) -> bool:
    tiled_side = _wanted_tile_scale(sizes, view_size, patch_size) * sizes.small(sizes.sides)
    return tiled_side >= _MIN_TILING_GAIN * _small_side_in_view(sizes, view_size)


def choose_tile_scale(sizes: BoxSizes, view_size: Size, patch_size: int, overlap: float) -> float:
    return fill_tiles(sizes, view_size, _wanted_tile_scale(sizes, view_size, patch_size), overlap)


def fill_tiles(sizes: BoxSizes, view_size: Size, wanted: float, overlap: float) -> float:
    """A scale near the `wanted` one at which the typical image fills its last row and column of tiles."""
    scales = []
    for length, tile_length in zip(sizes.typical_size, view_size, strict=True):
        stride = max(1, round(tile_length * (1 - overlap)))
        num_strides = max(0, round((wanted * length - tile_length) / stride))
        scales.append((tile_length + num_strides * stride) / length)
    return min(1.0, math.floor(min(scales) * 1e4) / 1e4)


def count_tiles(sizes: BoxSizes, view_size: Size, scale: float, overlap: float) -> float:
    """The mean number of tiles in an image."""
    scaled_sizes = (sizes.image_sizes * scale).round().astype(int).tolist()
    return fmean(len(cover_with_tiles(size, view_size, overlap)) for size in scaled_sizes)


def describe_small_boxes(sizes: BoxSizes, view_size: Size, tile_scale: float | None) -> str:
    own_side = sizes.small(sizes.sides)
    whole_side = _small_side_in_view(sizes, view_size)
    text = f"The small boxes are {own_side:.0f} pixels wide, and the model sees them "
    if tile_scale is not None:
        return text + f"{tile_scale * own_side:.0f} wide in tiles, where the whole image would leave {whole_side:.0f}."
    text += f"{whole_side:.0f} wide."
    if whole_side < min(_TOO_FEW_PIXELS, own_side / 2):
        text += " To enlarge them, give --image_scale or a larger --image_size."
    return text


def whole_image_settings(sizes: BoxSizes, view_size: Size) -> dict[str, float]:
    """The processor's settings for a detector that trains on whole images.

    A much larger image keeps the training images' scale, so that the model can read it in tiles if they suit it better.
    """
    areas = sizes.image_sizes.prod(1)
    scale = math.sqrt(math.prod(view_size) / np.median(areas))
    max_whole_pixels = _LARGER_THAN_TRAINED * areas.max()
    return {"scale": round(scale, 4), "max_whole_pixels": int(max_whole_pixels), "max_pixels": _MAX_TRIED_PIXELS}
