"""All that a run decides and checks before its first step: data, model, and training arguments."""

import logging
from dataclasses import dataclass, fields
from typing import Any

from datasets import Dataset, DatasetDict, IterableDataset

from ..data.bad_images import check_readable
from ..data.census import hashes_of
from ..data.duplicates import copies_in, copy_groups, warn_of_copies
from ..data.loading import DATA_OPTIONS, Source, find_data
from ..data.summary import describe
from ..hardware import device_named
from ..hub.loading import is_adapter, preset_family, saved_family
from ..models.auto import Family
from ..models.base_processor import VisionImageProcessor
from ..models.errors import InputError
from ..outputs.ownership import REPORT_FILES, STATE_NAME
from ..tasks import model_class_for
from ..tasks.task import Learning, Model, Task
from ..training.arguments import VisionTrainingArguments
from ..training.console import say
from ..training.processes import num_launched
from ..training.resuming import check_classes, check_task, with_split_of
from .defaults import with_defaults
from .loading import Device
from .run_folder import RunFolder
from .starting import new_model, pretrained_model, resumed_model

logger = logging.getLogger(__name__)


@dataclass
class Plan:
    task: Task
    model: Model
    processor: VisionImageProcessor
    args: VisionTrainingArguments
    train: Dataset | IterableDataset
    held_out: dict[str, Dataset]
    settings: dict[str, Any]  # with the defaults filled in


def plan_run(
    task: Task,
    data: Source,
    folder: RunFolder,
    source: str,
    device: Device,
    class_names: list[str] | None,
    options: dict[str, Any],
) -> Plan:
    checkpoint, preset = folder.checkpoint, preset_family(source)
    family = preset or saved_family(source, task.model_classes)
    model_class = model_class_for(task, family)
    training, loading, overrides = _sort_options(options, family)
    place = None if device is None else device_named(device)
    if place is not None and place.type != "cpu" and (training.get("use_cpu") or (place.index and num_launched() > 1)):
        raise InputError(f"device={device} goes with neither use_cpu nor several processes, which each take a GPU")
    if training.get("lora_rank") and preset:
        raise InputError(f"lora_rank adapts a trained model, but {source} is an untrained preset")
    if loading.get("streaming") and training.get("max_steps", 0) < 1:
        raise InputError("a stream has no known length, so streaming needs max_steps")
    folder.check_not_source(source, needs_source=bool(training.get("lora_rank")))
    folder.output.check(_file_names(task, family, model_class, training))
    if checkpoint is not None:
        check_task(checkpoint, task.name, model_class)

    found = find_data(data, **task.learning.data_options | loading)
    splits = found.splits
    if "train" not in splits:
        raise InputError(f"the data has no train split, only {', '.join(splits)}")
    splits = splits if checkpoint is None else with_split_of(checkpoint, splits)
    say(f"Read as {found.layout}, since {found.why}.\n{describe(splits)}")
    if stored := {name: split for name, split in splits.items() if isinstance(split, Dataset)}:
        hashes = hashes_of(list(stored.values()))
        warn_of_copies(copies_in(stored, hashes, copy_groups(hashes)))
    named = {"id2label": dict(enumerate(class_names))} if class_names else {}
    start = None if preset and not checkpoint else family.config_class.from_pretrained(checkpoint or source)
    settings = overrides | task.learning.config_for(splits, found.legend, overrides | named, start)
    seed: int = training.setdefault("seed", int(VisionTrainingArguments.seed))
    if checkpoint is not None and "id2label" in settings:
        check_classes(checkpoint, list(settings["id2label"].values()), task.learning.renumbers_classes)
    if checkpoint is not None and not is_adapter(checkpoint):
        model, processor = resumed_model(family, model_class, checkpoint, settings)
    elif preset:
        model, processor = new_model(family, model_class, source, splits["train"], settings, seed)
    else:
        model, processor = pretrained_model(
            family, model_class, source, settings, seed, task.learning.renumbers_classes
        )

    learning = task.learning(model.config, processor)
    held_out = _held_out_splits(learning, splits)
    if not loading.get("skip_bad_images"):  # training would meet these files last
        for name, dataset in held_out.items():
            check_readable(dataset, name)
    training = with_defaults(
        training, task, learning, not preset, splits["train"], "validation" in held_out, checkpoint
    )
    placed: dict[str, Any] = {"use_cpu": True} if place is not None and place.type == "cpu" else {}
    if training.get("push_to_hub") and folder.work != folder.path:
        placed["hub_model_id"] = training.get("hub_model_id") or folder.path.absolute().name
    args = VisionTrainingArguments(output_dir=str(folder.work), **training | placed)
    if place is not None and place.type != "cpu" and num_launched() == 1 and place.type != "mps":
        args._place_on(place)
    return Plan(task, model, processor, args, splits["train"], held_out, loading | overrides | training)


def _file_names(task: Task, family: Family, model_class: type[Model], training: dict[str, Any]) -> list[str]:
    """What the run will write, but for the card and the recipe, which give way to the user's."""
    names = [file.name for part in (model_class, family.processor_class) for file in part._code_files()]
    names += ["config.json", "training_args.bin", STATE_NAME, "results.json", "curves.png"]
    names += [f"report/{name}" for name in REPORT_FILES] * task.has_report + ["samples.png"] * bool(
        task.num_card_samples
    )
    return names + ["adapter/config.json"] * bool(training.get("lora_rank"))


def _sort_options(options: dict[str, Any], family: Family) -> tuple[dict[str, Any], ...]:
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


def _held_out_splits(learning: Learning, splits: DatasetDict) -> dict[str, Dataset]:
    held_out = {name: dataset for name, dataset in splits.items() if name != "train" and learning.can_score(dataset)}
    for name in splits.keys() - held_out.keys() - {"train"}:
        logger.warning(f"The {name} split has nothing to score against, and is not used.")
    if "test" in held_out:
        learning.rows(held_out["test"])  # a mismatch should stop the run now, not after training
    return held_out
