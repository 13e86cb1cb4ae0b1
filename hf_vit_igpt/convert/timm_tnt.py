"""timm's TNTs."""

import torch

from ..models.base_model import VisionPreTrainedModel
from ..models.errors import InputError
from ..models.tnt import TNTForImageClassification, TNTModel
from ..models.tnt_config import TNTConfig
from .state_dicts import StateDict, build_model, count_blocks, label_fields, rename_tensors
from .timm_files import TimmFiles

# Weights do not show the number of heads.
_OUTER_HEADS = {"tnt_s_patch16_224": 6, "tnt_s_legacy_patch16_224": 6, "tnt_b_patch16_224": 10}
_UNDERSTOOD_ARGUMENTS = "inner_dim|num_heads_inner|num_heads_outer|first_stride|legacy"

_RENAMINGS = (
    (r"^pixel_embed\.proj\.", "embeddings.patchify."),
    (r"^pixel_pos$", "embeddings.word_positions"),
    (r"^patch_pos$", "embeddings.positions"),
    (r"^cls_token$", "embeddings.class_token"),
    (r"^(blocks\.\d+\.)?(norm\d)_proj\.", r"\1to_patch.\2."),
    (r"^(blocks\.\d+\.)?proj\.", r"\1to_patch.linear."),
    (r"^to_patch\.", "embeddings.to_patch."),
    (r"\.norm_in\.", ".inner.norm1."),
    (r"\.attn_in\.", ".inner.attention."),
    (r"\.norm_mlp_in\.", ".inner.norm2."),
    (r"\.mlp_in\.", ".inner.mlp."),
    (r"\.norm_out\.", ".outer.norm1."),
    (r"\.attn_out\.", ".outer.attention."),
    (r"\.norm_mlp\.", ".outer.norm2."),
    (r"(?<=\d)\.mlp\.", ".outer.mlp."),
    (r"\.attention\.proj\.", ".attention.out."),
    (r"^", "tnt."),
    (r"^tnt\.head\.", "classifier."),
)


def _fuse_qkv(tensors: StateDict) -> StateDict:
    """timm's TNT has one layer for queries and keys, and another for values."""
    fused = dict(tensors)
    for name in tensors:
        value_name = name.replace(".qk.", ".v.")
        if ".qk." in name and value_name in tensors:
            fused[name.replace(".qk.", ".qkv.")] = torch.cat([fused.pop(name), fused.pop(value_name)])
    return fused


def from_timm_tnt(saved: TimmFiles) -> VisionPreTrainedModel:
    if saved.architecture not in _OUTER_HEADS:
        raise InputError(f"timm's {saved.architecture} is none of the TNTs known here: {', '.join(_OUTER_HEADS)}")
    saved.check_arguments("TNT", _UNDERSTOOD_ARGUMENTS, {})
    arguments = saved.arguments
    tensors = rename_tensors(_fuse_qkv(saved.load_tensors()), _RENAMINGS)
    for name in ("embeddings.word_positions", "embeddings.patchify.weight", "blocks.0.outer.mlp.fc1.weight"):
        if f"tnt.{name}" not in tensors:
            raise InputError(f"{saved.source} is not a TNT in timm's layout: nothing corresponds to {name}")
    word_positions = tensors["tnt.embeddings.word_positions"]  # (1, inner width, rows, columns)
    tensors["tnt.embeddings.word_positions"] = word_positions.flatten(2).mT.contiguous()  # (1, words, inner width)
    inner_width, num_channels, _, _ = tensors["tnt.embeddings.patchify.weight"].shape
    intermediate_size, width = tensors["tnt.blocks.0.outer.mlp.fc1.weight"].shape
    config = TNTConfig(
        hidden_size=width,
        intermediate_size=intermediate_size,
        num_hidden_layers=count_blocks(tensors),
        num_attention_heads=arguments.get("num_heads_outer", _OUTER_HEADS[saved.architecture]),
        inner_hidden_size=inner_width,
        num_inner_heads=arguments.get("num_heads_inner", 4),
        qkv_bias="tnt.blocks.0.outer.attention.qkv.bias" in tensors,
        pooling=saved.pooling(),
        legacy_layout=arguments.get("legacy", "legacy" in saved.architecture),
        image_size=saved.image_size(),
        patch_size=arguments.get("patch_size", 16),
        word_stride=arguments.get("first_stride", 4),
        num_channels=num_channels,
        **label_fields(tensors, saved.class_names()),
    )
    return build_model(config, tensors, TNTForImageClassification, TNTModel, f"{saved.source} is not a TNT as ours are")
