"""From a preset's name, a folder or a Hub id to a model and its processor."""

import os
import pickle
from collections.abc import Collection
from itertools import chain
from json import JSONDecodeError
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from safetensors import SafetensorError
from transformers import AutoModel, PreTrainedConfig
from transformers.utils import ADAPTER_CONFIG_NAME

from ..models.auto import FAMILIES, Family
from ..models.base_model import VisionPreTrainedModel
from ..models.base_processor import VisionImageProcessor
from ..models.errors import InputError, NotFoundError, as_input_error
from ..models.remote_code import is_hub_id
from ..outputs.folders import is_half_replaced

ModelClass = type[VisionPreTrainedModel]


def resolve_model_path(source: str | os.PathLike) -> str:
    """A name as typed, with ~ expanded and `owner/name@revision` downloaded."""
    name, _, revision = os.fspath(source).partition("@")
    with as_input_error(f"cannot load {source}", OSError):
        if not Path(source).exists() and revision and is_hub_id(name):
            folder = snapshot_download(name, revision=revision, allow_patterns=["*.json", "*.safetensors"])
            if not any(Path(folder).glob("*.safetensors")):  # transformers unpickles nothing but tensors
                snapshot_download(name, revision=Path(folder).name, allow_patterns="pytorch_model*.bin")
            return folder
    return os.path.expanduser(source)


def is_adapter(folder: str | os.PathLike) -> bool:
    return Path(folder, ADAPTER_CONFIG_NAME).is_file()


def preset_family(source: str) -> Family | None:
    """The family whose preset `source` names, unless a saved model has that path."""
    if Path(source, "config.json").exists():
        return None
    return next((family for family in FAMILIES if source in family.config_class.presets), None)


def saved_family(source: str, wanted: Collection[ModelClass] = ()) -> Family:
    """Of the families that load a saved model, the first that has a `wanted` class, or else the first."""
    if preset_family(source):
        raise InputError(f"{source} is an untrained preset; give a model's folder or Hub id")
    if not Path(source).is_dir():
        if not is_hub_id(source):
            presets = ", ".join(name for family in FAMILIES for name in family.config_class.presets)
            raise NotFoundError(f"{source} is no model folder, Hub id (owner/name) or preset ({presets})")
    elif not Path(source, "config.json").exists():
        if is_half_replaced(Path(source)):
            raise NotFoundError(f"{source} is incomplete: the command that wrote it was stopped. Run that again")
        raise NotFoundError(f"{source} holds no model: it has no config.json")
    with as_input_error(f"cannot load {source}", OSError, TypeError):
        try:
            saved, _ = PreTrainedConfig.get_config_dict(source)
        except OSError as error:
            if Path(source).is_dir():
                raise
            raise NotFoundError(
                f"{source} is no local folder, and the Hub did not give a model of that name"
            ) from error
    for family in sorted(FAMILIES, key=lambda family: not set(wanted) & set(family.models.values())):
        if saved.get("model_type") in (family.config_class.model_type, *family.config_class.foreign_types):
            return family
    if not saved:
        raise NotFoundError(f"{source} has no config.json; for a model on a branch, write {source}@BRANCH")
    if "pretrained_cfg" in saved:
        raise InputError(f"{source} is a timm model; run `hf-vit-igpt convert {source} --to native` first")
    raise InputError(f"{source} holds a {saved.get('model_type')!r} model, which this package cannot load")


def saved_class(source: str) -> tuple[Family, ModelClass]:
    family = saved_family(source)
    names = family.config_class.from_pretrained(source).architectures or []
    return family, next((kind for kind in family.models.values() if kind.__name__ in names), family.models[AutoModel])


def load_processor(family: Family, source: str) -> VisionImageProcessor:
    with as_input_error(f"cannot load the image processor of {source}", OSError):
        return family.processor_class.from_pretrained(source)


def load_weights(model_class: ModelClass, source: str, **overrides: Any) -> VisionPreTrainedModel:
    """In float32, whatever precision the file has: training needs it, and CPUs compute it fastest."""
    if is_adapter(source):
        raise InputError(f"{source} is a LoRA adapter; merge it with `hf-vit-igpt convert --to native`")
    damaged = f"the weights of {source} are damaged or incomplete"
    with as_input_error(damaged, SafetensorError, OSError, JSONDecodeError, pickle.UnpicklingError):
        model = model_class.from_pretrained(source, dtype="float32", **overrides)
    # Tensors that are mapped from a file may be unaligned, and some CPUs then round otherwise than in training.
    for tensor in chain(model.parameters(), model.buffers()):
        tensor.data = tensor.data.clone()
    return model
