"""Images to values from 0 to 1 at their own size, and restored ones back."""

from collections.abc import Iterable
from typing import Any, Self

from .base_config import VisionConfig
from .vit_processor import PatchViTImageProcessor


class IPTImageProcessor(PatchViTImageProcessor):
    _auto_class = "AutoImageProcessor"
    _fixed_arguments = PatchViTImageProcessor._fixed_arguments | {
        "do_resize": (False,),
        "do_normalize": (False,),
        "do_pad": (False,),  # transformers' restoration processor pads each image to a multiple of its window
    }

    def __init__(self, num_channels: int = 3, **kwargs: Any) -> None:
        self._check_fixed_arguments(kwargs)
        kwargs.update(do_resize=False, do_normalize=False)
        super().__init__(num_channels=num_channels, **kwargs)

    @classmethod
    def for_new_model(cls, config: VisionConfig, images: Iterable[Any], seed: int) -> Self:
        return cls(config.num_channels)

    def for_fine_tuning(self, overrides: dict[str, Any]) -> tuple[Self, dict[str, Any]]:
        return self, {}
