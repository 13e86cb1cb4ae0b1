"""A model as the user gives it, by name or in memory, with its processor and its task."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch
from torch import nn

from ..hardware import resolve_device
from ..hub.loading import load_processor, load_weights, resolve_model_path, saved_class
from ..models.base_model import VisionPreTrainedModel
from ..models.base_processor import VisionImageProcessor
from ..models.errors import InputError
from . import task_of
from .base.inference import TaskInference
from .base.task import Task


class HoldsModel(Protocol):
    """A `Run` or a `Predictor`."""

    model: Any
    processor: Any


ModelSource: TypeAlias = str | os.PathLike | nn.Module | HoldsModel
Device: TypeAlias = str | torch.device | None


class LoadedModel(NamedTuple):
    model: VisionPreTrainedModel
    processor: VisionImageProcessor
    task: Task | None  # None for a backbone

    def trained_task(self) -> Task:
        if self.task is None:
            name = self.model.name_or_path or type(self.model).__name__
            raise InputError(
                f"{name} is a backbone with no trained head; train one, use embed or probe, or predict with a gallery"
            )
        return self.task

    def make_inference(self) -> TaskInference:
        inference_class = TaskInference if self.task is None else self.task.inference
        return inference_class(self.model.config, self.processor)


def is_named(source: object) -> bool:
    """Whether `source` is a folder or a Hub id, and not an object in memory."""
    return isinstance(source, str | os.PathLike)


def load_model(
    source: ModelSource,
    processor: VisionImageProcessor | None = None,
    device: Device = None,
    optimize: str | None = None,
    calibration_data: Any = None,
    **config_fields: Any,
) -> LoadedModel:
    """`config_fields` override the config for scoring. A model in memory is not changed, and keeps its device."""
    if optimize is None and calibration_data is not None:
        raise InputError("calibration_data is for optimize=fast")
    if isinstance(source, str | os.PathLike):
        loaded = _load_saved(source, processor, device, config_fields)
    elif config_fields:
        with as_saved_model(source, processor) as folder:
            loaded = _load_saved(folder, None, device, config_fields)
    else:
        loaded = _take_from_memory(source, processor, device)
    if optimize is None:
        return loaded

    from ..speed.optimizing import inference_copy, optimize_in_place  # the engines are slow to import

    # Replacing the model frees the loaded weights before an engine needs room.
    loaded = loaded._replace(model=inference_copy(loaded.model))
    optimize_in_place(loaded.model, optimize, calibration_data, loaded.processor)
    return loaded


def _load_saved(
    name: str | os.PathLike, processor: VisionImageProcessor | None, device: Device, config_fields: dict[str, Any]
) -> LoadedModel:
    target_device = resolve_device(device)
    source = resolve_model_path(name)
    family, model_class = saved_class(source)
    known_names = {field.name for field in family.config_class.own_fields()}
    known_fields = {name: value for name, value in config_fields.items() if name in known_names}
    model = load_weights(model_class, source, **known_fields).to(target_device)
    task = task_of(model)
    if task is not None:
        task.check_values(config_fields, task.evaluate_options)
    if config_fields and model.untrained_keys:
        asked = ", ".join(f"{name}={value}" for name, value in config_fields.items())
        raise InputError(f"{source} has no trained weights for {asked}")
    processor = load_processor(family, source) if processor is None else copy.copy(processor)
    return LoadedModel(model, processor, task)


def _take_from_memory(source: Any, processor: VisionImageProcessor | None, device: Device) -> LoadedModel:
    model, processor = _unwrap(source, processor)
    if device is not None:
        target_device = torch.empty(0, device=resolve_device(device)).device  # this fills in the device's index
        if target_device != model.device:
            model = copy.deepcopy(model).to(target_device)
    return LoadedModel(model, processor, task_of(model))


def _unwrap(source: Any, processor: VisionImageProcessor | None) -> tuple[VisionPreTrainedModel, VisionImageProcessor]:
    """The plain model inside a `Run`, a `Predictor` or a PEFT wrapper, and a copy of its processor."""
    model = source
    if not isinstance(source, nn.Module):
        model = getattr(source, "model", source)
        processor = processor or getattr(source, "processor", None)
    if hasattr(model, "merge_and_unload"):
        model = copy.deepcopy(model.base_model).merge_and_unload()
    if not isinstance(model, VisionPreTrainedModel):
        raise InputError(f"model is a folder, a Hub id or one of this package's models, not a {type(model).__name__}")
    if not isinstance(processor, VisionImageProcessor):
        raise InputError("a model in memory needs its image processor, one of this package's, as processor=")
    return model, copy.copy(processor)


@contextmanager
def as_saved_model(source: ModelSource, processor: VisionImageProcessor | None) -> Iterator[str]:
    """Yield the model's folder or Hub id. A model in memory is saved to a temporary folder, and is left as it was."""
    if isinstance(source, str | os.PathLike):
        if processor is not None:
            raise InputError("processor is for a model in memory; a saved model has its own")
        yield resolve_model_path(source)
        return
    model, processor = _unwrap(source, processor)
    with TemporaryDirectory() as folder:
        shallow_copy = copy.copy(model)  # saving writes to the config
        shallow_copy.config = copy.deepcopy(model.config)
        shallow_copy.save_pretrained(folder)
        processor.save_pretrained(folder)
        yield folder


def model_input_files(source: ModelSource) -> list[Path]:
    """The files of a model's folder, which no output may replace."""
    if not isinstance(source, str | os.PathLike):
        return []
    folder = Path(source).expanduser()
    if not folder.is_dir():
        return []
    return [*folder.glob("*.json"), *folder.glob("*.safetensors")]
