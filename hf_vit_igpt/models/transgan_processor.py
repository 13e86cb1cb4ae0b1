"""Pictures to squares from -1 to 1, and generated ones back."""

from collections.abc import Iterable
from typing import Any, Self

from .vit_processor import PatchViTImageProcessor


class TransGANImageProcessor(PatchViTImageProcessor):
    _auto_class = "AutoImageProcessor"

    @classmethod
    def for_new_model(cls, config: Any, images: Iterable[Any], seed: int) -> Self:
        # A crop, since the generator would learn to draw squeezed pictures.
        size = {"shortest_edge": config.side}
        return cls(size, do_center_crop=True, crop_size=config.side, num_channels=config.num_channels)
