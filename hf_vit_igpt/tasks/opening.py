"""From a preset name, folder or Hub id to a model and its processor."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import snapshot_download
from safetensors import SafetensorError
from transformers import AutoModel, PreTrainedConfig

from ..data.loading import is_hub_id
from ..hardware import default_device
from ..models.auto import FAMILIES, Family
from ..speed.optimizing import optimize
from ..training.lora import is_adapter
from ..training.task import TASKS, Task, task_of, tasks_for

ModelSource = str | os.PathLike


class Opened(NamedTuple):
    model: Any
    task: Task


def located(source: str) -> str:
    """A name as typed, with ~ expanded and `owner/name@revision` downloaded."""
    name, _, revision = source.partition("@")
    if revision and is_hub_id(name) and not Path(source).exists():
        return snapshot_download(name, revision=revision, allow_patterns=["*.json", "*.safetensors"])
    return str(Path(source).expanduser()) if source.startswith("~/") else source


def task_named(name: str) -> type[Task]:
    if name not in TASKS:
        raise ValueError(f"unknown task {name!r}; the tasks are {', '.join(sorted(TASKS))}")
    return TASKS[name]


def preset_family(source: ModelSource) -> Family | None:
    """The family whose preset `source` names, unless a saved model has that path."""
    if (Path(source) / "config.json").exists():
        return None
    return next((family for family in FAMILIES if source in family.config_class.presets), None)


def saved_family(source: ModelSource, task: type[Task] | None = None) -> Family:
    """Of the families that open a saved model, the first that fits `task`, or else the first."""
    if preset_family(source):
        raise ValueError(f"{source} is an untrained preset; give a model's folder or Hub id")
    if not Path(source).is_dir():
        if not is_hub_id(source):
            presets = ", ".join(name for family in FAMILIES for name in family.config_class.presets)
            raise FileNotFoundError(f"{source} is no model folder, Hub id (owner/name) or preset ({presets})")
    elif not (Path(source) / "config.json").exists():
        raise FileNotFoundError(f"{source} holds no model: it has no config.json")
    try:
        saved, _ = PreTrainedConfig.get_config_dict(source)
    except OSError as error:
        if Path(source).is_dir():
            raise
        raise FileNotFoundError(
            f"{source} is no local folder, and the Hub did not give a model of that name"
        ) from error
    for family in sorted(FAMILIES, key=lambda family: task not in tasks_for(family)):
        if saved.get("model_type") in (family.config_class.model_type, *family.config_class.foreign_types):
            return family
    if not saved:
        raise FileNotFoundError(f"{source} has no config.json; for a model on a branch, write {source}@BRANCH")
    if "pretrained_cfg" in saved:
        raise ValueError(f"{source} is a timm model; run `hf-vit-igpt convert {source} --to native` first")
    raise ValueError(f"{source} holds a {saved.get('model_type')!r} model, which this package cannot open")


def model_class_for(family: Family, task: type[Task]) -> Any:
    if task not in tasks_for(family):
        fitting = [other.name for other in tasks_for(family)]
        raise ValueError(f"{family.name} does not fit the {task.name} task; its tasks are {', '.join(fitting)}")
    return family.models[task.auto_class]


def load_weights(model_class: Any, source: ModelSource, **overrides: Any) -> Any:
    """In float32, whatever precision the file has: training needs it, and processors compute it fastest."""
    if is_adapter(source):
        raise ValueError(f"{source} is a LoRA adapter; merge it with `hf-vit-igpt convert --to native`")
    try:
        return model_class.from_pretrained(source, dtype="float32", **overrides)
    except SafetensorError as error:
        raise ValueError(f"the weights of {source} are damaged or incomplete: {error}") from error


def saved_class(source: ModelSource) -> tuple[Family, Any]:
    family = saved_family(source)
    names = family.config_class.from_pretrained(source).architectures or []
    return family, next((kind for kind in family.models.values() if kind.__name__ in names), family.models[AutoModel])


def open_trained(source: ModelSource, mode: str | None = None, **scoring_fields: Any) -> Opened:
    """A model with a trained head, on the best device, and its task. `mode` is that of `optimize`."""
    family, model_class = saved_class(source)
    task_class = task_of(model_class)
    if task_class is None:
        raise ValueError(f"{source} is a backbone with no trained head; train one, or use embed or probe")
    task_class.check_options(scoring_fields, task_class.scoring_fields)
    model = load_weights(model_class, source, **scoring_fields).to(default_device())
    if scoring_fields and model.untrained_keys:
        asked = ", ".join(f"{name}={value}" for name, value in scoring_fields.items())
        raise ValueError(f"{source} has no trained weights for {asked}")
    if mode is not None:
        model = optimize(model, mode)
    return Opened(model, task_class(model.config, family.processor_class.from_pretrained(source)))


def open_as_saved(source: ModelSource) -> tuple[Any, Any]:
    """A model with or without a head, on the best device, and its processor."""
    family, model_class = saved_class(source)
    return load_weights(model_class, source).to(default_device()), family.processor_class.from_pretrained(source)
