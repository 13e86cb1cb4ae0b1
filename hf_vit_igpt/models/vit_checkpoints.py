"""How transformers' ViT and DINOv2 checkpoints map onto ours."""

from typing import Any

from transformers import AutoConfig, Concatenate, WeightConverter
from transformers.conversion_mapping import register_checkpoint_conversion_mapping
from transformers.core_model_loading import WeightRenaming

from .errors import InputError

FOREIGN_TYPES = ("vit", "dinov2", "dinov2_with_registers")

SAME_FIELDS = (
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "hidden_act",
    "layer_norm_eps",
    "qkv_bias",
    "image_size",
    "patch_size",
    "num_channels",
    "hidden_dropout_prob",
    "attention_probs_dropout_prob",
)

# Applied in order. They cover the names on the Hub and those that transformers 5 uses in memory.
_RENAMINGS = (
    (r"^dinov2\.", "vit."),
    (r"^dinov2_with_registers\.", "vit."),
    (r"encoder\.layer\.", "blocks."),
    (r"layers\.", "blocks."),
    (r"patch_embeddings\.projection\.", "patchify."),
    (r"embeddings\.cls_token", "embeddings.class_token"),
    (r"embeddings\.position_embeddings", "embeddings.positions"),
    (r"attention\.attention\.query\.", "attention.q_proj."),
    (r"attention\.attention\.key\.", "attention.k_proj."),
    (r"attention\.attention\.value\.", "attention.v_proj."),
    (r"attention\.output\.dense\.", "attention.out."),
    (r"attention\.o_proj\.", "attention.out."),
    (r"intermediate\.dense\.", "mlp.fc1."),
    (r"output\.dense\.", "mlp.fc2."),
    (r"layernorm_before\.", "norm1."),
    (r"layernorm_after\.", "norm2."),
    (r"layernorm\.", "norm."),
    (r"layer_scale1\.lambda1", "scale1.weight"),
    (r"layer_scale2\.lambda1", "scale2.weight"),
)


def translate_config(foreign: dict[str, Any]) -> dict[str, Any]:
    stock = AutoConfig.for_model(**foreign)  # fills in the defaults that older files leave out
    if getattr(stock, "use_swiglu_ffn", False):
        raise InputError("this checkpoint has SwiGLU feed-forward layers (use_swiglu_ffn), which PatchViT lacks")
    fields = {name: getattr(stock, name) for name in SAME_FIELDS}
    if not isinstance(stock.patch_size, int):
        if len(set(stock.patch_size)) > 1:
            raise InputError(
                f"this checkpoint has oblong patches (patch_size={stock.patch_size}), which PatchViT lacks"
            )
        fields["patch_size"] = stock.patch_size[0]
    is_classifier = any(name.endswith("ForImageClassification") for name in stock.architectures or [])
    fields["architectures"] = ["PatchViTForImageClassification" if is_classifier else "PatchViTModel"]
    if stock.model_type == "vit":
        return {**fields, "intermediate_size": stock.intermediate_size}
    return {
        **fields,
        "intermediate_size": int(stock.hidden_size * stock.mlp_ratio),
        "layer_scale": stock.layerscale_value,
        "drop_path_rate": stock.drop_path_rate,
        "num_register_tokens": getattr(stock, "num_register_tokens", 0),
        "antialias_positions": stock.model_type == "dinov2_with_registers",
        "pooling": "cls_mean" if is_classifier else "cls",  # what each stock class returns
    }


def register_weight_names(model_type: str) -> None:
    fusions = [
        WeightConverter([f"attention.{part}_proj.{kind}" for part in "qkv"], f"attention.qkv.{kind}", [Concatenate(0)])
        for kind in ("weight", "bias")
    ]
    renamings = [WeightRenaming(source, target) for source, target in _RENAMINGS]
    register_checkpoint_conversion_mapping(model_type, renamings + fusions, overwrite=True)
