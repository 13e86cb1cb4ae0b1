"""How the tensors of the checkpoints in `vit_sources` get our names."""

import re
from typing import Any

import transformers
from transformers import Concatenate, PreTrainedConfig, WeightConverter
from transformers.conversion_mapping import register_checkpoint_conversion_mapping
from transformers.core_model_loading import WeightRenaming

from .base_model import listed
from .errors import InputError
from .vit_sources import SOURCES, Tensors, classifier_name

# What a checkpoint may have or lack: the other tower, and heads that are not ours.
_LEFT_OUT = re.compile(r"text_|visual_projection|logit_|pooler\.|mask_token|position_ids|^decoder\.|^classifier\.")

# Applied in order. They cover the names on the Hub and those that transformers 5 uses in memory.
_RENAMINGS = (
    (r"^dinov2\.", "vit."),
    (r"^dinov2_with_registers\.", "vit."),
    (r"encoder\.layer\.", "blocks."),
    (r"encoder\.layers\.", "blocks."),
    (r"model\.layer\.", "blocks."),
    (r"layers\.", "blocks."),
    (r"decoder_blocks\.", "blocks."),
    (r"decoder_embed\.", "embed."),
    (r"decoder_pos_embed", "positions"),
    (r"decoder_norm\.", "norm."),
    (r"decoder_pred\.", "predict."),
    (r"^head\.", "map_head."),
    (r"patch_embeddings\.projection\.", "patchify."),
    (r"patch_embeddings?\.", "patchify."),
    (r"pre_layrnorm\.", "embeddings.norm."),
    (r"self_attn\.", "attention."),
    (r"attention\.out_proj\.", "attention.out."),
    (r"mlp\.weights_in\.", "mlp.fc1."),
    (r"mlp\.weights_out\.", "mlp.fc2."),
    (r"mlp\.down_proj\.", "mlp.fc2."),
    (r"layer_norm1\.", "norm1."),
    (r"layer_norm2\.", "norm2."),
    (r"post_layernorm\.", "norm."),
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


def reshaped_tensors(source: Any, config: Any, **hub: Any) -> Tensors | None:
    """None for a checkpoint that needs only new names."""
    foreign, _ = PreTrainedConfig.get_config_dict(source, **hub)
    kind = SOURCES.get(foreign["model_type"])
    if kind is None or kind.reader is None or kind.reshaped is None:
        return None
    name = classifier_name(foreign) or kind.reader
    if not hasattr(transformers, name):
        raise InputError(f"{source} holds a {name}, which is none of transformers' own classes")
    stock, info = getattr(transformers, name).from_pretrained(
        source, output_loading_info=True, ignore_mismatched_sizes=True, **hub
    )
    lacking = {*info["missing_keys"], *(key for key, *_ in info["mismatched_keys"])}
    odd = {key for key in {*lacking, *info["unexpected_keys"]} if not _LEFT_OUT.search(key)}
    if odd := odd | {key for key in lacking if "classifier." in key}:
        raise InputError(f"{source} does not match its config, in {listed(odd)}")
    tensors = {re.sub(r"^(vision_model|deit)\.", "", key): value for key, value in stock.state_dict().items()}
    return kind.reshaped(tensors, config)


def register_weight_names(model_type: str) -> None:
    fusions = [
        WeightConverter([f"{layer}.{part}_proj.{kind}" for part in parts], f"{layer}.{fused}.{kind}", [Concatenate(0)])
        for layer, parts, fused in (("attention", "qkv", "qkv"), ("mlp", ("gate", "up"), "fc1"))
        for kind in ("weight", "bias")
    ]
    renamings = [WeightRenaming(source, target) for source, target in _RENAMINGS]
    register_checkpoint_conversion_mapping(model_type, renamings + fusions, overwrite=True)
