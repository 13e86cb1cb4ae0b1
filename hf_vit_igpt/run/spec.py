"""The first stage: sort what `train` was given, and make every refusal that needs no data."""

import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from ..console import print_status
from ..data.loading import DATA_OPTIONS, Source
from ..distributed import world_size
from ..hardware import COMMAND_STARTED, process_device, resolve_device
from ..hub.loading import ModelClass, is_adapter, preset_family, saved_family
from ..models.auto import Family
from ..models.base_processor import VisionImageProcessor
from ..models.errors import InputError, UnusedOptionError
from ..outputs.folders import OutputFolder
from ..outputs.integrity import STATE_NAME
from ..outputs.ownership import OUT_OF_FOLD_NAME, PAGE_NAME, RESULTS_NAME, SPLIT_NAME
from ..ranges import NOT_NEGATIVE
from ..tasks import TASKS, model_class_for
from ..tasks.base.task import Task
from ..tasks.base.training import Recipe, RunRequest, TaskTraining
from ..tasks.loading import Device, ModelSource, as_saved_model
from ..training.arguments import VisionTrainingArguments
from ..training.distillation import Teacher
from ..training.resuming import check_task
from ..training.stock_arguments import try_stock_arguments
from ..training.token_cache import TokenCache
from .folder import RunFolder
from .resumed_options import merge_options, read_back_recipe
from .source_names import name_of
from .unused_options import check_head_reads, check_options_have_effect

# A recipe may set these, and None turns them off. For any other option, None is the same as not giving it.
_TURNED_OFF_BY_NONE = ("save_total_limit", "ema_decay", "head_learning_rate", "backbone_learning_rate", "patch_dropout")
# The arguments of `train` that are no training argument, data option, config field or option of a task.
_RUN_OPTIONS = ("model", "data", "class_names", "folds", "teacher", "unlabelled_data")
_HOLD_OUT_OPTIONS = ("validation_fraction", "validation_share")
_NEED_EVALUATIONS = (
    "eval_steps",
    "eval_delay",
    "eval_on_start",
    "early_stopping_patience",
    "load_best_model_at_end",
    "metric_for_best_model",
)


@dataclass(frozen=True, kw_only=True)
class RunSpec:
    task: Task
    folder: RunFolder
    request: RunRequest
    device: Device  # as the user named it
    options: Mapping[str, Any]  # the user's, with those that a resumed run read back
    given_names: frozenset[str]  # of the options that this command gave
    given_arguments: Mapping[str, Any]  # the training arguments among those
    saved_recipe: Recipe | None  # of the checkpoint that is resumed

    data: Source
    data_options: Mapping[str, Any]
    class_names: list[str] | None
    folds: int | None  # as the user gave them; `request.folds` has the default too

    model_name: str | None  # as the user gave it; None for a model in memory
    source: str  # a preset, a folder or a Hub id
    family: Family
    model_class: ModelClass
    teacher: Teacher | None
    unlabelled_data: Source | None

    @property
    def seed(self) -> int:
        return self.request.training_arguments.get("seed", int(VisionTrainingArguments.seed))

    def make_task_training(self) -> TaskTraining:
        return self.task.training(self.task.data, self.request)


@dataclass(frozen=True, kw_only=True)
class _SortedOptions:
    task_options: dict[str, Any]
    training_arguments: dict[str, Any]
    data_options: dict[str, Any]
    config_fields: dict[str, Any]


def find_deadline(time_limit: float | None) -> float | None:
    """By `time.monotonic`. A command's time counts from the start of its process."""
    if time_limit is None:
        return None
    return (COMMAND_STARTED.get() or time.monotonic()) + time_limit


def parse_spec(
    task: Task,
    data: Source,
    folder: RunFolder,
    given: Mapping[str, Any],
    *,
    processor: VisionImageProcessor | None,
    device: Device,
    cleanup: ExitStack,
) -> RunSpec:
    """`given` has the keywords of `train`. `cleanup` deletes the temporary copy of a model that was given in memory."""
    given = {name: _as_plain_value(value) for name, value in _without_unset(given).items()}
    saved = read_back_recipe(task.name, folder)
    options = merge_options(folder.checkpoint, saved, given)
    deadline = find_deadline(options.get("time_limit"))

    model: ModelSource = options.get("model") or folder.checkpoint or task.default_model_for(options)
    if "model" not in given and folder.checkpoint is None:
        print_status(f"No model was named, so this run starts from {model}.")
    source = cleanup.enter_context(as_saved_model(model, processor))
    family = _find_family(task, source, folder.checkpoint)
    model_class = model_class_for(task, family)
    if folder.checkpoint is not None:
        check_task(folder.checkpoint, task.name, model_class)

    sorted_options = _sort_options(options, task, family)
    arguments = sorted_options.training_arguments
    given_arguments = {name: value for name, value in arguments.items() if name in given}
    _check_device(device, arguments)
    _check_config_fields(task, model_class, sorted_options.config_fields, given)
    request = RunRequest(
        task_options=sorted_options.task_options,
        training_arguments=arguments,
        config_fields=sorted_options.config_fields,
        is_pretrained=preset_family(source) is None,
        is_resumed=folder.checkpoint is not None,
        has_teacher="teacher" in options,
        is_streaming=bool(options.get("streaming")),
        deadline=deadline,
        device=process_device("cpu" if arguments.get("use_cpu") else device),
        num_workers=arguments.get("dataloader_num_workers"),
        open_token_cache=TokenCache,
    )
    request = replace(request, folds=_choose_folds(task, request, options))
    _check_request(task, request, options, source)
    check_options_have_effect(task, given_arguments, request.is_resumed)
    try_stock_arguments(arguments, given_arguments.keys())
    folder.check_not_source(source, needs_source=bool(arguments.get("lora_rank")))
    folder.check_not_teacher(name_of(options.get("teacher")))
    OutputFolder(folder.path).check(_output_names(task, family, model_class, arguments))

    saved_recipe = None
    if folder.checkpoint is not None and saved:
        sorted_saved = _sort_options(saved, task, family)
        saved_recipe = Recipe(
            training_arguments=sorted_saved.training_arguments, task_options=sorted_saved.task_options
        )
    return RunSpec(
        task=task,
        folder=folder,
        request=request,
        device=device,
        options=options,
        given_names=frozenset(given),
        given_arguments=given_arguments,
        saved_recipe=saved_recipe,
        data=data,
        data_options=sorted_options.data_options,
        class_names=options.get("class_names"),
        folds=options.get("folds"),
        model_name=name_of(model),
        source=source,
        family=family,
        model_class=model_class,
        teacher=Teacher.load(options["teacher"], task, request.device) if request.has_teacher else None,
        unlabelled_data=options.get("unlabelled_data"),
    )


def _as_plain_value(value: Any) -> Any:
    """An array, such as scikit-learn's class weights, can be neither compared with a default nor saved in a recipe."""
    return value.tolist() if isinstance(value, np.ndarray | np.generic | Tensor) else value


def _without_unset(given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in given.items() if value is not None or name in _TURNED_OFF_BY_NONE}


def _find_family(task: Task, source: str, checkpoint: Path | None) -> Family:
    if preset_family(source) is None and checkpoint is not None and not is_adapter(checkpoint):
        return saved_family(str(checkpoint), task.model_classes)  # the model that the run started from may be gone
    return preset_family(source, task.model_classes) or saved_family(source, task.model_classes)


def _sort_options(options: Mapping[str, Any], task: Task, family: Family) -> _SortedOptions:
    rest = {name: value for name, value in options.items() if name not in _RUN_OPTIONS}

    def take(names: Any) -> dict[str, Any]:
        return {name: rest.pop(name) for name in names if name in rest}

    task_options = take(option.name for any_task in TASKS for option in any_task.train_options)
    task.check_values(task_options, task.train_options)
    for option in task.train_options:  # giving an option's default is the same as not giving it
        if option.name in task_options and task_options[option.name] == option.default:
            del task_options[option.name]
    sorted_options = _SortedOptions(
        task_options=task_options,
        training_arguments=take(field.name for field in fields(VisionTrainingArguments)),
        data_options=take(DATA_OPTIONS),
        config_fields=take(field.name for field in family.config_class.own_fields()),
    )
    if rest:
        raise InputError(f"{', '.join(rest)}: not a training argument, a data option or a field of {family.name}")
    return sorted_options


def _check_config_fields(
    task: Task, model_class: ModelClass, config_fields: Mapping[str, Any], given: Mapping[str, Any]
) -> None:
    """No field with a fractional value may be negative. The config checks all else, once the data has had its say."""
    for name, value in config_fields.items():
        if isinstance(value, float):
            NOT_NEGATIVE.check(name, value)
    check_head_reads(task, model_class, config_fields.keys() & given.keys())


def _check_device(device: Device, arguments: Mapping[str, Any]) -> None:
    if device is None:
        return
    named = resolve_device(device)
    if named.type != "cpu" and (arguments.get("use_cpu") or (named.index and world_size() > 1)):
        raise InputError(f"device={named} goes with neither use_cpu nor several processes, which each take a GPU")


def _choose_folds(task: Task, request: RunRequest, options: Mapping[str, Any]) -> int | None:
    """The task's default applies unless the user asks for a validation split, or for none, or folds cannot run."""
    if "folds" in options or request.is_resumed:
        return options.get("folds")
    if any(name in options for name in _HOLD_OUT_OPTIONS) or _evaluates_while_training(request.training_arguments):
        return None
    if request.is_streaming or world_size() > 1:
        return None
    return task.training(task.data, request).default_folds()


def _evaluates_while_training(arguments: Mapping[str, Any]) -> bool:
    if "eval_strategy" in arguments:
        return arguments["eval_strategy"] != "no"
    return arguments.get("save_strategy") == "best" or any(arguments.get(name) for name in _NEED_EVALUATIONS)


def _check_request(task: Task, request: RunRequest, options: Mapping[str, Any], source: str) -> None:
    if options.get("lora_rank") and not request.is_pretrained:
        raise InputError(f"lora_rank adapts a trained model, but {source} is an untrained preset")
    if request.is_streaming and options.get("max_steps", 0) < 1 and request.deadline is None:
        raise InputError("a stream has no known length, so streaming needs max_steps or time_limit")
    if "folds" in options:
        _check_folds(task, request, options)
    if "unlabelled_data" in options and not request.has_teacher:
        raise InputError("unlabelled_data needs a teacher; without one, pre-train on those images first")
    if request.has_teacher and not task.takes_teacher:
        raise InputError(f"teacher does not apply to the {task.name} task")
    if request.has_teacher and request.is_streaming:
        raise InputError("a teacher does not go with streaming")
    task.training(task.data, request).check_request()


def _check_folds(task: Task, request: RunRequest, options: Mapping[str, Any]) -> None:
    if not task.training.supports_folds:
        raise UnusedOptionError("folds", f"does not apply to the {task.name} task")
    if request.is_streaming or world_size() > 1:
        raise InputError("folds needs stored data, and runs in one process")
    if any(options.get(name) for name in _HOLD_OUT_OPTIONS) and not request.is_resumed:
        raise InputError("folds score every image, so no validation_fraction is held out; give one or the other")
    if _evaluates_while_training(request.training_arguments):
        raise InputError(
            "with folds, the last run trains on every image, so it has no validation split to evaluate or to stop by"
        )


def _output_names(task: Task, family: Family, model_class: ModelClass, arguments: Mapping[str, Any]) -> list[str]:
    """What the run will write, but for the card and the recipe, which give way to the user's."""
    code_files = [*model_class._code_files(), *family.processor_class._code_files()]
    names = [file.name for file in code_files]
    names += ["config.json", "training_args.bin", STATE_NAME, RESULTS_NAME, "curves.png", SPLIT_NAME]
    if task.training.supports_folds:
        names.append(OUT_OF_FOLD_NAME)
    names += [f"report/{name}" for name in (PAGE_NAME, *task.report_files, *task.data_report_files)]
    if task.num_card_samples or task.num_card_completions:
        names.append("samples.png")
    if arguments.get("lora_rank"):
        names.append("adapter/config.json")
    return names
