"""Reading an image of any size in overlapping tiles, with a model that reads one tile. Sizes are (height, width)."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

_PIXELS_PER_PASS = 16 * 48 * 48


class Tile(NamedTuple):
    """A rectangle of an image, in pixels. It reaches past the bottom or right edge of an image smaller than itself."""

    top: int
    left: int
    height: int
    width: int

    def cut(self, image: Tensor, fill: float | None = None) -> Tensor:
        """This part of (channels, height, width). Past the image's edge it has `fill`, or else repeats the edge."""
        part = image[:, self.top : self.top + self.height, self.left : self.left + self.width]
        padding = (0, self.width - part.shape[-1], 0, self.height - part.shape[-2])
        if not any(padding):
            return part
        if fill is None:
            return F.pad(part, padding, mode="replicate")
        return F.pad(part, padding, value=fill)


def tile_starts(length: int, tile_length: int, overlap: float) -> list[int]:
    """Neighbours share at least the fraction `overlap` of a tile. The last tile lies flush with the edge."""
    stride = max(1, round(tile_length * (1 - overlap)))
    last = max(0, length - tile_length)
    return [*range(0, last, stride), last]


def cover_with_tiles(image_size: tuple[int, int], tile_size: tuple[int, int], overlap: float) -> list[Tile]:
    """The tiles that cover an image, row by row."""
    tops = tile_starts(image_size[0], tile_size[0], overlap)
    lefts = tile_starts(image_size[1], tile_size[1], overlap)
    return [Tile(top, left, *tile_size) for top in tops for left in lefts]


def _taper(length: int, device: torch.device) -> Tensor:
    return torch.linspace(0, torch.pi, length + 2, device=device)[1:-1].sin() ** 2


def blended_bands(
    run: Callable[[Tensor], Tensor], image: Tensor, tile_size: tuple[int, int], overlap: float, scale: int = 1
) -> Iterator[Tensor]:
    """A dense output for (channels, height, width), as bands of rows from the top. Only one band is held at a time.

    `run` maps (tiles, channels, height, width) to (tiles, outputs, scale * height, scale * width).
    Where tiles overlap, each counts for less towards its edge, so that no seam shows.
    """
    height, width = image.shape[-2:]
    tile_height, tile_width = tile_size
    tops = tile_starts(height, tile_height, overlap)
    lefts = tile_starts(width, tile_width, overlap)
    tiles_per_pass = max(1, _PIXELS_PER_PASS // (tile_height * tile_width))
    taper = _taper(tile_height * scale, image.device)[:, None] * _taper(tile_width * scale, image.device)
    band_shape = (tile_height * scale, max(width, tile_width) * scale)
    weights = torch.zeros(band_shape, device=image.device)
    sums = None  # (outputs, *band_shape), once the number of outputs is known

    for top, next_top in zip(tops, [*tops[1:], height], strict=True):
        for first in range(0, len(lefts), tiles_per_pass):
            some_lefts = lefts[first : first + tiles_per_pass]
            outputs = run(torch.stack([Tile(top, left, *tile_size).cut(image) for left in some_lefts]))
            if sums is None:
                sums = torch.zeros(outputs.shape[1], *band_shape, device=image.device)
            for left, output in zip(some_lefts, outputs, strict=True):
                columns = slice(left * scale, (left + tile_width) * scale)
                sums[..., columns] += output * taper
                weights[..., columns] += taper
        assert sums is not None
        num_done = (next_top - top) * scale  # rows that no later tile reaches
        done = sums[:, :num_done, : width * scale] / weights[:num_done, : width * scale]
        yield done.to(outputs.dtype)
        sums = F.pad(sums[:, num_done:], (0, 0, 0, num_done))
        weights = F.pad(weights[num_done:], (0, 0, 0, num_done))
