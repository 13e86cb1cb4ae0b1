"""iGPT's config and presets."""

from math import prod
from typing import Any

from transformers.activations import ACT2FN

from .base_config import VisionConfig, height_and_width
from .errors import InputError
from .igpt_checkpoints import import_rules, translate_config

CAUSAL = "causal"
MASKED = "masked"
RASTER = "raster"
WAVEFRONT = "wavefront"
MAX_PIXELS = 128 * 128
_WAVE = {"pixel_order": WAVEFRONT, "neighbour_embeddings": True, "rotary_base": 100.0}
_WINDOWS = {"pixel_order": WAVEFRONT, "rotary_base": 100.0, "attention_window": 8}


def _size(width: int, depth: int, heads: int, **others: Any) -> dict[str, Any]:
    return {"hidden_size": width, "num_hidden_layers": depth, "num_attention_heads": heads, **others}


class IGPTConfig(VisionConfig):
    """A transformer over pixels. The defaults are iGPT-S; docs/igpt.md explains each field."""

    _auto_class = "AutoConfig"
    model_type = "igpt"
    foreign_types = ("imagegpt",)
    stock_type = "imagegpt"
    head_fields = {
        "AutoModelForCausalLM": ("class_conditional", "class_dropout"),
        "AutoModelForMaskedImageModeling": ("mask_ratio",),
        "AutoModelForImageClassification": ("classifier_bias", "generative_loss_weight", "mask_ratio"),
    }
    keys_to_ignore_at_inference = ["cache"]
    presets = {
        "igpt-nano": _size(64, 4, 2, image_size=16, num_colors=32),
        "igpt-tiny": _size(256, 8, 4),
        "igpt-small": _size(512, 24, 8),
        "igpt-medium": _size(1024, 36, 8),
        "igpt-large": _size(1536, 48, 16),
        "igpt-wave-nano": _size(64, 4, 2, image_size=16, num_colors=32, **_WAVE),
        "igpt-wave-tiny": _size(256, 8, 4, **_WAVE),
        "igpt-wave-small": _size(512, 24, 8, **_WAVE),
        "igpt-color-nano": _size(96, 1, 2, intermediate_size=192, full_color=True, num_stem_layers=2, **_WINDOWS),
        "igpt-color-tiny": _size(128, 2, 2, intermediate_size=384, full_color=True, num_stem_layers=4, **_WINDOWS),
    }

    hidden_size: int = 512
    num_hidden_layers: int = 24
    num_attention_heads: int = 8
    intermediate_size: int | None = None
    hidden_act: str = "quick_gelu"  # x * sigmoid(1.702 x)
    layer_norm_eps: float = 1e-5
    bias: bool = False
    hidden_dropout_prob: float = 0.0
    attention_probs_dropout_prob: float = 0.0

    image_size: int | list[int] = 32
    num_colors: int = 512

    full_color: bool = False  # a distribution over all 8-bit colours, in place of a palette
    color_channels: int = 3  # this field and the next two are for full colour alone
    num_mixture_components: int = 5
    num_stem_layers: int = 2

    pixel_order: str = RASTER
    neighbour_embeddings: bool = False  # the wavefront order has them anyway
    rotary_base: float | None = None
    attention_window: int | None = None  # the side of the squares that attention stays within

    objective: str | None = None  # the first generative head sets it; a backbone without one attends causally
    mask_ratio: float = 0.15
    class_conditional: bool = False
    class_dropout: float = 0.1

    pooling_grid: int = 1
    classifier_bias: bool = False
    generative_loss_weight: float = 0.0

    def __post_init__(self, **kwargs: Any) -> None:
        self._check_blocks()
        self._require_at_least(1, "num_colors", "pooling_grid")
        self._require_fraction("hidden_dropout_prob", "attention_probs_dropout_prob", "class_dropout")
        self._require_choice("hidden_act", ACT2FN)
        self._require_choice("objective", (CAUSAL, MASKED, None))
        self._require_choice("pixel_order", (RASTER, WAVEFRONT))
        self._check_rotary()
        self._check_color_fields()
        if self.attention_window is not None:
            self._require_at_least(1, "attention_window")
            if not self.reads_neighbours:
                raise InputError("attention_window needs neighbour_embeddings, the wavefront order or full_color")
        if not 0 < self.mask_ratio <= 1:
            raise InputError(f"mask_ratio={self.mask_ratio} must be over 0 and at most 1")
        if self.generative_loss_weight < 0:
            raise InputError(f"generative_loss_weight={self.generative_loss_weight} must not be negative")
        if self.num_pixels > MAX_PIXELS:
            raise InputError(f"image_size={self.image_size} makes {self.num_pixels} tokens; the limit is {MAX_PIXELS}")
        super().__post_init__(**kwargs)

    def _check_color_fields(self) -> None:
        self._require_choice("color_channels", (1, 3, 4))
        self._require_at_least(1, "num_mixture_components")
        self._require_at_least(0, "num_stem_layers")
        if self.full_color and self.objective == MASKED:
            raise InputError("full_color works with the causal objective only, which is the next-pixel task")

    @property
    def probe_fields(self) -> dict[str, Any]:
        return {"classifier_bias": True, "generative_loss_weight": 0.0, "class_conditional": False}

    @property
    def num_pixels(self) -> int:
        return prod(height_and_width(self.image_size))

    @property
    def reads_neighbours(self) -> bool:
        return self.neighbour_embeddings or self.pixel_order == WAVEFRONT or self.full_color

    @property
    def fields_beyond_stock(self) -> list[str]:
        """The fields whose values make the network differ from the paper's, which is transformers' ImageGPT."""
        return self._changed_fields("full_color", "pixel_order", "neighbour_embeddings", "rotary_base")

    @property
    def is_original(self) -> bool:
        """Whether this is the paper's network: raster order, learned positions, and no neighbour embeddings."""
        return not self.fields_beyond_stock

    @property
    def start_token_id(self) -> int:
        return self.vocab_size

    @property
    def vocab_size(self) -> int:
        """How many ids a pixel can have."""
        return 256**self.color_channels if self.full_color else self.num_colors

    @classmethod
    def model_classes(cls) -> tuple[Any, ...]:
        from .igpt import IGPTModel
        from .igpt_heads import IGPTForCausalImageModeling, IGPTForImageClassification, IGPTForMaskedImageModeling

        return (IGPTModel, IGPTForCausalImageModeling, IGPTForImageClassification, IGPTForMaskedImageModeling)

    @classmethod
    def translate(cls, foreign: dict[str, Any]) -> dict[str, Any]:
        return translate_config(foreign)

    @classmethod
    def import_rules(cls) -> list[Any]:
        return import_rules()
