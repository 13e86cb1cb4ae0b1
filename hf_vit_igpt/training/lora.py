"""Low-rank adapters, through `peft`."""

import copy
from pathlib import Path
from typing import Any

from torch import nn
from transformers.utils import ADAPTER_CONFIG_NAME

from ..extras import import_extra
from ..hub.loading import load_weights
from ..models.base_model import VisionPreTrainedModel
from ..models.errors import InputError
from ..models.logs import suppress_logs
from ..models.remote_code import read_json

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


def unwrap_lora(model: Any) -> VisionPreTrainedModel:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def merge_into_copy(peft_model: Any) -> VisionPreTrainedModel:
    return copy.deepcopy(peft_model.base_model).merge_and_unload()


def read_adapter_rank(folder: Path) -> int | None:
    """None if `folder` holds no adapter."""
    return read_json(folder / ADAPTER_CONFIG_NAME).get("r")


def merge_adapter(model_class: type[VisionPreTrainedModel], folder: str) -> VisionPreTrainedModel:
    """Load an adapter's base model with the config that lies beside the adapter, and merge the adapter into it."""
    peft = import_extra("peft", "lora")
    source = read_json(Path(folder, ADAPTER_CONFIG_NAME)).get("base_model_name_or_path")
    if not source:
        raise InputError(
            f"{folder} was trained on a model that had never been saved, so there is nothing to merge into"
        )
    with suppress_logs(VisionPreTrainedModel.__module__):  # the head is untrained only until the adapter fills it
        base = load_weights(model_class, source, config=folder)
    return peft.PeftModel.from_pretrained(base, folder).merge_and_unload()
