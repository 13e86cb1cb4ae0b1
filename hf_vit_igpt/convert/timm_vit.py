"""timm's plain ViTs."""

import math
import re
from typing import Any

import torch

from ..models.errors import InputError
from .state_dicts import StateDict, build_vit, renamed
from .timm_files import TimmFiles

# Weights do not show the number of heads, the activation or the norm's epsilon, so only known names are taken.
_PLAIN = re.compile(r"(?:vit|deit3?)_([a-z]+)_patch\d+_(?:\d+(?:_miil)?|(?:reg4_)?dinov2)")
_NUM_HEADS = {"tiny": 3, "small": 6, "medium": 8, "base": 12, "large": 16, "huge": 16, "giant": 16, "gigantic": 16}

# Constructor arguments that show in the tensors, are read below, or do not change inference.
_UNDERSTOOD_ARGUMENTS = "num_heads|init_values|no_embed_class|reg_tokens|fc_norm|dynamic_img_size|weight_init|fix_init"
_NEUTRAL_ARGUMENTS = {"class_token": True, "final_norm": True, "proj_bias": True, "pos_embed": "learn"}

_RENAMINGS = (
    (r"^patch_embed\.proj\.", "embeddings.patchify."),
    (r"^cls_token$", "embeddings.class_token"),
    (r"^reg_token$", "embeddings.register_tokens"),
    (r"^pos_embed$", "embeddings.positions"),
    (r"\.attn\.qkv\.", ".attention.qkv."),
    (r"\.attn\.proj\.", ".attention.out."),
    (r"\.ls(\d)\.gamma$", r".scale\1.weight"),
    (r"^fc_norm\.", "norm."),
    (r"^", "vit."),
    (r"^vit\.head\.", "classifier."),
)


def num_heads_of(architecture: str) -> int:
    match = _PLAIN.fullmatch(architecture)
    is_swiglu = "giant" in architecture and "dinov2" in architecture
    if match is None or match[1] not in _NUM_HEADS or is_swiglu:
        raise InputError(
            f"timm's {architecture} is not a plain ViT. Those are vit_*, deit_* and deit3_* named by size, patch and "
            "resolution alone, and DINOv2 up to large"
        )
    return _NUM_HEADS[match[1]]


def from_timm_vit(saved: TimmFiles) -> Any:
    source = saved.source
    num_heads = saved.arguments.get("num_heads", num_heads_of(saved.architecture))
    saved.check_arguments("PatchViT", _UNDERSTOOD_ARGUMENTS, _NEUTRAL_ARGUMENTS)
    pooling, image_size, original = saved.pooling(), saved.image_size(), saved.tensors()
    if not {"cls_token", "pos_embed", "patch_embed.proj.weight"} <= original.keys():
        raise InputError(f"{source} lacks a class token, learned positions or a plain patch embedding")
    patch_size = original["patch_embed.proj.weight"].shape[-1]
    tensors = renamed(_with_our_positions(original, math.prod(side // patch_size for side in image_size)), _RENAMINGS)
    return build_vit(
        source,
        tensors,
        saved.class_names(),
        num_attention_heads=num_heads,
        image_size=image_size,
        num_register_tokens=original["reg_token"].shape[1] if "reg_token" in original else 0,
        antialias_positions=True,
        pooling=pooling,
        norm_after_pooling="fc_norm.weight" in original,
    )


def _with_our_positions(tensors: StateDict, num_patches: int) -> StateDict:
    """Our table has a row for the class token and none for registers; timm's has rows for all of them or for none."""
    table = tensors["pos_embed"]
    prefix, patches = table[:, :-num_patches], table[:, -num_patches:]
    class_row = prefix[:, :1] if prefix.numel() else torch.zeros_like(table[:, :1])
    changed = {"pos_embed": torch.cat([class_row, patches], dim=1)}
    num_registers = tensors["reg_token"].shape[1] if "reg_token" in tensors else 0
    if prefix.shape[1] not in (0, 1 + num_registers):
        raise InputError(f"the position table has {table.shape[1]} rows, but the config implies {num_patches} patches")
    if prefix.shape[1] > 1:
        changed["reg_token"] = tensors["reg_token"] + prefix[:, 1:]
    return tensors | changed
