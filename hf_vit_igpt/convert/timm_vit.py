"""timm's ViTs whose blocks are ours."""

import math
import re
from typing import Any

import torch

from ..models.base_model import VisionPreTrainedModel
from ..models.errors import InputError
from .state_dicts import StateDict, build_vit, rename_tensors
from .timm_files import TimmFiles

# Weights do not show the number of heads, the activation or the norm's epsilon, so only known names are taken.
_KNOWN_ARCHITECTURES = re.compile(
    r"(?:vit|deit3?)_([a-z0-9]+?)(?:_distilled)?_patch\d+(?:_plus)?(?:_reg\d)?"
    r"(?:_clip(?:_quickgelu)?|_siglip)?(?:_gap|_map)?_(?:\d+(?:_miil)?|dinov2)"
)
# In these two tables, the first pattern that the architecture's name matches decides.
_NUM_HEADS = {
    r"_giant_.*dinov2": 24,
    r"_plus_|_so150m_": 14,
    r"_base_patch16_gap_|_(large|huge|giant|gigantic|giantopt|so400m)_": 16,
    r"_so150m2_": 13,
    r"_base_": 12,
    r"_betwixt_": 10,
    r"_mediumd?_": 8,
    r"_small_": 6,
    r"_little_": 5,
    r"_(xsmall|wee)_": 4,
    r"_tiny_": 3,
}
_ACTIVATIONS = {
    r"quickgelu": "quick_gelu",
    r"_giant_.*dinov2": "silu",
    r"(base_patch32|so400m_patch16|giantopt_patch16)_siglip|large_patch16_siglip.*512": "gelu_tanh",
    r"": "gelu",
}
_OUR_ACTIVATIONS = {"gelu_tanh": "gelu_pytorch_tanh"} | {name: name for name in ("gelu", "quick_gelu", "relu", "silu")}

# Constructor arguments that show in the tensors, are read below, or do not change inference.
_UNDERSTOOD_ARGUMENTS = (
    "num_heads|init_values|no_embed_class|reg_tokens|fc_norm|class_token|pre_norm|qk_norm|act_layer|"
    "dynamic_img_size|weight_init|fix_init"
)
_HARMLESS_VALUES = {"final_norm": True, "proj_bias": True, "pos_embed": "learn"}

_RENAMINGS = (
    (r"^patch_embed\.proj\.", "embeddings.patchify."),
    (r"^cls_token$", "embeddings.class_token"),
    (r"^reg_token$", "embeddings.register_tokens"),
    (r"^pos_embed$", "embeddings.positions"),
    (r"^norm_pre\.", "embeddings.norm."),
    (r"^attn_pool\.latent$", "map_head.probe"),
    (r"^attn_pool\.(query|key|value|proj|q)\.", r"map_head.attn.\1."),
    (r"^attn_pool\.", "map_head."),
    (r"\.attn\.proj\.", ".attn.out."),
    (r"\.attn\.q(_norm)?\.", r".attn.query\1."),
    (r"\.attn\.k_norm\.", ".attn.key_norm."),
    (r"\.attn\.", ".attention."),
    (r"\.ls(\d)\.gamma$", r".scale\1.weight"),
    (r"^fc_norm\.", "norm."),
    (r"^", "vit."),
    (r"^vit\.head\.", "classifier."),
)


def _first_match(table: dict[str, Any], architecture: str) -> Any:
    for pattern, value in table.items():
        if re.search(pattern, architecture):
            return value
    return None


def fields_from_name(architecture: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """The config's fields that no tensor shows, from timm's name for the model and its constructor arguments."""
    num_heads = _first_match(_NUM_HEADS, architecture)
    if num_heads is None or not _KNOWN_ARCHITECTURES.fullmatch(architecture):
        raise InputError(
            f"timm's {architecture} is not a ViT that can be represented. Those are vit_*, deit_* and deit3_* named "
            "by size, patch and resolution, with clip, siglip, dinov2, distilled, gap or registers"
        )
    activation = arguments.get("act_layer") or _first_match(_ACTIVATIONS, architecture)
    if activation not in _OUR_ACTIVATIONS:
        raise InputError(f"{architecture} was built with act_layer={activation}, which PatchViT cannot represent")
    return {
        "num_attention_heads": arguments.get("num_heads", num_heads),
        "hidden_act": _OUR_ACTIVATIONS[activation],
        "layer_norm_eps": 1e-5 if "_clip_" in architecture else 1e-6,
    }


def from_timm_vit(saved: TimmFiles) -> VisionPreTrainedModel:
    fields = fields_from_name(saved.architecture, saved.arguments)
    saved.check_arguments("PatchViT", _UNDERSTOOD_ARGUMENTS, _HARMLESS_VALUES)
    pooling = saved.pooling("map")
    image_size = saved.image_size()
    tensors = saved.load_tensors()
    if "pos_embed" not in tensors or "patch_embed.proj.weight" not in tensors:
        raise InputError(f"{saved.source} lacks learned positions or a plain patch embedding")
    if "dist_token" in tensors:  # DeiT's distillation token becomes a register that the head reads
        tensors["reg_token"] = tensors.pop("dist_token")
        pooling = "distilled"
    if "fc_norm.weight" in tensors and pooling == "map":
        raise InputError(f"{saved.source} was built with fc_norm after map pooling, which PatchViT cannot represent")
    patch_size = tensors["patch_embed.proj.weight"].shape[-1]
    _fuse_distillation_head(tensors)
    _split_pooling_keys_and_values(tensors)
    _convert_positions(tensors, num_patches=math.prod(side // patch_size for side in image_size))
    return build_vit(
        saved.source,
        rename_tensors(tensors, _RENAMINGS),
        saved.class_names(),
        **fields,
        image_size=image_size,
        drop_partial_patches=any(side % patch_size for side in image_size),
        antialias_positions=True,
        pooling=pooling,
        norm_after_pooling="fc_norm.weight" in tensors,
    )


def _fuse_distillation_head(tensors: StateDict) -> None:
    """The mean of DeiT's two heads is one head that reads both tokens."""
    if "head_dist.weight" in tensors:
        tensors["head.weight"] = torch.cat([tensors["head.weight"], tensors.pop("head_dist.weight")], dim=1) / 2
        tensors["head.bias"] = (tensors["head.bias"] + tensors.pop("head_dist.bias")) / 2


def _split_pooling_keys_and_values(tensors: StateDict) -> None:
    for kind in ("weight", "bias"):
        if f"attn_pool.kv.{kind}" in tensors:
            key, value = tensors.pop(f"attn_pool.kv.{kind}").chunk(2)
            tensors[f"attn_pool.key.{kind}"] = key.clone()
            tensors[f"attn_pool.value.{kind}"] = value.clone()


def _convert_positions(tensors: StateDict, num_patches: int) -> None:
    """Our table has a row for a class token and none for registers. timm's has rows for all of them or for none."""
    table = tensors["pos_embed"]  # (1, rows, width)
    prefix_rows = table[:, :-num_patches]
    patch_rows = table[:, -num_patches:]
    num_class_tokens = 1 if "cls_token" in tensors else 0
    num_registers = tensors["reg_token"].shape[1] if "reg_token" in tensors else 0
    if prefix_rows.shape[1] == 0:
        prefix_rows = table.new_zeros(1, num_class_tokens + num_registers, table.shape[2])
    if prefix_rows.shape[1] != num_class_tokens + num_registers:
        raise InputError(f"the position table has {table.shape[1]} rows, but the config implies {num_patches} patches")
    tensors["pos_embed"] = torch.cat([prefix_rows[:, :num_class_tokens], patch_rows], dim=1)
    if num_registers:
        tensors["reg_token"] = tensors["reg_token"] + prefix_rows[:, num_class_tokens:]
