"""Low-rank adapters, through `peft`."""

import copy
import json
import logging
from pathlib import Path
from typing import Any

from torch import nn
from transformers.utils import ADAPTER_CONFIG_NAME

from ..extras import import_extra
from ..hub.loading import is_adapter, load_weights
from ..models.base_model import VisionPreTrainedModel
from ..models.errors import InputError

_ADAPTED_LAYERS = ["qkv", "query", "key", "value", "out", "fc1", "fc2"]


def add_lora(model: VisionPreTrainedModel, rank: int, alpha: float | None) -> nn.Module:
    """Add an adapter to every linear layer of the blocks. The head is trained in full, and saved with the adapters."""
    peft = import_extra("peft", "lora")
    heads = model.head_modules()
    head_names = [name for name, child in model.named_children() if child in heads]
    config = peft.LoraConfig(
        r=rank, lora_alpha=alpha or rank, target_modules=_ADAPTED_LAYERS, modules_to_save=head_names
    )
    # The adapter records its base model's path. An absolute one lets it be merged from any working directory.
    if model.name_or_path and Path(model.name_or_path).exists():
        model.name_or_path = str(Path(model.name_or_path).resolve())
    return peft.get_peft_model(model, config)


def unwrapped(model: Any) -> VisionPreTrainedModel:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def merged_copy(adapted: Any) -> VisionPreTrainedModel:
    return copy.deepcopy(adapted.base_model).merge_and_unload()


def adapter_rank(folder: Path) -> int | None:
    return json.loads((Path(folder) / ADAPTER_CONFIG_NAME).read_bytes()).get("r") if is_adapter(folder) else None


def merge_adapter(model_class: type[VisionPreTrainedModel], folder: str) -> VisionPreTrainedModel:
    """An adapter's base model, built to the config saved beside the adapter, with the adapter folded in."""
    peft = import_extra("peft", "lora")
    source = json.loads((Path(folder) / ADAPTER_CONFIG_NAME).read_bytes())["base_model_name_or_path"]
    if not source:
        raise InputError(
            f"{folder} was trained on a model that had never been saved, so there is nothing to merge into"
        )
    logger = logging.getLogger("hf_vit_igpt.models.base_model")
    logger.disabled = True  # it would call the head untrained, which the adapter is about to fill
    try:
        base = load_weights(model_class, source, config=folder)
    finally:
        logger.disabled = False
    return peft.PeftModel.from_pretrained(base, folder).merge_and_unload()
