"""transformers' ViT-like models that load as ours: how each one's config translates, and its tensors reshape."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

from .base_config import height_and_width, require_foreign
from .errors import InputError

Fields = dict[str, Any]
Tensors = dict[str, Tensor]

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
# These also keep their names, but only some of the stock configs have them.
_OPTIONAL_FIELDS = (
    "intermediate_size",
    "drop_path_rate",
    "num_register_tokens",
    "apply_layernorm",
    "reshape_hidden_states",
)


def _dinov2(stock: Any, has_head: bool) -> Fields:
    inner = int(stock.hidden_size * stock.mlp_ratio)
    fields = {
        "intermediate_size": inner,
        "layer_scale": stock.layerscale_value,
        "antialias_positions": stock.model_type == "dinov2_with_registers",
        "pooling": "cls_mean" if has_head else "cls",  # what each stock class returns
    }
    if stock.use_swiglu_ffn:
        fields.update(gated_mlp=True, hidden_act="silu", intermediate_size=8 * math.ceil(int(inner * 2 / 3) / 8))
    return fields


def _dinov3(stock: Any, has_head: bool) -> Fields:
    require_foreign(vars(stock), "PatchViT", proj_bias=True, mlp_bias=True)
    return {
        "layer_scale": stock.layerscale_value,
        "rotary_base": float(stock.rope_theta),
        "gated_mlp": stock.use_gated_mlp,
        "qkv_bias": stock.query_bias or stock.key_bias or stock.value_bias,
    }


def _dinov3_tensors(tensors: Tensors, config: Any) -> Tensors:
    """DINOv3's keys have no bias, which our fused layer holds as zeros."""
    for name in list(tensors):
        if config.qkv_bias and ".attention." in name and name.endswith("_proj.weight"):
            tensors.setdefault(name.removesuffix("weight") + "bias", torch.zeros_like(tensors[name][0]))
        elif not config.gated_mlp and ".up_proj." in name:
            tensors[name.replace("up_proj", "fc1")] = tensors.pop(name)
    return {name: value for name, value in tensors.items() if value.numel()}  # it may have no registers


def _clip(stock: Any, has_head: bool) -> Fields:
    fields = {"patch_bias": False, "embedding_norm": True, "norm_class_token_only": True}
    return fields | {"pooling": "mean" if has_head else "cls"}


def _clip_tensors(tensors: Tensors, config: Any) -> Tensors:
    tensors["embeddings.class_token"] = tensors.pop("embeddings.class_embedding")[None, None]
    tensors["embeddings.positions"] = tensors.pop("embeddings.position_embedding.weight")[None]
    return tensors


def _siglip(stock: Any, has_head: bool) -> Fields:
    has_pooler = getattr(stock, "vision_use_head", True) and not has_head
    return {"class_token": False, "pooling": "map" if has_pooler else "mean"}


def _siglip_tensors(tensors: Tensors, config: Any) -> Tensors:
    if "head.probe" in tensors:
        for kind in ("weight", "bias"):
            parts = tensors.pop(f"head.attention.in_proj_{kind}").chunk(3)
            for name, part in zip(("query", "key", "value"), parts, strict=True):
                tensors[f"head.attention.{name}.{kind}"] = part
    tensors["embeddings.positions"] = tensors.pop("embeddings.position_embedding.weight")[None]
    return tensors


def _siglip2(stock: Any, has_head: bool) -> Fields:
    """NaFlex, which has no one size. SigLIP 2 at a fixed size is saved as SigLIP."""
    resizing = {"position_interpolation": "bilinear", "antialias_positions": True}
    return _siglip(stock, has_head) | resizing | {"image_size": math.isqrt(stock.num_patches) * stock.patch_size}


def _siglip2_tensors(tensors: Tensors, config: Any) -> Tensors:
    """NaFlex embeds flattened patches with a linear layer, which is our convolution in another shape."""
    name = "embeddings.patch_embedding.weight"
    patch = config.patch_size
    tensors[name] = tensors[name].unflatten(1, (patch, patch, -1)).movedim(-1, 1).contiguous()
    return _siglip_tensors(tensors, config)


def _mae(stock: Any, has_head: bool) -> Fields:
    fields = {
        name: value for name, value in vars(stock).items() if name.startswith("decoder_") or name == "norm_pix_loss"
    }
    return fields | {"mask_ratio": stock.mask_ratio or 0.75}  # 0 only says that it served as an encoder


def _deit(stock: Any, has_head: bool) -> Fields:
    has_two_heads = "DeiTForImageClassificationWithTeacher" in (stock.architectures or ())
    return {"num_register_tokens": 1, "pooling": "distilled" if has_two_heads else "cls"}


def _deit_tensors(tensors: Tensors, config: Any) -> Tensors:
    """The distillation token is a register with its position added, and the mean of two heads is one wider head."""
    table = tensors.pop("embeddings.position_embeddings")
    tensors["embeddings.positions"] = torch.cat([table[:, :1], table[:, 2:]], dim=1)
    tensors["embeddings.register_tokens"] = tensors.pop("embeddings.distillation_token") + table[:, 1:2]
    if "cls_classifier.weight" in tensors:
        weights = [tensors.pop("cls_classifier.weight"), tensors.pop("distillation_classifier.weight")]
        tensors["classifier.weight"] = torch.cat(weights, dim=1) / 2
        tensors["classifier.bias"] = (
            tensors.pop("cls_classifier.bias") + tensors.pop("distillation_classifier.bias")
        ) / 2
    return tensors


@dataclass(frozen=True)
class Source:
    """How to import one of transformers' model types."""

    fields: Callable[[Any, bool], Fields]  # our config fields, from its config and whether it has a classifier
    # Where renaming is not enough: the transformers class that reads the files, and how to reshape its tensors.
    reader: str | None = None
    reshape: Callable[[Tensors, Any], Tensors] | None = None


_CLIP = Source(fields=_clip, reader="CLIPVisionModel", reshape=_clip_tensors)
_SIGLIP = Source(fields=_siglip, reader="SiglipVisionModel", reshape=_siglip_tensors)
_SIGLIP2 = Source(fields=_siglip2, reader="Siglip2VisionModel", reshape=_siglip2_tensors)

SOURCES = {
    "vit": Source(fields=lambda stock, has_head: {}),
    "dinov2": Source(fields=_dinov2),
    "dinov2_with_registers": Source(fields=_dinov2),
    "dinov3_vit": Source(fields=_dinov3, reader="DINOv3ViTModel", reshape=_dinov3_tensors),
    "clip": _CLIP,
    "clip_vision_model": _CLIP,
    "siglip": _SIGLIP,
    "siglip_vision_model": _SIGLIP,
    "siglip2": _SIGLIP2,
    "siglip2_vision_model": _SIGLIP2,
    "vit_mae": Source(fields=_mae),
    "deit": Source(fields=_deit, reader="DeiTModel", reshape=_deit_tensors),
}


def find_classifier_name(foreign: Fields) -> str | None:
    return next((name for name in foreign.get("architectures") or () if "ForImageClassification" in name), None)


def translate_config(foreign: Fields) -> Fields:
    whole = transformers.AutoConfig.for_model(**foreign)  # fills in the defaults that older files leave out
    stock = getattr(whole, "vision_config", whole)
    has_head = find_classifier_name(foreign) is not None
    fields = {name: getattr(stock, name) for name in (*SAME_FIELDS, *_OPTIONAL_FIELDS) if hasattr(stock, name)}
    fields.setdefault("attention_probs_dropout_prob", getattr(stock, "attention_dropout", 0.0))
    fields |= SOURCES[foreign["model_type"]].fields(stock, has_head)
    if getattr(stock, "out_indices", None) not in (None, [stock.num_hidden_layers]):
        fields["out_indices"] = stock.out_indices

    height, width = height_and_width(stock.patch_size)
    if height != width:
        raise InputError(f"this checkpoint has oblong patches (patch_size={stock.patch_size}), which PatchViT lacks")
    fields["patch_size"] = width
    # SigLIP reads images of 384 pixels in patches of 14.
    fields["drop_partial_patches"] = any(side % width for side in height_and_width(fields["image_size"]))

    if has_head:
        fields["architectures"] = ["PatchViTForImageClassification"]
    elif "ViTMAEForPreTraining" in (whole.architectures or ()):
        fields["architectures"] = ["PatchViTForMaskedImageModeling"]
    else:
        fields["architectures"] = ["PatchViTModel"]
    return fields
