"""TransReID's config and presets."""

from typing import Any

from torch import Tensor

from .base_config import check_num_patches
from .errors import InputError
from .vit_config import PatchViTConfig, ViTLayersConfig
from .vit_sources import SOURCES, translate_config

_PEOPLE = {"image_size": [256, 128], "patch_stride": 12, "drop_path_rate": 0.1}


class TransReIDConfig(ViTLayersConfig):
    """A ViT that tells individuals apart. docs/reid.md explains the fields that the ViT lacks."""

    _auto_class = "AutoConfig"
    model_type = "trans_reid"
    foreign_types = (PatchViTConfig.model_type, *SOURCES)
    stock_type = "vit"
    presets = {
        "transreid-nano": PatchViTConfig.presets["vit-nano"] | {"image_size": 64, "patch_size": 8, "patch_stride": 7},
        "transreid-small": PatchViTConfig.presets["vit-small"] | _PEOPLE,
        "transreid-base": PatchViTConfig.presets["vit-base"] | _PEOPLE,
    }

    patch_stride: int | None = None
    cameras: list[str] | tuple[str, ...] = ()
    views: list[str] | tuple[str, ...] = ()
    side_weight: float = 3.0
    num_jigsaw_groups: int = 4
    jigsaw_shift: int = 5
    images_per_identity: int = 4

    def __post_init__(self, **kwargs: Any) -> None:
        self._require_at_least(1, "num_hidden_layers", "jigsaw_shift", "patch_size")
        self._require_at_least(0, "num_jigsaw_groups")
        self._require_at_least(2, "images_per_identity")
        if self.patch_stride is not None and not 1 <= self.patch_stride <= self.patch_size:
            raise InputError(f"patch_stride={self.patch_stride} must be from 1 to patch_size={self.patch_size}")
        super().__post_init__(**kwargs)

    def patch_grid(self, height: int, width: int) -> tuple[int, int]:
        """Patches may overlap, and pixels past the last whole one are not read."""
        stride = self.patch_stride or self.patch_size
        rows = (height - self.patch_size) // stride + 1
        columns = (width - self.patch_size) // stride + 1
        if min(rows, columns) < 1 or rows * columns < self.num_jigsaw_groups:
            raise InputError(f"an image of {height}x{width} pixels has too few patches of {self.patch_size} pixels")
        check_num_patches(rows * columns, height, width)
        return rows, columns

    def resize_to_patches(self, image: Tensor) -> Tensor:
        return image

    @classmethod
    def model_classes(cls) -> tuple[Any, ...]:
        from .transreid import TransReIDForReidentification, TransReIDModel

        return (TransReIDForReidentification, TransReIDModel)

    @classmethod
    def fields_for_data(cls, preset: str, image_size: tuple[int, int] | None, num_channels: int) -> dict[str, Any]:
        return {"num_channels": num_channels}

    @classmethod
    def translate(cls, foreign: dict[str, Any]) -> dict[str, Any]:
        vit = foreign if foreign["model_type"] == PatchViTConfig.model_type else translate_config(foreign)
        shared = [field.name for field in ViTLayersConfig.own_fields()]
        return {name: vit[name] for name in shared if name in vit}
