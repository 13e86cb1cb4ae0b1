"""The ViT's config and presets."""

import re
from math import ceil, gcd
from typing import Any

from transformers.activations import ACT2FN

from .base_config import PatchGrid, VisionConfig, height_and_width
from .errors import InputError
from .vit_checkpoints import import_rules
from .vit_sources import SOURCES, translate_config

POOLINGS = ("cls", "mean", "cls_mean", "attention", "map", "distilled")
SEGMENTATION_HEADS = ("linear", "conv", "unet")
DETECTION_TILES = ("auto", "always", "never")
_NUM_DENSE_LAYERS = 4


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
        return int(self.class_token) + self.num_register_tokens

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
    stock_type = "vit"
    presets = {
        "vit-nano": _size(96, 4, 4, image_size=32, patch_size=4),
        "vit-tiny": _size(192, 12, 3),
        "vit-small": _size(384, 12, 6),
        "vit-base": _size(768, 12, 12),
        "vit-large": _size(1024, 24, 16),
        "vit-huge": _size(1280, 32, 16, patch_size=14),
    }
    head_fields = {
        "AutoModelForSemanticSegmentation": (
            "segmentation_head",
            "segmentation_dropout",
            "tile_overlap",
            "dice_loss_weight",
            "semantic_loss_ignore_index",
            "mask_values",
        ),
        "AutoModelForObjectDetection": ("tile_overlap", "detection_tiles", "detection_dropout", "box_jitter"),
        "AutoModelForMaskedImageModeling": (
            "mask_ratio",
            "norm_pix_loss",
            "decoder_num_hidden_layers",
            "decoder_hidden_size",
            "decoder_num_attention_heads",
            "decoder_intermediate_size",
        ),
        "AutoBackbone": ("out_indices", "apply_layernorm", "reshape_hidden_states"),
    }

    patch_dropout: float = 0.0

    pooling: str = "cls"
    norm_after_pooling: bool = False
    norm_class_token_only: bool = False
    segmentation_head: str = "conv"
    tile_overlap: float = 0.125  # the `unet` head and the detector read a larger image in tiles of `image_size`
    dice_loss_weight: float = 1.0
    semantic_loss_ignore_index: int = 255
    mask_values: list[str] | None = None  # what stands for each class in the data's masks, if not its id
    segmentation_dropout: float = 0.1  # of the channels of the tokens that the `unet` head reads

    detection_tiles: str = "auto"
    detection_dropout: float = 0.1
    box_jitter: float = 0.05

    out_indices: list[int] | tuple[int, ...] | None = None  # the layers that a backbone returns; None is the last
    apply_layernorm: bool = True
    reshape_hidden_states: bool = True

    mask_ratio: float = 0.75
    norm_pix_loss: bool = False
    decoder_num_hidden_layers: int = 2
    decoder_hidden_size: int | None = None
    decoder_num_attention_heads: int | None = None
    decoder_intermediate_size: int | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        self._require_fraction("patch_dropout", "tile_overlap", "detection_dropout", "box_jitter")
        self._require_fraction("segmentation_dropout")
        self._require_choice("detection_tiles", DETECTION_TILES)
        self._require_choice("pooling", POOLINGS)
        lacks_class_token = self.num_pooled_tokens > 0 and not self.class_token
        if lacks_class_token or self.num_pooled_tokens > self.num_prefix_tokens:
            raise InputError(f"pooling={self.pooling!r} reads a token that this model lacks; use mean")
        if not 0 < self.mask_ratio < 1:
            raise InputError(f"mask_ratio={self.mask_ratio} must be over 0 and under 1")
        self._require_choice("segmentation_head", SEGMENTATION_HEADS)
        mask_values = [str(value) for value in self.mask_values or ()]
        are_numbers = all(re.fullmatch(r"\d+(-\d+)?|unused", value) for value in mask_values)
        are_colors = all(re.fullmatch(r"#[0-9a-fA-F]{6}", value) for value in mask_values)
        if not (are_numbers or are_colors):
            raise InputError(
                f"mask_values={self.mask_values} must be values such as 85 or 128-255, or colours such as #804080"
            )
        if self.dice_loss_weight < 0:
            raise InputError(f"dice_loss_weight={self.dice_loss_weight} must not be negative")
        super().__post_init__(**kwargs)

    @property
    def dense_layers(self) -> tuple[int, ...]:
        """The evenly spaced layers whose tokens a dense head, such as `unet`, reads."""
        depth = self.num_hidden_layers
        layers = {ceil(depth * number / _NUM_DENSE_LAYERS) for number in range(1, _NUM_DENSE_LAYERS + 1)}
        return tuple(sorted(layers))

    @property
    def tile_size(self) -> tuple[int, int]:
        """The height and width of the whole patches in `image_size`."""
        rows, columns = self.patch_grid(*height_and_width(self.image_size))
        return rows * self.patch_size, columns * self.patch_size

    @property
    def stage_names(self) -> list[str]:
        """The layers that `out_features` and `out_indices` choose among, named as in transformers' backbones."""
        return ["stem"] + [f"stage{number}" for number in range(1, self.num_hidden_layers + 1)]

    @property
    def out_features(self) -> list[str]:
        return [self.stage_names[index] for index in self.out_indices or [-1]]

    @out_features.setter
    def out_features(self, names: list[str] | None) -> None:
        if names is None:
            return
        if not set(names) <= set(self.stage_names):
            raise InputError(f"out_features={names} must be among {', '.join(self.stage_names)}")
        self.out_indices = [self.stage_names.index(name) for name in names]

    def verify_out_features_out_indices(self) -> None:
        """transformers' backbones call this by name."""
        depth = self.num_hidden_layers
        if not all(-depth - 1 <= index <= depth for index in self.out_indices or ()):
            raise InputError(f"out_indices={self.out_indices} must name layers from 0 to {depth}")

    @property
    def encoder_stride(self) -> int:
        """transformers' masked image modelling example reads and sets this. Our decoder predicts whole patches."""
        return self.patch_size

    @encoder_stride.setter
    def encoder_stride(self, stride: int) -> None:
        if stride != self.patch_size:
            raise InputError(f"encoder_stride={stride} must equal patch_size={self.patch_size}")

    @property
    def num_pooled_tokens(self) -> int:
        """How many of the tokens before the patches the pooling reads."""
        return {"cls": 1, "cls_mean": 1, "distilled": 2}.get(self.pooling, 0)

    @property
    def pools_patches(self) -> bool:
        return self.pooling not in ("cls", "distilled")

    @property
    def probe_fields(self) -> dict[str, Any]:
        if self.class_token:
            return {"pooling": "cls_mean"}
        return {"pooling": "map" if self.pooling == "map" else "mean"}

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
        from .vit_backbone import PatchViTBackbone
        from .vit_classification import PatchViTForImageClassification
        from .vit_detection import PatchViTForObjectDetection
        from .vit_masked import PatchViTForMaskedImageModeling
        from .vit_segmentation import PatchViTForSemanticSegmentation

        return (
            PatchViTModel,
            PatchViTBackbone,
            PatchViTForImageClassification,
            PatchViTForMaskedImageModeling,
            PatchViTForObjectDetection,
            PatchViTForSemanticSegmentation,
        )

    @classmethod
    def fields_for_data(cls, preset: str, image_size: tuple[int, int] | None, num_channels: int) -> dict[str, Any]:
        fields: dict[str, Any] = {"num_channels": num_channels}
        if preset == "vit-nano" and image_size and max(image_size) <= 64:
            # Small images keep their own size, cut into at most 8 patches a side.
            patches = [side for side in range(2, 9) if gcd(*image_size) % side == 0 and max(image_size) <= 8 * side]
            if patches:
                fields.update(image_size=list(image_size), patch_size=patches[0])
        return fields

    @classmethod
    def translate(cls, foreign: dict[str, Any]) -> dict[str, Any]:
        return translate_config(foreign)
