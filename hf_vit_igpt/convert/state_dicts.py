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
    for wrapper in ("model", "state_dict"):  # training scripts save these beside the optimiser
        content = content.get(wrapper, content) if isinstance(content, Mapping) else content
    if not isinstance(content, Mapping) or not all(isinstance(value, Tensor) for value in content.values()):
        raise InputError(f"{file} is not a state dict")
    return {name.removeprefix("module."): value.float() for name, value in content.items()}


def renamed(tensors: StateDict, rules: Sequence[tuple[str, str]]) -> StateDict:
    def rename(name: str) -> str:
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        return name

    return {rename(name): value for name, value in tensors.items()}


def imagenet_names(num_classes: int) -> list[str] | None:
    if num_classes != 1000:
        return None
    logger.warning("The source names no classes. It has 1,000, so they are given ImageNet's names.")
    return ViT_B_16_Weights.IMAGENET1K_V1.meta["categories"]


def num_blocks(tensors: StateDict) -> int:
    return len({name.split(".")[2] for name in tensors if ".blocks." in name})


def label_fields(tensors: StateDict, names: Sequence[str] | None) -> dict[str, Any]:
    if "classifier.weight" not in tensors:
        return {}
    num_classes = len(tensors["classifier.weight"])
    return {"id2label": dict(enumerate(names or imagenet_names(num_classes) or map(str, range(num_classes))))}


def assembled(config: Any, tensors: StateDict, classifier_class: Any, backbone_class: Any, complaint: str) -> Any:
    """`tensors` have a classifier's names. Without a head among them, the result is the backbone."""
    has_head = "classifier.weight" in tensors
    with torch.device("meta"):
        model = classifier_class(config) if has_head else backbone_class(config)
    if not has_head:
        tensors = {name.removeprefix(f"{model.base_model_prefix}."): value for name, value in tensors.items()}
    shapes = {name: value.shape for name, value in model.state_dict().items()}
    given = {name: value.shape for name, value in tensors.items()}
    if odd := sorted({name for name, _ in shapes.items() ^ given.items()}):
        raise InputError(f"{complaint}: {len(odd)} tensors have no counterpart, such as {odd[0]}")
    model.load_state_dict(tensors, assign=True)
    return model.eval()


def build_vit(source: Any, tensors: StateDict, names: Sequence[str] | None, **fields: Any) -> Any:
    """A ViT from tensors under our names. Sizes come from their shapes, and `fields` gives the rest."""
    required = ("vit.embeddings.patchify.weight", "vit.blocks.0.mlp.fc1.weight", "vit.blocks.0.mlp.fc2.weight")
    if absent := [name for name in required if name not in tensors]:
        raise InputError(f"{source} is not a plain ViT: it has nothing that corresponds to {absent[0]}")
    width, num_channels, patch_size, _ = tensors[required[0]].shape
    config = PatchViTConfig(
        hidden_size=width,
        num_channels=num_channels,
        patch_size=patch_size,
        intermediate_size=tensors[required[2]].shape[1],
        gated_mlp=len(tensors[required[1]]) != tensors[required[2]].shape[1],
        qk_norm="vit.blocks.0.attention.key_norm.weight" in tensors,
        class_token="vit.embeddings.class_token" in tensors,
        num_register_tokens=len(tensors.get("vit.embeddings.register_tokens", [()])[0]),
        patch_bias="vit.embeddings.patchify.bias" in tensors,
        embedding_norm="vit.embeddings.norm.weight" in tensors,
        num_hidden_layers=num_blocks(tensors),
        qkv_bias="vit.blocks.0.attention.qkv.bias" in tensors,
        layer_scale=1.0 if "vit.blocks.0.scale1.weight" in tensors else None,
        **label_fields(tensors, names),
        **fields,
    )
    return assembled(config, tensors, PatchViTForImageClassification, PatchViTModel, f"{source} is not a plain ViT")
