"""All that a run decides and checks before its first step: data, model, and training arguments."""

import logging
import math
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from datasets import Dataset, DatasetDict, IterableDataset, concatenate_datasets

from ..data.bad_images import check_readable
from ..data.label_maps import LabelMap
from ..data.loading import DATA_OPTIONS, Source, find_data
from ..data.splits import GROUP
from ..data.summary import describe
from ..data.workers import default_num_workers
from ..hardware import process_device, resolve_device
from ..hub.loading import is_adapter, preset_family, saved_family
from ..models.auto import Family
from ..models.base_processor import VisionImageProcessor
from ..models.errors import InputError
from ..outputs.ownership import LABEL_ISSUES_NAME, PAGE_NAME, REPORT_FILES, SPLIT_NAME, STATE_NAME
from ..tasks import model_class_for
from ..tasks.task import Model, Task, TaskData
from ..training.arguments import VisionTrainingArguments
from ..training.class_weights import resolve_class_weights
from ..training.console import print_status
from ..training.processes import num_processes_launched, of_first_process
from ..training.resuming import check_classes, check_task
from .defaults import for_hardware, with_defaults
from .loading import Device, ModelSource
from .methods import (
    CHOSEN_ONCE,
    FINETUNE,
    HEAD,
    MAX_STUDIED,
    Approach,
    has_own_recipe,
    has_strong_features,
    method_for,
)
from .run_folder import RunFolder
from .splitting import RunSplits, run_splits, split_settings
from .starting import new_model, pretrained_model, resumed_model
from .study import Study
from .teaching import Teacher, with_unlabelled

logger = logging.getLogger(__name__)


class Request(NamedTuple):
    """What `train` was asked for, beside the flags of the trainer, the data and the config."""

    device: Device = None
    class_names: list[str] | None = None
    method: str | None = None
    deadline: float | None = None  # by `time.monotonic`
    holds_out: bool = True  # or else every image outside the test split is trained on
    teacher: ModelSource | None = None
    unlabelled_data: Source | None = None


@dataclass
class Plan:
    task: Task
    model: Model
    processor: VisionImageProcessor
    args: VisionTrainingArguments
    train: Dataset | IterableDataset
    soft_labels: Dataset | None  # what is trained on in its place, under a teacher
    held_out: dict[str, Dataset]
    settings: dict[str, Any]  # with the defaults filled in
    method: str | None
    chose_validation: bool
    is_regrouped: bool
    study: Study | None
    refits_head: bool  # to the features after fine-tuning
    class_weights: torch.Tensor | None

    @property
    def num_workers(self) -> int | None:
        """For a pass over some of the images: none if training has none, and otherwise as many as suit that pass."""
        return None if self.args.dataloader_num_workers else 0


def plan_run(
    task: Task, data: Source, folder: RunFolder, source: str, request: Request, options: dict[str, Any]
) -> Plan:
    checkpoint, preset = folder.checkpoint, preset_family(source)
    family = preset or saved_family(source, task.model_classes)
    model_class = model_class_for(task, family)
    training, loading, overrides = sort_options(options, family)
    approach = Approach(method_for(request.method, task, options, checkpoint), request.deadline)
    approach.may_choose &= request.teacher is None
    _check(options, request, folder, source)
    place = process_device("cpu" if options.get("use_cpu") else request.device)
    teacher = _teacher(task, request, options, place)
    folder.output.check(_file_names(task, family, model_class, training))
    if checkpoint is not None:
        check_task(checkpoint, task.name, model_class)

    reading = task.data.data_options | loading | ({} if request.holds_out else {"validation_fraction": 0})
    splits, label_map = _read(data, reading, request.holds_out)
    given, chose_validation = splits["train"], isinstance(splits["train"], Dataset) and "validation" not in splits
    parted = RunSplits(splits, np.zeros(0, int), np.zeros(0, bool))
    if isinstance(given, Dataset) and not task.is_classifier:
        parted = run_splits(splits, None, reading, checkpoint, approach.seconds_left)
    named = {"id2label": dict(enumerate(request.class_names))} if request.class_names else {}
    start = None if preset and not checkpoint else family.config_class.from_pretrained(checkpoint or source)
    settings = overrides | task.data.config_for(parted.splits, label_map, overrides | named, start)
    if teacher is not None:
        teacher.order_for(list(settings["id2label"].values()), settings.get("problem_type"))
    seed: int = training.setdefault("seed", int(VisionTrainingArguments.seed))
    if checkpoint is not None and "id2label" in settings:
        check_classes(checkpoint, list(settings["id2label"].values()), task.data.renumbers_classes)
    resumed = checkpoint and not is_adapter(checkpoint) and resumed_model(family, model_class, checkpoint, settings)

    # A pretrained classifier's features inform the split, so they come first, also when a run is resumed.
    study, is_strong = None, False
    if not preset and (not resumed or task.is_classifier):
        model, processor = pretrained_model(family, model_class, source, settings, seed, task)
        is_strong = has_strong_features(model, task) and isinstance(given, Dataset)
    if is_strong or approach.method == HEAD:
        model.to(place)
        is_sized = "image_size" in overrides
        processor = (
            approach.resume(processor, resumed[1])
            if resumed
            else approach.resize_and_crop(model, processor, splits, is_sized)
        )
        study = approach.study(model, processor, task, given, training.get("dataloader_num_workers"))
    if isinstance(given, Dataset) and task.is_classifier:
        parted = _classifier_splits(splits, study if is_strong else None, reading, checkpoint, approach, place)
    print_status(describe(splits := parted.splits))
    weights, refits_head = None, False
    if study is not None:
        weights = _class_weights(training.get("class_weights"), task.data(model.config, processor), splits["train"])
        if approach.method == HEAD:
            study.give_head(model, parted.trained, parted.groups, weights)
        study.cross_validate(parted.groups, study.head_fit and study.head_fit.inverse_strength)
        # A saved head, or one that a teacher taught, knows more than the labels would tell a new one.
        is_new = not study.start.weight.any() and teacher is None
        refits_head = approach.method == FINETUNE and is_new and len(study.rows) == len(given)
    if resumed or preset:
        model, processor = resumed or new_model(family, model_class, source, splits["train"], settings, seed)

    task_data = task.data(model.config, processor)
    held_out, soft_labels = _held_out_splits(task_data, splits, loading.get("skip_bad_images", False)), None
    if teacher is not None:
        images = with_unlabelled(splits, request.unlabelled_data, loading)
        soft_labels = teacher.soft_labels(images, model.config, len(splits["train"]), approach.seconds_left / 2)
    duration, suited = task_data.defaults(not preset)
    if checkpoint is not None and folder.saved_option("method"):  # the data or the time may now suggest otherwise
        training = {name: value for name in CHOSEN_ONCE if (value := folder.saved_option(name))} | training
    elif refits_head and not has_own_recipe(options):
        duration, suited = approach.recipe(model, duration, suited)
    stepped = soft_labels or splits["train"]
    training = with_defaults(training, task, task_data, duration, suited, stepped, "validation" in held_out, checkpoint)
    machine = _for_machine(task, stepped, training, options, place, folder)
    args = _arguments(training | machine, request.device, folder)

    used = {name: value for name, value in training.items() if approach.method != HEAD or name in options}
    used = {"method": approach.method} | loading | overrides | used
    parts = task, model, processor, args, splits["train"], soft_labels, held_out, used, approach.method
    return Plan(*parts, chose_validation, parted.is_regrouped, study, refits_head, weights)


def _read(data: Source, reading: dict[str, Any], holds_out: bool) -> tuple[DatasetDict, LabelMap | None]:
    found = find_data(data, holds_out=False, **reading)
    splits: Any = found.splits
    if "train" not in splits:
        raise InputError(f"the data has no train split, only {', '.join(splits)}")
    if not holds_out and "validation" in splits:
        splits["train"] = concatenate_datasets([splits["train"], splits.pop("validation")])
    print_status(f"Read as {found.layout}, since {found.why}.")
    return splits, found.label_map


def _classifier_splits(
    given: DatasetDict,
    study: Study | None,
    reading: dict[str, Any],
    checkpoint: Path | None,
    approach: Approach,
    place: torch.device,
) -> RunSplits:
    """Look-alikes stay together, if the study read every image."""
    total, features = len(given["train"]), None
    if study is not None and len(study.rows) == total <= MAX_STUDIED:
        features = study.features.vectors.numpy()
    elif study and "validation" not in given and GROUP not in given["train"].features and split_settings(reading)[0]:
        why = "The time limit is too short" if total <= MAX_STUDIED else "There are too many images"
        logger.warning(f"{why} to look for bursts, which would flatter the validation score. If any, use group_by.")
    # Processes round differently and have their own clocks, so each might find another split.
    features, seconds = of_first_process((features, approach.seconds_left), place.type == "cpu")
    return run_splits(given, features, reading, checkpoint, seconds)


def _check(options: dict[str, Any], request: Request, folder: RunFolder, source: str) -> None:
    place = None if request.device is None else resolve_device(request.device)
    if (
        place is not None
        and place.type != "cpu"
        and (options.get("use_cpu") or (place.index and num_processes_launched() > 1))
    ):
        raise InputError(f"device={place} goes with neither use_cpu nor several processes, which each take a GPU")
    if preset_family(source) and (options.get("lora_rank") or request.method == HEAD):
        name = "method=head" if request.method == HEAD else "lora_rank"
        raise InputError(f"{name} adapts a trained model, but {source} is an untrained preset")
    if request.method == HEAD and (folder.checkpoint is not None or num_processes_launched() > 1):
        raise InputError("method=head takes no steps, so it neither resumes nor runs in several processes")
    if options.get("streaming") and options.get("max_steps", 0) < 1 and request.deadline is None:
        raise InputError("a stream has no known length, so streaming needs max_steps or time_limit")
    folder.check_not_source(source, needs_source=bool(options.get("lora_rank")))


def _teacher(task: Task, request: Request, options: dict[str, Any], place: torch.device) -> Teacher | None:
    if request.teacher is None:
        if request.unlabelled_data is not None:
            raise InputError("unlabelled_data needs a teacher; without one, pre-train on it with masked-patch")
        return None
    if not task.takes_teacher:
        raise InputError(f"teacher does not apply to the {task.name} task")
    if options.get("streaming") or request.method == HEAD:
        raise InputError("a teacher goes with neither streaming nor method=head")
    return Teacher.load(request.teacher, task, place)._replace(num_workers=options.get("dataloader_num_workers"))


def _for_machine(
    task: Task, images: Any, training: dict[str, Any], options: dict[str, Any], place: torch.device, folder: RunFolder
) -> dict[str, Any]:
    """A stream's order depends on its workers, so their number is put into `training`, which the recipe keeps."""
    if isinstance(images, Dataset):
        return for_hardware(options, task, place, default_num_workers(place, len(images)))
    workers = (
        folder.saved_option("dataloader_num_workers") if folder.checkpoint else default_num_workers(place, math.inf)
    )
    return for_hardware(options, task, place, training.setdefault("dataloader_num_workers", int(workers or 0)))


def _arguments(training: dict[str, Any], device: Device, folder: RunFolder) -> VisionTrainingArguments:
    place = None if device is None else resolve_device(device)
    placed: dict[str, Any] = {"use_cpu": True} if place is not None and place.type == "cpu" else {}
    if training.get("push_to_hub") and folder.work != folder.path:
        placed["hub_model_id"] = training.get("hub_model_id") or folder.path.absolute().name
    args = VisionTrainingArguments(output_dir=str(folder.work), **training | placed)
    if place is not None and place.type != "cpu" and num_processes_launched() == 1 and place.type != "mps":
        args._place_on(place)
    return args


def _class_weights(given: Any, task_data: TaskData, images: Dataset) -> torch.Tensor | None:
    if given is None:
        return None
    return resolve_class_weights(given, task_data.config, lambda: task_data.class_frequencies(task_data.rows(images)))


def _file_names(task: Task, family: Family, model_class: type[Model], training: dict[str, Any]) -> list[str]:
    """What the run will write, but for the card and the recipe, which give way to the user's."""
    names = [file.name for part in (model_class, family.processor_class) for file in part._code_files()]
    names += [
        "config.json",
        "training_args.bin",
        STATE_NAME,
        "results.json",
        "curves.png",
        SPLIT_NAME,
        f"report/{PAGE_NAME}",
    ]
    names += [f"report/{name}" for name in (*REPORT_FILES, LABEL_ISSUES_NAME)] * task.has_report + [
        "samples.png"
    ] * bool(task.num_card_samples or task.num_card_completions)
    return names + ["adapter/config.json"] * bool(training.get("lora_rank"))


def sort_options(options: dict[str, Any], family: Family) -> tuple[dict[str, Any], ...]:
    """Into training arguments, data options and config fields."""
    rest = dict(options)
    kinds = (
        [field.name for field in fields(VisionTrainingArguments)],
        DATA_OPTIONS,
        [field.name for field in family.config_class.own_fields()],
    )
    sorted_options = tuple({name: rest.pop(name) for name in names if name in rest} for names in kinds)
    if rest:
        raise InputError(f"{', '.join(rest)}: not a training argument, a data option or a field of {family.name}")
    return sorted_options


def _held_out_splits(task_data: TaskData, splits: DatasetDict, are_checked: bool) -> dict[str, Dataset]:
    held_out = {name: dataset for name, dataset in splits.items() if name != "train" and task_data.can_score(dataset)}
    for name in splits.keys() - held_out.keys() - {"train"}:
        logger.warning(f"The {name} split has nothing to score against, and is not used.")
    if "test" in held_out:
        task_data.rows(held_out["test"])  # a mismatch should stop the run now, not after training
    for name in () if are_checked else held_out:  # training would meet these files last
        check_readable(held_out[name], name)
    return held_out
