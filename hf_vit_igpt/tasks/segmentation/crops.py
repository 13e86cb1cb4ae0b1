"""Where a segmenter's training crops lie."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from ...models.tiles import Tile

# A pixel's odds are its class's area to this power. At 0 all pixels are equal, and at -1 all classes are.
_RARITY_EXPONENT = -0.5


def _draw_below(limit: int) -> int:
    return int(torch.randint(limit, ()))


def place_window(position: int, window: int, length: int) -> int:
    """A random start for a window that holds `position`, and stays within `length` if it fits."""
    return max(0, min(position - _draw_below(window), length - window))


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
