"""How transformers' DETR checkpoints map onto ours. Their ResNet is timm's, as on the Hub, or transformers' own."""

from typing import Any

from transformers import ResNetConfig
from transformers.core_model_loading import WeightRenaming

from .base_config import require_foreign
from .errors import InputError

_BASIC = {"layer_type": "basic", "hidden_sizes": [64, 128, 256, 512]}
_TIMM_RESNETS: dict[str, dict[str, Any]] = {
    "resnet18": {**_BASIC, "depths": [2, 2, 2, 2]},
    "resnet34": {**_BASIC, "depths": [3, 4, 6, 3]},
    "resnet50": {"depths": [3, 4, 6, 3]},
    "resnet101": {"depths": [3, 4, 23, 3]},
    "resnet152": {"depths": [3, 8, 36, 3]},
}
_FIELDS = {
    "d_model": "hidden_size",
    "encoder_layers": "num_hidden_layers",
    "decoder_layers": "num_decoder_layers",
    "encoder_attention_heads": "num_attention_heads",
    "encoder_ffn_dim": "intermediate_size",
    "activation_function": "hidden_act",
    "dropout": "hidden_dropout_prob",
    "attention_dropout": "attention_probs_dropout_prob",
    "num_queries": "num_queries",
}
_LOSS_FIELDS = (
    "class_cost",
    "bbox_cost",
    "giou_cost",
    "bbox_loss_coefficient",
    "giou_loss_coefficient",
    "eos_coefficient",
)

# Applied in order. They cover the names on the Hub and those that transformers 5 uses in memory.
_RENAMINGS = (
    (r"^model\.", "detr."),
    (r"backbone\.conv_encoder\.model\.", "resnet."),
    (r"backbone\.model\.", "resnet."),
    (r"resnet\.conv1\.", "resnet.embedder.embedder.convolution."),
    (r"resnet\.bn1\.", "resnet.embedder.embedder.normalization."),
    *((rf"resnet\.layer{stage + 1}\.", f"resnet.encoder.stages.{stage}.layers.") for stage in range(4)),
    *((rf"conv{index + 1}\.", f"layer.{index}.convolution.") for index in range(3)),
    *((rf"bn{index + 1}\.", f"layer.{index}.normalization.") for index in range(3)),
    (r"downsample\.0\.", "shortcut.convolution."),
    (r"downsample\.1\.", "shortcut.normalization."),
    (r"query_position_embeddings\.", "queries."),
    (r"encoder\.layers\.", "encoder_blocks."),
    (r"decoder\.layers\.", "decoder_blocks."),
    (r"decoder\.layernorm\.", "norm."),
    (r"self_attn_layer_norm\.", "norm1."),
    (r"encoder_attn_layer_norm\.", "cross_norm."),
    (r"final_layer_norm\.", "norm2."),
    (r"self_attn\.", "attention."),
    (r"encoder_attn\.", "cross_attention."),
    (r"q_proj\.", "query."),
    (r"k_proj\.", "key."),
    (r"v_proj\.", "value."),
    (r"out_proj\.", "out."),
    (r"o_proj\.", "out."),
    (r"blocks\.(\d+)\.fc1\.", r"blocks.\1.mlp.fc1."),
    (r"blocks\.(\d+)\.fc2\.", r"blocks.\1.mlp.fc2."),
    (r"class_labels_classifier\.", "classifier."),
    *((rf"bbox_predictor\.layers\.{index}\.", f"box_head.{2 * index}.") for index in range(3)),
)


def _resnet_config(foreign: dict[str, Any]) -> Any:
    backbone = foreign.get("backbone_config") or {"backbone": foreign.get("backbone") or "resnet50"}
    require_foreign(backbone, "QueryDETR", downsample_in_first_stage=False, downsample_in_bottleneck=False)
    require_foreign(backbone, "QueryDETR", hidden_act="relu", output_stride=32, num_channels=3)
    if backbone.get("model_type") == "resnet":
        names = ("layer_type", "embedding_size", "hidden_sizes", "depths")
        return ResNetConfig(**{name: backbone[name] for name in names if name in backbone})
    name = backbone.get("backbone") or backbone.get("architecture") or backbone.get("model_type")
    architecture = str(name).removeprefix("timm/").partition(".")[0]
    if architecture not in _TIMM_RESNETS:
        raise InputError(f"this checkpoint has a {name} backbone; QueryDETR has {', '.join(_TIMM_RESNETS)}")
    return ResNetConfig(**_TIMM_RESNETS[architecture])


def translate_config(foreign: dict[str, Any]) -> dict[str, Any]:
    architectures = foreign.get("architectures") or []
    if "DetrForSegmentation" in architectures:
        raise InputError("this checkpoint has a panoptic segmentation head, which QueryDETR lacks")
    require_foreign(
        foreign,
        "QueryDETR",
        dilation=False,
        position_embedding_type="sine",
        decoder_attention_heads=foreign.get("encoder_attention_heads", 8),
        decoder_ffn_dim=foreign.get("encoder_ffn_dim", 2048),
    )
    resnet = _resnet_config(foreign)
    auxiliary = foreign.get("auxiliary_loss", False)
    return {
        **{ours: foreign[theirs] for theirs, ours in _FIELDS.items() if theirs in foreign},
        **{name: float(foreign[name]) for name in _LOSS_FIELDS if name in foreign},
        "resnet_block": resnet.layer_type,
        "resnet_stem_size": resnet.embedding_size,
        "resnet_sizes": resnet.hidden_sizes,
        "resnet_depths": resnet.depths,
        "auxiliary_loss": auxiliary,
        # With that loss on, transformers hands each decoder layer the normed output of the last, unlike the paper.
        "norm_between_layers": auxiliary,
        "architectures": [
            "QueryDETRForObjectDetection" if "DetrForObjectDetection" in architectures else "QueryDETRModel"
        ],
    }


def import_rules() -> list[Any]:
    return [WeightRenaming(source, target) for source, target in _RENAMINGS]
