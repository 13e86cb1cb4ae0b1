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
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME

from ..hardware import ensure_writable_hub_cache
from ..hub_errors import explain_hub_errors
from ..models.auto import FAMILIES, Family
from ..models.base_model import VisionPreTrainedModel
from ..models.base_processor import VisionImageProcessor
from ..models.errors import InputError, NotFoundError, as_input_error
from ..models.remote_code import WEIGHT_FILES, is_hub_id
from ..outputs.folders import is_half_replaced

ModelClass = type[VisionPreTrainedModel]


def resolve_model_path(source: str | os.PathLike) -> str:
    """Expand `~`, and download `owner/name@revision` to a folder. Any other name comes back as it is."""
    ensure_writable_hub_cache()  # every name passes through here before anything is downloaded
    repo_id, _, revision = os.fspath(source).partition("@")
    if not revision or not is_hub_id(repo_id) or os.path.exists(source):
        return os.path.expanduser(source)
    with as_input_error(f"cannot load {source}", OSError), explain_hub_errors(os.fspath(source)):
        folder = snapshot_download(repo_id, revision=revision, allow_patterns=["*.json", "*.safetensors"])
        if not any(Path(folder).glob("*.safetensors")):
            # These are pickles, but transformers reads them with `weights_only`, which runs no code.
            snapshot_download(repo_id, revision=Path(folder).name, allow_patterns="pytorch_model*.bin")
    return folder


def read_config(source: str) -> dict[str, Any]:
    """The `config.json` of a folder or a Hub id, whichever library wrote it. It is empty if there is no such file."""
    with as_input_error(f"cannot load {source}", OSError, TypeError), explain_hub_errors(source):
        config, _ = PreTrainedConfig.get_config_dict(source)
    return config


def is_adapter(folder: str | os.PathLike) -> bool:
    return Path(folder, ADAPTER_CONFIG_NAME).is_file()


def _prefer_wanted(families: list[Family], wanted: Collection[ModelClass]) -> Family:
    for family in families:
        if any(model_class in wanted for model_class in family.models.values()):
            return family
    return families[0]


def preset_family(source: str, wanted: Collection[ModelClass] = ()) -> Family | None:
    """The family whose preset `source` names, unless a saved model has that path. `wanted` is as for `saved_family`."""
    if os.path.exists(Path(source, CONFIG_NAME)):
        return None
    families = [family for family in FAMILIES if source in family.config_class.presets]
    return _prefer_wanted(families, wanted) if families else None


def saved_family(source: str, wanted: Collection[ModelClass] = ()) -> Family:
    """The family that loads a saved model. Where several do, one that has a `wanted` class is preferred."""
    _check_names_saved_model(source)
    config = read_config(source)
    if not config:
        raise NotFoundError(f"{source} has no config.json; for a model on a branch, write {source}@BRANCH")
    model_type = config.get("model_type")
    families = [
        family
        for family in FAMILIES
        if model_type == family.config_class.model_type or model_type in family.config_class.foreign_types
    ]
    if not families:
        if "pretrained_cfg" in config:
            raise InputError(f"{source} is a timm model; run `hf-vit-igpt convert {source} --to native` first")
        raise InputError(f"{source} holds a {model_type!r} model, which this package cannot load")
    return _prefer_wanted(families, wanted)


def _check_names_saved_model(source: str) -> None:
    if preset_family(source):
        raise InputError(f"{source} is an untrained preset; give a model's folder or Hub id")
    if not os.path.isdir(source):
        if not is_hub_id(source):
            presets = ", ".join(dict.fromkeys(name for family in FAMILIES for name in family.config_class.presets))
            raise NotFoundError(f"{source} is no model folder, Hub id (owner/name) or preset ({presets})")
    elif not Path(source, CONFIG_NAME).exists():
        if is_half_replaced(Path(source)):
            raise NotFoundError(f"{source} is incomplete: the command that wrote it was stopped. Run that again")
        raise NotFoundError(f"{source} holds no model: it has no config.json")


def saved_class(source: str) -> tuple[Family, ModelClass]:
    """The class that a model was saved from or, if its family has none of that name, the bare backbone."""
    family = saved_family(source)
    architectures = family.config_class.from_pretrained(source).architectures or []
    for model_class in family.models.values():
        if model_class.__name__ in architectures:
            return family, model_class
    return family, family.models[AutoModel]


def load_processor(family: Family, source: str) -> VisionImageProcessor:
    with as_input_error(f"cannot load the image processor of {source}", OSError), explain_hub_errors(source):
        return family.processor_class.from_pretrained(source)


def load_weights(model_class: ModelClass, source: str, **overrides: Any) -> VisionPreTrainedModel:
    """Load in float32, whatever precision the file has: training needs it, and CPUs compute it fastest."""
    if is_adapter(source):
        raise InputError(f"{source} is a LoRA adapter; merge it with `hf-vit-igpt convert --to native`")
    _check_weights_are_readable(Path(source))
    damaged = f"the weights of {source} are damaged or incomplete"
    damage_errors = (SafetensorError, OSError, JSONDecodeError, pickle.UnpicklingError)
    with as_input_error(damaged, *damage_errors), explain_hub_errors(source):
        model = model_class.from_pretrained(source, dtype="float32", **overrides)
    # Tensors that are mapped from a file may be unaligned, and some CPUs then round differently than in training.
    for tensor in chain(model.parameters(), model.buffers()):
        tensor.data = tensor.data.clone()
    return model


def _check_weights_are_readable(folder: Path) -> None:
    """safetensors reports a file that this user may not read as a missing one."""
    for file in folder.glob("model*"):
        if WEIGHT_FILES.fullmatch(file.name) and file.is_file():
            with as_input_error(f"cannot read the weights of {folder}", PermissionError):
                file.open("rb").close()
