"""DETR's config and presets."""

from typing import Any

from transformers.activations import ACT2FN

from .base_config import VisionConfig, height_and_width
from .detr_checkpoints import import_rules, translate_config
from .errors import InputError


class QueryDETRConfig(VisionConfig):
    """A detection transformer. The defaults are DETR-R50; docs/detection.md explains each field."""

    _auto_class = "AutoConfig"
    model_type = "query_detr"
    foreign_types = ("detr",)
    stock_type = "detr"
    source_fields = ("resnet_weights",)
    presets = {
        "detr-nano": {
            "resnet_block": "basic",
            "resnet_stem_size": 32,
            "resnet_sizes": (32, 64, 128),
            "resnet_depths": (1, 1, 1),
            "num_frozen_stages": 0,
            "hidden_size": 96,
            "num_hidden_layers": 2,
            "num_decoder_layers": 3,
            "num_attention_heads": 4,
            "intermediate_size": 256,
            "num_queries": 30,
            "hidden_dropout_prob": 0.0,
            "image_size": 192,
        },
        "detr-resnet-50": {"resnet_weights": "microsoft/resnet-50"},
        "detr-resnet-101": {"resnet_weights": "microsoft/resnet-101", "resnet_depths": (3, 4, 23, 3)},
    }

    resnet_block: str = "bottleneck"
    resnet_stem_size: int = 64
    resnet_sizes: list[int] | tuple[int, ...] = (256, 512, 1024, 2048)
    resnet_depths: list[int] | tuple[int, ...] = (3, 4, 6, 3)
    resnet_weights: str | None = None
    num_frozen_stages: int = 2  # the stem counts as one

    hidden_size: int = 256
    num_hidden_layers: int = 6
    num_decoder_layers: int = 6
    num_attention_heads: int = 8
    intermediate_size: int | None = 2048
    hidden_act: str = "relu"
    num_queries: int = 100
    norm_between_layers: bool = False
    image_size: int | list[int] = 800

    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.0

    auxiliary_loss: bool = True
    class_cost: float = 1.0
    bbox_cost: float = 5.0
    giou_cost: float = 2.0
    bbox_loss_coefficient: float = 5.0
    giou_loss_coefficient: float = 2.0
    eos_coefficient: float = 0.1

    def __post_init__(self, **kwargs: Any) -> None:
        self._check_blocks()
        if self.hidden_size % 4:
            raise InputError(f"hidden_size={self.hidden_size} must be a multiple of 4, for the sine positions")
        self._require_at_least(1, "resnet_stem_size", "num_decoder_layers", "num_queries")
        self._require_at_least(0, "num_frozen_stages")
        self._require_per_stage(1, "resnet_sizes", "resnet_depths")
        self._require_fraction("hidden_dropout_prob", "attention_probs_dropout_prob")
        self._require_choice("resnet_block", ("basic", "bottleneck"))
        self._require_choice("hidden_act", ACT2FN)
        height_and_width(self.image_size)
        super().__post_init__(**kwargs)

    @classmethod
    def model_classes(cls) -> tuple[Any, ...]:
        from .detr import QueryDETRForObjectDetection, QueryDETRModel

        return (QueryDETRForObjectDetection, QueryDETRModel)

    @classmethod
    def fields_for_data(cls, preset: str, image_size: tuple[int, int] | None, num_channels: int) -> dict[str, Any]:
        if preset == "detr-nano" and image_size is not None and max(image_size) <= 256:
            return {"image_size": image_size}
        return {}

    @classmethod
    def translate(cls, foreign: dict[str, Any]) -> dict[str, Any]:
        return translate_config(foreign)

    @classmethod
    def import_rules(cls) -> list[Any]:
        return import_rules()
