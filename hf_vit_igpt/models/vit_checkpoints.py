"""How the tensors of the checkpoints in `vit_sources` get our names."""

import re
from typing import Any

import transformers
from torch import Tensor
from transformers import Concatenate, WeightConverter
from transformers.core_model_loading import ConversionOps, WeightRenaming

from .errors import InputError, summarize_keys
from .vit_sources import SOURCES, Tensors, find_classifier_name

# Tensors that a checkpoint may have or lack: the text tower, and heads that we do not load.
_OPTIONAL_KEYS = re.compile(r"text_|visual_projection|logit_|pooler\.|mask_token|position_ids|^decoder\.|^classifier\.")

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


def load_reshaped_tensors(source: str, foreign: dict[str, Any], config: Any, **hub_options: Any) -> Tensors | None:
    """Read a checkpoint through transformers' own class, and reshape its tensors. None if renaming is enough."""
    kind = SOURCES.get(foreign["model_type"])
    if kind is None or kind.reader is None or kind.reshape is None:
        return None
    class_name = find_classifier_name(foreign) or kind.reader
    if not hasattr(transformers, class_name):
        raise InputError(f"{source} holds a {class_name}, which is none of transformers' own classes")
    stock, info = getattr(transformers, class_name).from_pretrained(
        source, output_loading_info=True, ignore_mismatched_sizes=True, **hub_options
    )
    missing = set(info["missing_keys"]) | {key for key, *_ in info["mismatched_keys"]}
    wrong = {key for key in missing | set(info["unexpected_keys"]) if not _OPTIONAL_KEYS.search(key)}
    wrong |= {key for key in missing if "classifier." in key}
    if wrong:
        raise InputError(f"{source} does not match its config, in {summarize_keys(wrong)}")
    tensors = {re.sub(r"^(vision_model|deit)\.", "", key): value for key, value in stock.state_dict().items()}
    return kind.reshape(tensors, config)


class _ReshapeToToken(ConversionOps):
    """DINOv2's mask token is (1, width), and ViT's is (1, 1, width), as ours is."""

    def convert(self, tensors: dict[str, list[Tensor]], target_patterns: list[str], **kwargs: Any) -> Tensors:
        [[token]] = tensors.values()
        return {target_patterns[0]: token.reshape(1, 1, -1)}


def import_rules() -> list[Any]:
    rules = [WeightRenaming(source, target) for source, target in _RENAMINGS]
    rules.append(WeightConverter("embeddings.mask_token", "embeddings.mask_token", [_ReshapeToToken()]))
    for kind in ("weight", "bias"):
        projections = [f"attention.{part}_proj.{kind}" for part in ("q", "k", "v")]
        rules.append(WeightConverter(projections, f"attention.qkv.{kind}", [Concatenate(0)]))
        gate_and_value = [f"mlp.gate_proj.{kind}", f"mlp.up_proj.{kind}"]
        rules.append(WeightConverter(gate_and_value, f"mlp.fc1.{kind}", [Concatenate(0)]))
    return rules
