"""Images to squares from -1 to 1, and generated ones back."""

from collections.abc import Iterable
from typing import Any, Self

from .base_config import VisionConfig
from .vit_processor import PatchViTImageProcessor


class TransGANImageProcessor(PatchViTImageProcessor):
    _auto_class = "AutoImageProcessor"

    @classmethod
    def for_new_model(cls, config: VisionConfig, images: Iterable[Any], seed: int) -> Self:
        # Crop the centre, because a generator that sees squeezed images learns to make them.
        size = {"shortest_edge": config.side}
        return cls(size, do_center_crop=True, crop_size=config.side, num_channels=config.num_channels)

    def for_fine_tuning(self, overrides: dict[str, Any]) -> tuple[Self, dict[str, Any]]:
        # A trained GAN has one size, so an `image_size` can only repeat it, and must not turn the crop off.
        others = {name: value for name, value in overrides.items() if name != "image_size"}
        processor, _ = super().for_fine_tuning(others)
        return processor, {}
