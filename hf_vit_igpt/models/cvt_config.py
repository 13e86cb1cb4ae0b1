"""CvT's config and presets, and how transformers' CvT checkpoints map onto ours."""

from typing import Any

from transformers import AutoConfig
from transformers.activations import ACT2FN
from transformers.core_model_loading import WeightRenaming

from .base_config import MAX_PATCHES, VisionConfig, height_and_width, require_foreign
from .errors import InputError

_PARTS = ("query", "key", "value")
# Applied in order. transformers' first stage holds the convolution that ours keeps apart, as `embeddings`.
_RENAMINGS = (
    (r"encoder\.stages\.0\.embedding\.convolution_embeddings\.projection\.", "embeddings.patchify."),
    (r"encoder\.stages\.", "stages."),
    (r"embedding\.convolution_embeddings\.projection\.", "patchify."),
    (r"embedding\.convolution_embeddings\.normalization\.", "norm."),
    (r"cls_token", "class_token"),
    (r"layers\.", "blocks."),
    *((rf"attention\.convolution_projection_{part}\.convolution_projection\.", f"{part}_filter.") for part in _PARTS),
    *((rf"attention\.projection_{part}\.", f"{part}.") for part in _PARTS),
    (r"attention\.output\.dense\.", "attention.out."),
    (r"intermediate\.dense\.", "mlp.fc1."),
    (r"output\.dense\.", "mlp.fc2."),
    (r"layernorm_before\.", "norm1."),
    (r"layernorm_after\.", "norm2."),
    (r"^layernorm\.", "head_norm."),
)


class StagedCvTConfig(VisionConfig):
    """A convolutional vision transformer. The defaults are CvT-13; docs/cvt-and-tnt.md explains each field."""

    _auto_class = "AutoConfig"
    model_type = "staged_cvt"
    foreign_types = ("cvt",)
    stock_type = "cvt"
    presets = {
        "cvt-nano": {
            "hidden_sizes": (32, 64, 128),
            "depths": (1, 1, 2),
            "stage_heads": (1, 2, 4),
            "intermediate_sizes": (64, 128, 256),
            "patch_sizes": (5, 3, 3),
            "patch_strides": (2, 2, 2),
            "image_size": 32,
            "drop_path_rate": 0.0,
        },
        "cvt-13": {},
        "cvt-21": {"depths": (1, 4, 16)},
        "cvt-w24": {
            "hidden_sizes": (192, 768, 1024),
            "depths": (2, 2, 20),
            "stage_heads": (3, 12, 16),
            "image_size": 384,
            "drop_path_rate": 0.3,
        },
    }

    hidden_sizes: list[int] | tuple[int, ...] = (64, 192, 384)
    depths: list[int] | tuple[int, ...] = (1, 2, 10)
    stage_heads: list[int] | tuple[int, ...] = (1, 3, 6)
    intermediate_sizes: list[int] | tuple[int, ...] | None = None
    patch_sizes: list[int] | tuple[int, ...] = (7, 3, 3)
    patch_strides: list[int] | tuple[int, ...] = (4, 2, 2)
    patch_paddings: list[int] | tuple[int, ...] = (2, 1, 1)
    key_strides: list[int] | tuple[int, ...] | None = None
    hidden_act: str = "gelu"
    layer_norm_eps: float = 1e-5
    qkv_bias: bool = True
    pooling: str = "cls"

    image_size: int | list[int] = 224
    num_channels: int = 3

    hidden_dropout_prob: float = 0.0
    attention_probs_dropout_prob: float = 0.0
    drop_path_rate: float = 0.1

    def __post_init__(self, **kwargs: Any) -> None:
        self.intermediate_sizes = self.intermediate_sizes or [4 * width for width in self.hidden_sizes]
        self.key_strides = self.key_strides or [2] * len(self.hidden_sizes)
        self._require_per_stage(1, "hidden_sizes", "stage_heads", "intermediate_sizes", "key_strides", "depths")
        self._require_per_stage(1, "hidden_sizes", "patch_sizes", "patch_strides")
        self._require_per_stage(0, "hidden_sizes", "patch_paddings")
        if any(width % heads for width, heads in zip(self.hidden_sizes, self.stage_heads, strict=True)):
            raise InputError(f"hidden_sizes={self.hidden_sizes} cannot be split into stage_heads={self.stage_heads}")
        self._require_at_least(1, "num_channels")
        self._require_fraction("hidden_dropout_prob", "attention_probs_dropout_prob", "drop_path_rate")
        self._require_choice("hidden_act", ACT2FN)
        self._require_choice("pooling", ("cls", "mean"))
        self.check_size(*height_and_width(self.image_size))
        super().__post_init__(**kwargs)

    def check_size(self, height: int, width: int) -> None:
        if (height // self.patch_strides[0]) * (width // self.patch_strides[0]) > MAX_PATCHES:
            raise InputError(f"an image of {height}x{width} pixels makes more than the limit of {MAX_PATCHES} patches")

    @property
    def hidden_size(self) -> int:
        return self.hidden_sizes[-1]

    @classmethod
    def model_classes(cls) -> tuple[Any, ...]:
        from .cvt import StagedCvTForImageClassification, StagedCvTModel

        return (StagedCvTForImageClassification, StagedCvTModel)

    @classmethod
    def fields_for_data(cls, preset: str, image_size: tuple[int, int] | None, num_channels: int) -> dict[str, Any]:
        if preset == "cvt-nano" and image_size is not None and max(image_size) <= 64:
            return {"num_channels": num_channels, "image_size": image_size}
        return {"num_channels": num_channels}

    @classmethod
    def translate(cls, foreign: dict[str, Any]) -> dict[str, Any]:
        require_foreign(
            foreign, "StagedCvT", qkv_projection_method="dw_bn", kernel_qkv=3, padding_kv=1, padding_q=1, stride_q=1
        )
        stock = AutoConfig.for_model(**foreign)  # fills in the defaults that older files leave out
        num_stages = len(stock.depth)
        if any(stock.cls_token[: num_stages - 1]) or len(set(stock.qkv_bias[:num_stages])) > 1:
            raise InputError("StagedCvT has a class token in its last stage alone, and one qkv_bias for all stages")
        names = {
            "hidden_sizes": "embed_dim",
            "depths": "depth",
            "stage_heads": "num_heads",
            "patch_sizes": "patch_sizes",
            "patch_strides": "patch_stride",
            "patch_paddings": "patch_padding",
            "key_strides": "stride_kv",
        }
        is_classifier = "CvtForImageClassification" in (stock.architectures or [])
        return {
            **{ours: getattr(stock, theirs)[:num_stages] for ours, theirs in names.items()},
            "intermediate_sizes": [int(stock.embed_dim[stage] * stock.mlp_ratio[stage]) for stage in range(num_stages)],
            "qkv_bias": stock.qkv_bias[0],
            "pooling": "cls" if stock.cls_token[num_stages - 1] else "mean",
            "image_size": foreign.get("image_size", 224),
            "num_channels": stock.num_channels,
            "hidden_dropout_prob": stock.drop_rate[-1],
            "attention_probs_dropout_prob": stock.attention_drop_rate[-1],
            "drop_path_rate": stock.drop_path_rate[-1],
            "architectures": ["StagedCvTForImageClassification" if is_classifier else "StagedCvTModel"],
        }

    @classmethod
    def import_rules(cls) -> list[Any]:
        return [WeightRenaming(source, target) for source, target in _RENAMINGS]
