"""torchvision's `vit_*` state-dict files."""

import logging
from math import isqrt
from pathlib import Path

from PIL.Image import Resampling
from torchvision.models import WeightsEnum, get_model_weights

from ..models.base_model import VisionPreTrainedModel
from ..models.errors import InputError
from ..models.vit_processor import PatchViTImageProcessor
from .state_dicts import build_vit, read_state_dict, rename_tensors

logger = logging.getLogger(__name__)

_SIZES = {768: ("b", 12), 1024: ("l", 16), 1280: ("h", 16)}  # by width: the letter in the name, and the heads
_RENAMINGS = (
    (r"^conv_proj\.", "embeddings.patchify."),
    (r"^class_token$", "embeddings.class_token"),
    (r"^encoder\.pos_embedding$", "embeddings.positions"),
    (r"^encoder\.layers\.encoder_layer_", "blocks."),
    (r"\.ln_(\d)\.", r".norm\1."),
    (r"\.self_attention\.in_proj_", ".attention.qkv."),
    (r"\.self_attention\.out_proj\.", ".attention.out."),
    (r"\.mlp\.(0|linear_1)\.", ".mlp.fc1."),  # the published files have the older names
    (r"\.mlp\.(3|linear_2)\.", ".mlp.fc2."),
    (r"^encoder\.ln\.", "norm."),
    (r"^", "vit."),
    (r"^vit\.heads\.(head\.)?(?=weight|bias)", "classifier."),
)


def from_torchvision(
    file: Path, num_attention_heads: int | None = None
) -> tuple[VisionPreTrainedModel, PatchViTImageProcessor]:
    original = read_state_dict(file)
    if "pos_embed" in original:
        raise InputError(f"{file} has timm's names; give the folder that holds it beside timm's config.json")
    if "heads.pre_logits.weight" in original:
        raise InputError(f"{file} has a pre-logits layer (representation_size), which PatchViT lacks")
    if "conv_proj.weight" not in original or "encoder.pos_embedding" not in original:
        raise InputError(f"{file} is not a torchvision ViT with a plain patch embedding (a conv stem is not supported)")
    width, num_channels, patch_size, _ = original["conv_proj.weight"].shape
    letter, usual_heads = _SIZES.get(width, (None, None))
    num_attention_heads = num_attention_heads or usual_heads
    if num_attention_heads is None:
        raise InputError(f"{file} is {width} wide, like none of torchvision's sizes; pass --num_attention_heads")
    num_patches = original["encoder.pos_embedding"].shape[1] - 1
    image_size = patch_size * isqrt(num_patches)
    tensors = rename_tensors(original, _RENAMINGS)
    model = build_vit(file, tensors, class_names=None, num_attention_heads=num_attention_heads, image_size=image_size)
    return model, _make_processor(file, f"vit_{letter}_{patch_size}", image_size, num_channels)


def _find_published_weights(architecture: str, image_size: int) -> list[WeightsEnum]:
    try:
        published = get_model_weights(architecture)
    except ValueError:  # torchvision has no model of that name
        return []
    return [weights for weights in published if weights.transforms().crop_size[0] == image_size]


def _make_processor(file: Path, architecture: str, image_size: int, num_channels: int) -> PatchViTImageProcessor:
    """A state dict records no preprocessing, so it comes from the published weights of the same name or shape."""
    same_shape = _find_published_weights(architecture, image_size)
    same_name = [weights for weights in same_shape if weights.url.endswith(f"/{file.name}")]
    resize_size = image_size * 256 // 224
    interpolation = "bilinear"
    if same_shape:
        closest = same_name[0] if same_name else same_shape[0]
        transform = closest.transforms()
        resize_size = transform.resize_size[0]
        interpolation = transform.interpolation.value
    if not same_name:
        logger.warning(
            f"{file.name} records no preprocessing. Assuming torchvision's: resize to {resize_size}, crop to "
            f"{image_size}, ImageNet's mean and deviation. Edit preprocessor_config.json if it was trained otherwise."
        )
    return PatchViTImageProcessor(
        {"shortest_edge": resize_size},
        resample=Resampling[interpolation.upper()],
        do_center_crop=True,
        crop_size=image_size,
        round_crop=True,
        image_mean=[0.485, 0.456, 0.406] if num_channels == 3 else [0.449],
        image_std=[0.229, 0.224, 0.225] if num_channels == 3 else [0.226],
        num_channels=num_channels,
    )
