"""Restoring an image of any size with a model that reads one tile."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

_PIXELS_PER_PASS = 16 * 48 * 48


def _starts(side: int, tile: int, stride: int) -> list[int]:
    return [*range(0, side - tile, stride), side - tile]  # the last lies flush with the edge


def restored_bands(
    restore: Callable[[Tensor], Tensor], image: Tensor, tile: int, overlap: float, scale: int
) -> Iterator[Tensor]:
    """The result for (channels, height, width), as bands of rows from the top. Only one band is held at a time.

    Where tiles overlap, each counts for less towards its edge, so that no seam shows.
    """
    height, width = image.shape[-2:]
    if min(height, width) < tile:
        image = F.pad(image, (0, max(0, tile - width), 0, max(0, tile - height)), mode="replicate")
    stride = max(1, round(tile * (1 - overlap)))
    tops = _starts(image.shape[-2], tile, stride)
    lefts = _starts(image.shape[-1], tile, stride)
    side = tile * scale  # of a restored tile
    ramp = torch.linspace(0, torch.pi, side + 2, device=image.device)[1:-1].sin() ** 2
    taper = ramp[:, None] * ramp
    # The last channel sums the weights.
    band = torch.zeros(len(image) + 1, side, image.shape[-1] * scale, device=image.device)
    per_pass = max(1, _PIXELS_PER_PASS // tile**2)
    for top, next_top in zip(tops, [*tops[1:], height], strict=True):
        for first in range(0, len(lefts), per_pass):
            chunk = lefts[first : first + per_pass]
            tiles = restore(torch.stack([image[:, top : top + tile, left : left + tile] for left in chunk]))
            for left, restored in zip(chunk, tiles, strict=True):
                band[..., left * scale : left * scale + side] += torch.cat([restored * taper, taper[None]])
        num_done = (next_top - top) * scale
        done = band[:, :num_done, : width * scale]
        yield (done[:-1] / done[-1]).to(tiles.dtype)
        band = F.pad(band[:, num_done:], (0, 0, 0, num_done))
