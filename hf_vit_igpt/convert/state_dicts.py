"""What the importers share: reading tensors safely, renaming them, and building a model that uses every one."""

import logging
import pickle
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from torchvision.models import ViT_B_16_Weights

from ..models.base_config import VisionConfig
from ..models.base_model import VisionPreTrainedModel
from ..models.errors import InputError
from ..models.vit import PatchViTModel
from ..models.vit_classification import PatchViTForImageClassification
from ..models.vit_config import PatchViTConfig

logger = logging.getLogger(__name__)

StateDict = dict[str, Tensor]


def read_state_dict(file: Path) -> StateDict:
    try:
        content = load_file(file) if file.suffix == ".safetensors" else torch.load(file, "cpu", weights_only=True)
    except (pickle.UnpicklingError, SafetensorError, RuntimeError, EOFError, KeyError, IndexError) as error:
        raise InputError(
            f"{file} is damaged, or holds objects other than tensors, which are not safe to load; "
            "save the model's state_dict() alone"
        ) from error
    for key in ("model", "state_dict"):  # training scripts save the weights under these, beside the optimiser
        if isinstance(content, Mapping) and key in content:
            content = content[key]
    if not isinstance(content, Mapping) or not all(isinstance(value, Tensor) for value in content.values()):
        raise InputError(f"{file} is not a state dict")
    return {name.removeprefix("module."): value.float() for name, value in content.items()}


def rename_tensors(tensors: StateDict, rules: Sequence[tuple[str, str]]) -> StateDict:
    """Apply each rule, a regular expression and its replacement, in order."""
    renamed = {}
    for name, value in tensors.items():
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        renamed[name] = value
    return renamed


def count_blocks(tensors: StateDict) -> int:
    return len({name.split(".")[2] for name in tensors if ".blocks." in name})


def label_fields(tensors: StateDict, class_names: Sequence[str] | None) -> dict[str, Any]:
    """The config's `id2label`, if the tensors have a classifier."""
    if "classifier.weight" not in tensors:
        return {}
    class_names = class_names or _default_class_names(len(tensors["classifier.weight"]))
    return {"id2label": dict(enumerate(class_names))}


def _default_class_names(num_classes: int) -> list[str]:
    if num_classes == 1000:
        logger.warning("The source names no classes. It has 1,000, so they are given ImageNet's names.")
        return ViT_B_16_Weights.IMAGENET1K_V1.meta["categories"]
    return [str(index) for index in range(num_classes)]


def build_model(
    config: VisionConfig,
    tensors: StateDict,
    classifier_class: type[VisionPreTrainedModel],
    backbone_class: type[VisionPreTrainedModel],
    error_prefix: str,
) -> VisionPreTrainedModel:
    """`tensors` have the names of `classifier_class`. If they have no head, the result is a `backbone_class`."""
    has_head = "classifier.weight" in tensors
    with torch.device("meta"):
        model = classifier_class(config) if has_head else backbone_class(config)
    if not has_head:
        tensors = {name.removeprefix(f"{model.base_model_prefix}."): value for name, value in tensors.items()}
    expected_shapes = {name: value.shape for name, value in model.state_dict().items()}
    given_shapes = {name: value.shape for name, value in tensors.items()}
    all_names = sorted(expected_shapes | given_shapes)
    unmatched = [name for name in all_names if expected_shapes.get(name) != given_shapes.get(name)]
    if unmatched:
        raise InputError(f"{error_prefix}: {len(unmatched)} tensors have no counterpart, such as {unmatched[0]}")
    model.load_state_dict(tensors, assign=True)
    return model.eval()


def build_vit(
    source: str | Path, tensors: StateDict, class_names: Sequence[str] | None, **fields: Any
) -> VisionPreTrainedModel:
    """Build a ViT from tensors under our names. Sizes come from their shapes, and `fields` gives the rest."""
    for name in ("vit.embeddings.patchify.weight", "vit.blocks.0.mlp.fc1.weight", "vit.blocks.0.mlp.fc2.weight"):
        if name not in tensors:
            raise InputError(f"{source} is not a plain ViT: it has nothing that corresponds to {name}")
    width, num_channels, patch_size, _ = tensors["vit.embeddings.patchify.weight"].shape
    intermediate_size = tensors["vit.blocks.0.mlp.fc2.weight"].shape[1]
    registers = tensors.get("vit.embeddings.register_tokens")  # (1, registers, width)
    config = PatchViTConfig(
        hidden_size=width,
        num_channels=num_channels,
        patch_size=patch_size,
        intermediate_size=intermediate_size,
        gated_mlp=len(tensors["vit.blocks.0.mlp.fc1.weight"]) != intermediate_size,
        qk_norm="vit.blocks.0.attention.key_norm.weight" in tensors,
        class_token="vit.embeddings.class_token" in tensors,
        num_register_tokens=0 if registers is None else registers.shape[1],
        patch_bias="vit.embeddings.patchify.bias" in tensors,
        embedding_norm="vit.embeddings.norm.weight" in tensors,
        num_hidden_layers=count_blocks(tensors),
        qkv_bias="vit.blocks.0.attention.qkv.bias" in tensors,
        layer_scale=1.0 if "vit.blocks.0.scale1.weight" in tensors else None,
        **label_fields(tensors, class_names),
        **fields,
    )
    return build_model(config, tensors, PatchViTForImageClassification, PatchViTModel, f"{source} is not a plain ViT")
