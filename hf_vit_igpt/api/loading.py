"""A model as the user gives it, by name or in memory, ready to run."""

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
from ..tasks import task_of
from ..tasks.task import Task


class HoldsModel(Protocol):
    """A `Run` or a `Predictor`."""

    model: Any
    processor: Any


ModelSource: TypeAlias = str | os.PathLike | nn.Module | HoldsModel
Device: TypeAlias = str | torch.device | None


class Loaded(NamedTuple):
    model: VisionPreTrainedModel
    processor: VisionImageProcessor
    task: Task | None

    def trained_task(self) -> Task:
        if self.task is None:
            name = self.model.name_or_path or type(self.model).__name__
            raise InputError(f"{name} is a backbone with no trained head; train one, or use embed or probe")
        return self.task


def is_named(source: ModelSource) -> bool:
    return isinstance(source, str | os.PathLike)


def _in_memory(
    source: Any, processor: VisionImageProcessor | None
) -> tuple[VisionPreTrainedModel, VisionImageProcessor]:
    if not isinstance(source, nn.Module):
        source, processor = getattr(source, "model", source), processor or getattr(source, "processor", None)
    if hasattr(source, "merge_and_unload"):
        source = copy.deepcopy(source.base_model).merge_and_unload()
    if not isinstance(source, VisionPreTrainedModel):
        raise InputError(f"model is a folder, a Hub id or one of this package's models, not a {type(source).__name__}")
    if not isinstance(processor, VisionImageProcessor):
        raise InputError("a model in memory needs its image processor, one of this package's, as processor=")
    return source, copy.copy(processor)


def load_model(
    source: ModelSource,
    processor: VisionImageProcessor | None = None,
    device: Device = None,
    optimize: str | None = None,
    calibration_data: Any = None,
    **fields: Any,
) -> Loaded:
    """`fields` override the config for scoring. A model in memory is not changed, and keeps its device."""
    if optimize is None and calibration_data is not None:
        raise InputError("calibration_data is for optimize=fast")
    if isinstance(source, str | os.PathLike):
        place, source = resolve_device(device), resolve_model_path(source)
        family, model_class = saved_class(source)
        known = {field.name for field in family.config_class.own_fields()}
        model = load_weights(model_class, source, **{name: fields[name] for name in fields.keys() & known}).to(place)
        task = task_of(model)
        if task is not None:
            task.check_options(fields, task.evaluate_options)
        if fields and model.untrained_keys:
            asked = ", ".join(f"{name}={value}" for name, value in fields.items())
            raise InputError(f"{source} has no trained weights for {asked}")
        processor = copy.copy(processor) or load_processor(family, source)
    elif fields:
        with as_saved_model(source, processor) as folder:
            return load_model(folder, None, device, optimize, calibration_data, **fields)
    else:
        model, processor = _in_memory(source, processor)
        if device is not None and torch.empty(0, device=resolve_device(device)).device != model.device:
            model = copy.deepcopy(model).to(device)
        task = task_of(model)
    if optimize is not None:
        from .optimize import inference_copy, optimize_in_place  # the engines load only for those who ask

        model = inference_copy(model)  # the loaded weights are freed before an engine needs room
        optimize_in_place(model, optimize, calibration_data, processor)
    return Loaded(model, processor, task)


@contextmanager
def as_saved_model(source: ModelSource, processor: VisionImageProcessor | None) -> Iterator[str]:
    """The model's folder or name. One in memory gets a temporary folder, so that work on it leaves it as it was."""
    if isinstance(source, str | os.PathLike):
        if processor is not None:
            raise InputError("processor is for a model in memory; a saved model has its own")
        yield resolve_model_path(source)
        return
    with TemporaryDirectory() as folder:
        model, processor = _in_memory(source, processor)
        twin = copy.copy(model)  # saving writes to the config
        twin.config = copy.deepcopy(model.config)
        twin.save_pretrained(folder)
        processor.save_pretrained(folder)
        yield folder


def files_of(source: ModelSource) -> list[Path]:
    """Those that no output may replace."""
    folder = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
    return [*folder.glob("*.json"), *folder.glob("*.safetensors")] if folder and folder.is_dir() else []
