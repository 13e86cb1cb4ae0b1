"""TNT's config and presets."""

from math import ceil, gcd
from typing import Any

from transformers.activations import ACT2FN

from .base_config import PatchGrid, VisionConfig, height_and_width
from .errors import InputError


def _size(width: int, heads: int, inner_width: int, inner_heads: int, **others: Any) -> dict[str, Any]:
    inner = {"inner_hidden_size": inner_width, "num_inner_heads": inner_heads}
    return {"hidden_size": width, "num_attention_heads": heads, **inner, **others}


class TNTConfig(PatchGrid, VisionConfig):
    """A transformer in a transformer. The defaults are TNT-S; docs/cvt-and-tnt.md explains each field."""

    _auto_class = "AutoConfig"
    model_type = "tnt"
    presets = {
        "tnt-nano": _size(112, 4, 24, 2, num_hidden_layers=3, intermediate_size=280, image_size=32, patch_size=8),
        "tnt-tiny": _size(192, 3, 12, 2),
        "tnt-small": _size(384, 6, 24, 4),
        "tnt-base": _size(640, 10, 40, 4),
    }

    hidden_size: int = 384
    num_hidden_layers: int = 12
    num_attention_heads: int = 6
    intermediate_size: int | None = None
    inner_hidden_size: int = 24
    num_inner_heads: int = 4
    hidden_act: str = "gelu"
    layer_norm_eps: float = 1e-5
    qkv_bias: bool = False
    pooling: str = "cls"
    legacy_layout: bool = False

    image_size: int | list[int] = 224
    patch_size: int = 16
    word_stride: int = 4
    num_channels: int = 3
    antialias_positions: bool = True

    hidden_dropout_prob: float = 0.0
    attention_probs_dropout_prob: float = 0.0
    drop_path_rate: float = 0.0

    def __post_init__(self, **kwargs: Any) -> None:
        self._check_blocks()
        self._require_at_least(1, "num_hidden_layers", "inner_hidden_size", "num_inner_heads")
        self._require_at_least(1, "patch_size", "word_stride", "num_channels")
        if self.inner_hidden_size % self.num_inner_heads:
            raise InputError(
                f"inner_hidden_size={self.inner_hidden_size} cannot be split into {self.num_inner_heads} heads"
            )
        if self.legacy_layout and self.patch_size % self.word_stride:
            raise InputError("legacy_layout needs a word_stride that divides patch_size")
        self._require_fraction("hidden_dropout_prob", "attention_probs_dropout_prob", "drop_path_rate")
        self._require_choice("hidden_act", ACT2FN)
        self._require_choice("pooling", ("cls", "mean"))
        self.patch_grid(*height_and_width(self.image_size))
        super().__post_init__(**kwargs)

    @property
    def words_per_side(self) -> int:
        return ceil(self.patch_size / self.word_stride)

    @classmethod
    def model_classes(cls) -> tuple[Any, ...]:
        from .tnt import TNTForImageClassification, TNTModel

        return (TNTForImageClassification, TNTModel)

    @classmethod
    def fields_for_data(cls, preset: str, image_size: tuple[int, int] | None, num_channels: int) -> dict[str, Any]:
        fields: dict[str, Any] = {"num_channels": num_channels}
        if preset == "tnt-nano" and image_size and max(image_size) <= 64:
            # Small images keep their own size, cut into at most 4 patches a side.
            patches = [side for side in range(4, 17) if gcd(*image_size) % side == 0 and max(image_size) <= 4 * side]
            if patches:
                fields.update(image_size=image_size, patch_size=patches[0], word_stride=min(4, ceil(patches[0] / 2)))
        return fields
