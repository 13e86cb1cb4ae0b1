"""The ViT's config and presets."""

import re
from math import gcd
from typing import Any

from transformers.activations import ACT2FN

from .base_config import PatchGrid, VisionConfig, height_and_width
from .errors import InputError
from .vit_checkpoints import import_rules
from .vit_sources import SOURCES, translate_config

POOLINGS = ("cls", "mean", "cls_mean", "attention", "map", "distilled")
SEGMENTATION_HEADS = ("linear", "conv")


def _size(width: int, depth: int, heads: int, **others: Any) -> dict[str, Any]:
    return {"hidden_size": width, "num_hidden_layers": depth, "num_attention_heads": heads, **others}


class ViTLayersConfig(PatchGrid, VisionConfig):
    """The ViT's embeddings and blocks, which TransReID has too."""

    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int | None = None
    hidden_act: str = "gelu"
    layer_norm_eps: float = 1e-6
    qkv_bias: bool = True
    layer_scale: float | None = None
    gated_mlp: bool = False
    qk_norm: bool = False

    image_size: int | list[int] = 224
    patch_size: int = 16
    num_channels: int = 3
    num_register_tokens: int = 0
    class_token: bool = True
    patch_bias: bool = True
    embedding_norm: bool = False
    drop_partial_patches: bool = False
    rotary_base: float | None = None
    position_interpolation: str = "bicubic"
    antialias_positions: bool = False

    hidden_dropout_prob: float = 0.0
    attention_probs_dropout_prob: float = 0.0
    drop_path_rate: float = 0.0

    def __post_init__(self, **kwargs: Any) -> None:
        self._check_blocks()
        self._require_at_least(1, "patch_size", "num_channels")
        self._require_at_least(0, "num_register_tokens")
        self._require_fraction("hidden_dropout_prob", "attention_probs_dropout_prob", "drop_path_rate")
        self._require_choice("hidden_act", ACT2FN)
        self._require_choice("position_interpolation", ("bicubic", "bilinear"))
        self._check_rotary()
        self.patch_grid(*height_and_width(self.image_size))
        super().__post_init__(**kwargs)

    @property
    def num_prefix_tokens(self) -> int:
        return self.class_token + self.num_register_tokens

    @property
    def _has_whole_patches(self) -> bool:
        return not self.drop_partial_patches

    @classmethod
    def import_rules(cls) -> list[Any]:
        return import_rules()


class PatchViTConfig(ViTLayersConfig):
    """A vision transformer. The defaults are ViT-B/16; docs/vit.md explains each field."""

    _auto_class = "AutoConfig"
    model_type = "patch_vit"
    foreign_types = tuple(SOURCES)
    presets = {
        "vit-nano": _size(96, 4, 4, image_size=32, patch_size=4),
        "vit-tiny": _size(192, 12, 3),
        "vit-small": _size(384, 12, 6),
        "vit-base": _size(768, 12, 12),
        "vit-large": _size(1024, 24, 16),
        "vit-huge": _size(1280, 32, 16, patch_size=14),
    }

    patch_dropout: float = 0.0

    pooling: str = "cls"
    norm_after_pooling: bool = False
    norm_class_token_only: bool = False
    segmentation_head: str = "conv"
    dice_loss_weight: float = 1.0
    semantic_loss_ignore_index: int = 255
    mask_values: list[str] | None = None  # what stands for each class in the data's masks, if not its id

    mask_ratio: float = 0.75
    norm_pix_loss: bool = False
    decoder_num_hidden_layers: int = 2
    decoder_hidden_size: int | None = None
    decoder_num_attention_heads: int | None = None
    decoder_intermediate_size: int | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        self._require_fraction("patch_dropout")
        self._require_choice("pooling", POOLINGS)
        if self.num_pooled_tokens > self.num_prefix_tokens or (self.num_pooled_tokens and not self.class_token):
            raise InputError(f"pooling={self.pooling!r} reads a token that this model lacks; use mean")
        if not 0 < self.mask_ratio < 1:
            raise InputError(f"mask_ratio={self.mask_ratio} must be over 0 and under 1")
        self._require_choice("segmentation_head", SEGMENTATION_HEADS)
        kinds = r"\d+(-\d+)?|unused", r"#[0-9a-fA-F]{6}"
        if not any(all(re.fullmatch(kind, str(value)) for value in self.mask_values or ()) for kind in kinds):
            raise InputError(
                f"mask_values={self.mask_values} must be values such as 85 or 128-255, or colours such as #804080"
            )
        if self.dice_loss_weight < 0:
            raise InputError(f"dice_loss_weight={self.dice_loss_weight} must not be negative")
        super().__post_init__(**kwargs)

    @property
    def num_pooled_tokens(self) -> int:
        """How many of the tokens before the patches the pooling reads."""
        return {"cls": 1, "cls_mean": 1, "distilled": 2}.get(self.pooling, 0)

    @property
    def pools_patches(self) -> bool:
        return self.pooling not in ("cls", "distilled")

    @property
    def probe_fields(self) -> dict[str, Any]:
        return {"pooling": "cls_mean" if self.class_token else "map" if self.pooling == "map" else "mean"}

    @property
    def fields_beyond_stock(self) -> list[str]:
        """The fields whose values neither transformers' ViT nor its DINOv2 can represent."""
        names = self._changed_fields(
            "gated_mlp",
            "qk_norm",
            "rotary_base",
            "class_token",
            "patch_bias",
            "embedding_norm",
            "position_interpolation",
            "drop_partial_patches",
            "norm_class_token_only",
        )
        if self.pooling in ("map", "distilled"):
            names.append("pooling")
        return names

    @classmethod
    def model_classes(cls) -> tuple[Any, ...]:
        from .vit import PatchViTModel
        from .vit_classification import PatchViTForImageClassification
        from .vit_masked import PatchViTForMaskedImageModeling
        from .vit_segmentation import PatchViTForSemanticSegmentation

        return (
            PatchViTModel,
            PatchViTForImageClassification,
            PatchViTForMaskedImageModeling,
            PatchViTForSemanticSegmentation,
        )

    @classmethod
    def fields_for_data(cls, preset: str, image_size: tuple[int, int] | None, num_channels: int) -> dict[str, Any]:
        suited: dict[str, Any] = {"num_channels": num_channels}
        if preset == "vit-nano" and image_size and max(image_size) <= 64:
            # Small images keep their own size, cut into at most 8 patches a side.
            patches = [side for side in range(2, 9) if gcd(*image_size) % side == 0 and max(image_size) <= 8 * side]
            if patches:
                suited.update(image_size=list(image_size), patch_size=patches[0])
        return suited

    @classmethod
    def translate(cls, foreign: dict[str, Any]) -> dict[str, Any]:
        return translate_config(foreign)
