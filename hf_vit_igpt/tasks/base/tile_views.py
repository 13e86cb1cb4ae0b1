"""The views that the dense tasks cache: the tiles of an image, as they are or flipped."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import product

import torch
from torch import Tensor

from ...data.augmentation import Augmentation
from ...data.objects import upright_size
from ...models.base_processor import VisionImageProcessor
from ...models.tiles import Tile

Flips = tuple[int, ...]  # the axes to reverse: -1 mirrors, and -2 turns upside down


def _flip_probabilities(settings: Augmentation) -> dict[int, float]:
    probabilities = {-1: settings.horizontal_flip, -2: settings.vertical_flip}
    return {axis: probability for axis, probability in probabilities.items() if probability}


def possible_flips(settings: Augmentation) -> list[Flips]:
    choices = [[(), (axis,)] for axis in _flip_probabilities(settings)]
    return [sum(axes, ()) for axes in product(*choices)]


def draw_flips(settings: Augmentation) -> Flips:
    return tuple(axis for axis, probability in _flip_probabilities(settings).items() if torch.rand(()) < probability)


def image_size_of(image: object, processor: VisionImageProcessor) -> tuple[int, int]:
    """Height and width, from the file's header where there is one."""
    width, height = upright_size(image) or processor.read(image).shape[:0:-1]
    return height, width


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
