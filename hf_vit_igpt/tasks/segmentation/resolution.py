"""Choosing the scale at which a segmenter sees its images, and the size of its tiles."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
from datasets import Dataset, IterableDataset
from torch import Tensor

from ...data.mask_encoding import iterate_masks
from ...models.tiles import tile_starts
from ..base.patch_budget import PATCHES_PER_DATASET
from .data import SegmentationData

MAX_PATCHES = 65_536  # of one image, however fine its masks are

_NUM_MASKS_MEASURED = 64
_BUDGET_RANGE = (256, 2048)  # patches of one image
_BUDGET_OF_A_PRESET = 1024
_ENLARGED_RANGE = (64, 256)  # patches of a tiny image; a pretrained backbone sees little in fewer
_MIN_THICKNESS = 8  # pixels, below which no class is shrunk
_MAX_SHARED_SIZES = 3  # with more sizes than this, the images share no camera, and so no physical scale

_MAX_TILE_PATCHES = 2048
_MAX_TILE_PATCHES_OF_A_PRESET = 1024
_MIN_TILE_SIDE = 24  # patches, so that a tile has context
_ATTENTION_DOUBLES_COST_AT = 4096  # patches in a tile


@dataclass(frozen=True, kw_only=True)
class MaskSample:
    sizes: list[tuple[int, int]]  # (height, width)
    # The mean width of the thinnest class, in pixels, and as a fraction of the image's side.
    thickness: float
    relative_thickness: float

    @property
    def median_area(self) -> float:
        return float(np.median([height * width for height, width in self.sizes]))


@dataclass(frozen=True, kw_only=True)
class Resolution:
    image_scale: float
    max_patches: int

    def zoomed(self, zoom: float) -> "Resolution":
        return Resolution(
            image_scale=_round(zoom * self.image_scale), max_patches=math.ceil(zoom**2 * self.max_patches)
        )


def measure_masks(task_data: SegmentationData, train: Dataset | IterableDataset) -> MaskSample:
    """A shape's mean width is twice its area over the length of its outline."""
    if isinstance(train, Dataset):
        train = train.select(np.random.default_rng(0).permutation(len(train))[:_NUM_MASKS_MEASURED])
    num_classes = task_data.config.num_labels
    ignored = task_data.config.semantic_loss_ignore_index
    sizes = []
    in_pixels = np.zeros((2, num_classes))  # areas and outlines
    in_sides = np.zeros((2, num_classes))  # the same, as if each image had an area of 1
    for source in islice(iterate_masks(train), _NUM_MASKS_MEASURED):
        mask = task_data.read_ids(source)
        sizes.append((mask.shape[0], mask.shape[1]))
        areas, outlines = _areas_and_outlines(mask, num_classes, ignored)
        in_pixels += [areas, outlines]
        in_sides += [areas / mask.numel(), outlines / math.sqrt(mask.numel())]
    return MaskSample(sizes=sizes, thickness=_least_width(*in_pixels), relative_thickness=_least_width(*in_sides))


def _areas_and_outlines(mask: Tensor, num_classes: int, ignored: int) -> tuple[np.ndarray, np.ndarray]:
    def count(ids: Tensor) -> np.ndarray:
        return ids[ids != ignored].bincount(minlength=num_classes).numpy()

    outlines = np.zeros(num_classes)
    for first, second in ((mask[1:], mask[:-1]), (mask[:, 1:], mask[:, :-1])):
        differ = first != second
        outlines += count(first[differ]) + count(second[differ])
    return count(mask), outlines


def _least_width(areas: np.ndarray, outlines: np.ndarray) -> float:
    has_outline = outlines > 0
    return float(np.min(2 * areas[has_outline] / outlines[has_outline], initial=math.inf))


def choose_resolution(sample: MaskSample, num_images: int | None, patch_size: int, is_pretrained: bool) -> Resolution:
    """The images' own resolution if that fits the budget. Otherwise less, as far as the masks' detail allows.

    `num_images` is None for a stream.
    """
    affordable = PATCHES_PER_DATASET / num_images if num_images else 0
    budget = float(np.clip(affordable, *_BUDGET_RANGE)) if is_pretrained else _BUDGET_OF_A_PRESET
    patches = sample.median_area / patch_size**2
    scale = 1.0
    if is_pretrained:
        scale = max(1.0, math.sqrt(np.clip(affordable, *_ENLARGED_RANGE) / patches))

    has_mixed_sizes = len(set(sample.sizes)) > _MAX_SHARED_SIZES
    needed_patches = (_MIN_THICKNESS / sample.relative_thickness / patch_size) ** 2
    if has_mixed_sizes and needed_patches <= _BUDGET_RANGE[1]:
        # In photos, objects grow with the image, so a larger photo is shrunk to the size of those that trained.
        largest = max(height * width for height, width in sample.sizes) * scale**2 / patch_size**2
        max_patches = min(largest, max(budget, needed_patches))
        return Resolution(image_scale=_round(scale), max_patches=math.ceil(max_patches))

    # In scans, objects keep their size in pixels, so images of any size get one scale.
    if patches > budget:
        scale = min(1.0, max(math.sqrt(budget / patches), _MIN_THICKNESS / sample.thickness))
    return Resolution(image_scale=_round(scale), max_patches=MAX_PATCHES)


def _round(scale: float) -> float:
    return float(f"{scale:.3g}")


def choose_tile_size(
    sizes: Sequence[tuple[int, int]], patch_size: int, overlap: float, is_pretrained: bool
) -> tuple[int, int]:
    """The tile that covers images of these sizes with the least work. It is the whole image, if that is small."""
    max_patches = _MAX_TILE_PATCHES if is_pretrained else _MAX_TILE_PATCHES_OF_A_PRESET
    counts = Counter(sizes)

    def count_tiles(axis: int) -> dict[int, np.ndarray]:
        """For each side that a tile may have, in patches, how many tiles each size needs along this axis."""
        lengths = [size[axis] for size in counts]
        median = np.median([size[axis] for size in sizes])
        shortest = min(_MIN_TILE_SIDE, math.ceil(median / patch_size))
        longest = min(math.ceil(max(lengths) / patch_size), max_patches // _MIN_TILE_SIDE)
        return {
            side: np.array([len(tile_starts(length, side * patch_size, overlap)) for length in lengths])
            for side in range(shortest, longest + 1)
        }

    tiles_down = count_tiles(0)
    tiles_across = count_tiles(1)
    num_images = np.array(list(counts.values()))

    def cost(grid: tuple[int, int]) -> float:
        rows, columns = grid
        num_tiles = (num_images * tiles_down[rows] * tiles_across[columns]).sum()
        return num_tiles * rows * columns * (1 + rows * columns / _ATTENTION_DOUBLES_COST_AT)

    grids = [(rows, columns) for rows in tiles_down for columns in tiles_across if rows * columns <= max_patches]
    rows, columns = min(grids, key=cost)
    return rows * patch_size, columns * patch_size
