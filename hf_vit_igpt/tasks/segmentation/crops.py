"""Where a segmenter's training crops lie, and the tiles whose tokens are cached for them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product

import torch
from torch import Tensor
from torch.nn import functional as F

from ...data.augmentation import Augmentation
from ...models.base_processor import VisionImageProcessor
from ...models.tiles import Tile

Flips = tuple[int, ...]  # the axes to reverse: -1 mirrors, and -2 turns upside down

# A pixel's odds are its class's area to this power. At 0 all pixels are equal, and at -1 all classes are.
_RARITY_EXPONENT = -0.5


def _flip_probabilities(settings: Augmentation) -> dict[int, float]:
    probabilities = {-1: settings.horizontal_flip, -2: settings.vertical_flip}
    return {axis: probability for axis, probability in probabilities.items() if probability}


def possible_flips(settings: Augmentation) -> list[Flips]:
    choices = [[(), (axis,)] for axis in _flip_probabilities(settings)]
    return [sum(axes, ()) for axes in product(*choices)]


def draw_flips(settings: Augmentation) -> Flips:
    return tuple(axis for axis, probability in _flip_probabilities(settings).items() if torch.rand(()) < probability)


def _draw_below(limit: int) -> int:
    return int(torch.randint(limit, ()))


def place_window(position: int, window: int, length: int) -> int:
    """A random start for a window that holds `position`, and stays within `length` if it fits."""
    return max(0, min(position - _draw_below(window), length - window))


@lru_cache(maxsize=1)
def _resize_once(processor: VisionImageProcessor, pixels: Tensor) -> Tensor:
    """An image's tiles are rendered one after another, so that only the first need resize it."""
    return processor.resize_and_crop(pixels)


@dataclass(frozen=True)
class TileView:
    """A `View` for the token cache: one tile of the image at the model's scale."""

    tile: Tile
    flips: Flips = ()

    def render(self, processor: VisionImageProcessor, pixels: Tensor) -> Tensor:
        part = self.tile.cut(_resize_once(processor, pixels)).flip(self.flips)
        return processor.encode([part])["pixel_values"][0]

    def crop_tokens(self, grid: Tensor, crop: Tile, patch_size: int) -> Tensor:
        """From this view's tokens, (layers, rows, columns, width), those of a crop that lies on its patches."""
        top = crop.top - self.tile.top
        left = crop.left - self.tile.left
        if -2 in self.flips:
            top = self.tile.height - top - crop.height
        if -1 in self.flips:
            left = self.tile.width - left - crop.width
        rows = slice(top // patch_size, (top + crop.height) // patch_size)
        columns = slice(left // patch_size, (left + crop.width) // patch_size)
        return grid[:, rows, columns]


class ScaledExample:
    """An image and its mask at the model's scale, from which crops are drawn where its rare classes are."""

    def __init__(self, pixels: Tensor, mask: Tensor, *, patch_size: int, ignored: int) -> None:
        self.pixels = pixels  # (channels, height, width)
        self.mask = mask.to(torch.int16 if mask.abs().max() < 2**15 and abs(ignored) < 2**15 else torch.int64)
        self.patch_size = patch_size
        self.ignored = ignored
        self._odds = _patch_odds(mask, patch_size, ignored)  # (rows, columns)
        self.num_bytes = pixels.nbytes + self.mask.nbytes + self._odds.nbytes

    def cut_mask(self, tile: Tile) -> Tensor:
        """Past the image's edge it is unlabelled."""
        return tile.cut(self.mask[None], fill=self.ignored)[0].long()

    def draw_point(self) -> tuple[int, int]:
        """The (y, x) of a random pixel."""
        row, column = divmod(int(torch.multinomial(self._odds.flatten(), 1)), self._odds.shape[1])
        height, width = self.mask.shape
        y = min(row * self.patch_size + _draw_below(self.patch_size), height - 1)
        x = min(column * self.patch_size + _draw_below(self.patch_size), width - 1)
        return y, x

    def draw_crop(self, tiles: Sequence[Tile], num_rows: int, num_columns: int) -> tuple[Tile, Tile]:
        """One of the image's tiles, and a crop of so many of its patches. Both are in the image's pixels."""
        y, x = self.draw_point()
        around = [tile for tile in tiles if 0 <= y - tile.top < tile.height and 0 <= x - tile.left < tile.width]
        tile = around[_draw_below(len(around))]
        height, width = self.mask.shape
        top = tile.top + self._place_on_patches(y - tile.top, num_rows, min(height, tile.height))
        left = tile.left + self._place_on_patches(x - tile.left, num_columns, min(width, tile.width))
        return tile, Tile(top, left, num_rows * self.patch_size, num_columns * self.patch_size)

    def _place_on_patches(self, position: int, num_patches: int, length: int) -> int:
        size = self.patch_size
        return place_window(position // size, num_patches, math.ceil(length / size)) * size


def _patch_odds(mask: Tensor, patch_size: int, ignored: int) -> Tensor:
    is_labelled = mask != ignored
    if is_labelled.any():
        class_odds = mask[is_labelled].bincount().clamp(min=1) ** _RARITY_EXPONENT
        pixel_odds = class_odds[mask * is_labelled] * is_labelled
    else:  # only a teacher has labelled this image
        pixel_odds = torch.ones(mask.shape)
    return F.avg_pool2d(pixel_odds[None], patch_size, ceil_mode=True, divisor_override=1)[0]
