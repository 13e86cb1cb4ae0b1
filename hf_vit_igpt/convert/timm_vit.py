"""timm's plain ViTs, from the `config.json` and weights that timm saves."""

import math
import re
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Resampling
from transformers import PreTrainedConfig
from transformers.utils import cached_file

from ..models.vit_processor import PatchViTImageProcessor
from .state_dicts import StateDict, build_vit, read_state_dict, renamed

# Weights do not show the number of heads, the activation or the norm's epsilon, so only known names are taken.
_PLAIN = re.compile(r"(?:vit|deit3?)_([a-z]+)_patch\d+_(?:\d+(?:_miil)?|(?:reg4_)?dinov2)")
_NUM_HEADS = {"tiny": 3, "small": 6, "medium": 8, "base": 12, "large": 16, "huge": 16, "giant": 16, "gigantic": 16}

# Constructor arguments that show in the tensors, are read below, or do not change inference.
_UNDERSTOOD_ARGUMENTS = re.compile(
    r"img_size|patch_size|in_chans|num_classes|global_pool|embed_dim|depth|num_heads|mlp_ratio|qkv_bias|init_values"
    r"|no_embed_class|reg_tokens|fc_norm|dynamic_img_size|weight_init|fix_init|\w*drop\w*_rate"
)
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
        raise ValueError(
            f"timm's {architecture} is not a plain ViT. Those are vit_*, deit_* and deit3_* named by size, patch and "
            "resolution alone, and DINOv2 up to large"
        )
    return _NUM_HEADS[match[1]]


def from_timm(source: str) -> tuple[Any, PatchViTImageProcessor]:
    saved, _ = PreTrainedConfig.get_config_dict(source)
    arguments, preprocessing = saved.get("model_args", {}), saved.get("pretrained_cfg", saved)
    num_heads = arguments.get("num_heads", num_heads_of(saved["architecture"]))
    for name, value in arguments.items():
        if not _UNDERSTOOD_ARGUMENTS.fullmatch(name) and (value or False) != _NEUTRAL_ARGUMENTS.get(name, False):
            raise ValueError(f"{source} was built with {name}={value}, which PatchViT cannot represent")
    pooling = arguments.get("global_pool") or saved.get("global_pool") or "token"
    if pooling not in ("token", "avg"):
        raise ValueError(f"{source} pools by {pooling!r}; PatchViT can represent timm's token and avg")

    file = cached_file(source, "model.safetensors", _raise_exceptions_for_missing_entries=False)
    original = read_state_dict(Path(file or cached_file(source, "pytorch_model.bin")))
    if not {"cls_token", "pos_embed", "patch_embed.proj.weight"} <= original.keys():
        raise ValueError(f"{source} lacks a class token, learned positions or a plain patch embedding")
    image_size = _image_size(arguments.get("img_size") or preprocessing["input_size"][1:])
    patch_size = original["patch_embed.proj.weight"].shape[-1]
    tensors = renamed(_with_our_positions(original, math.prod(side // patch_size for side in image_size)), _RENAMINGS)
    model = build_vit(
        source,
        tensors,
        _class_names(saved),
        num_attention_heads=num_heads,
        image_size=image_size,
        num_register_tokens=original["reg_token"].shape[1] if "reg_token" in original else 0,
        antialias_positions=True,
        pooling="cls" if pooling == "token" else "mean",
        norm_after_pooling="fc_norm.weight" in original,
    )
    return model, _processor(source, preprocessing, model.config.num_channels)


def _image_size(size: Any) -> list[int]:
    return [size, size] if isinstance(size, int) else list(size)


def _with_our_positions(tensors: StateDict, num_patches: int) -> StateDict:
    """Our table has a row for the class token and none for registers; timm's has rows for all of them or for none."""
    table = tensors["pos_embed"]
    prefix, patches = table[:, :-num_patches], table[:, -num_patches:]
    class_row = prefix[:, :1] if prefix.numel() else torch.zeros_like(table[:, :1])
    changed = {"pos_embed": torch.cat([class_row, patches], dim=1)}
    num_registers = tensors["reg_token"].shape[1] if "reg_token" in tensors else 0
    if prefix.shape[1] not in (0, 1 + num_registers):
        raise ValueError(f"the position table has {table.shape[1]} rows, but the config implies {num_patches} patches")
    if prefix.shape[1] > 1:
        changed["reg_token"] = tensors["reg_token"] + prefix[:, 1:]
    return tensors | changed


def _class_names(saved: dict[str, Any]) -> list[str] | None:
    names = saved.get("label_names") or saved.get("labels")
    if isinstance(names, dict):
        return [names.get(str(index), str(index)) for index in range(saved["num_classes"])]
    return names


def _processor(source: str, settings: dict[str, Any], num_channels: int) -> PatchViTImageProcessor:
    height, width = settings["input_size"][1:]
    scaled = [math.floor(side / settings.get("crop_pct", 0.875)) for side in (height, width)]
    crop_mode = settings.get("crop_mode", "center")
    if crop_mode == "border" or (crop_mode == "center" and height != width):
        raise ValueError(f"{source} uses crop_mode={crop_mode} at {height}x{width}, which the processor cannot repeat")
    return PatchViTImageProcessor(
        scaled if crop_mode == "squash" else {"shortest_edge": scaled[0]},
        resample=Resampling[settings.get("interpolation", "bicubic").upper()],
        do_center_crop=True,
        crop_size=(height, width),
        round_crop=True,
        image_mean=settings["mean"],
        image_std=settings["std"],
        num_channels=num_channels,
    )
