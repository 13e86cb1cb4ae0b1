"""The data that `evaluate` scores, read and split as the model's own run read and split it."""

import logging
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset, DatasetDict, IterableDataset, concatenate_datasets
from huggingface_hub import snapshot_download

from ..console import print_status
from ..data.duplicate_search import Duplicates, find_duplicates
from ..data.groups import AUTOMATIC_GROUPINGS, LOOKALIKES, group_numbers, with_groups
from ..data.image_keys import image_keys
from ..data.loading import Source, find_data
from ..data.lookalikes import find_lookalikes
from ..data.origins import with_origins
from ..data.partitions import merge_groups
from ..data.sources.found import LoadedData
from ..data.split_record import SplitRecord
from ..data.split_settings import SPLIT_OPTIONS, split_settings
from ..data.splits import GROUP, SPLITS, split_name, strata, with_validation
from ..data.workers import read_batches
from ..hub_errors import explain_hub_errors
from ..models.errors import InputError, UnusedOptionError
from ..models.remote_code import is_hub_id
from ..outputs.ownership import SPLIT_NAME
from ..outputs.recipes import read_saved_recipe
from ..tasks.base.data import TaskData
from ..tasks.base.held_out import HeldOutPredictions
from ..tasks.base.inference import Model
from ..tasks.loading import LoadedModel, ModelSource
from .fold_record import decode_out_of_fold, read_fold_record
from .result import Run
from .source_names import is_same_source

logger = logging.getLogger(__name__)

_LABELS_PER_BATCH = 32
_NONE_HELD_OUT = "this model was trained on those images, and its run held none of them out for validation"

# Data options that describe a layout, and so also suit other data that is laid out the same way.
_LAYOUT_OPTIONS = (
    "layout",
    "image_pattern",
    "mask_pattern",
    "label_pattern",
    "label_separator",
    "uncertain_as",
    "decimal_mark",
    "good_class",
    "image_column",
    "label_column",
    "mask_column",
    "box_format",
)
# Data options that choose a part of one dataset.
_SELECTION_OPTIONS = ("include", "exclude", "data_config", "train_split")


@dataclass(frozen=True, kw_only=True)
class ScoredSplit:
    name: str  # `all` for data with no held-out split
    dataset: Dataset  # with a GROUP column, since a group counts about once in a score's interval
    is_leak: np.ndarray | None  # for each row: whether it is a copy of a training image
    out_of_fold: HeldOutPredictions | None = None  # to score in the model's place, as it was trained on these images


def load_split_to_score(
    source: ModelSource,
    loaded: LoadedModel,
    task_data: TaskData,
    data: Source,
    wanted_split: str | None,
    data_options: Mapping[str, Any],
) -> ScoredSplit:
    name = None if wanted_split is None else split_name(wanted_split) or wanted_split
    options = _reading_options(task_data, data_options, name)
    found = _read_for_model(data, options, _run_recipe(source, loaded), task_data, holds_out=name == "train")
    if found.label_map is not None:
        task_data.check_label_map(found.label_map)

    splits = with_origins(found)
    if name is None:
        name = _default_split(splits, task_data)
    # A run that was given `folds` has trained on the data's own validation split too.
    if name == "validation" and (name not in splits or _is_trained_on(loaded.model, splits[name])):
        out_of_fold = _find_out_of_fold(source, loaded.model, task_data, splits)
        if out_of_fold is not None:
            return ScoredSplit(name=name, dataset=out_of_fold.images, is_leak=None, out_of_fold=out_of_fold)
        if name in splits:
            raise InputError(_NONE_HELD_OUT)
        if isinstance(splits.get("train"), Dataset):
            splits = _with_validation_of_run(loaded.model, splits, options)
    if name not in splits:
        raise InputError(f"the data has no {wanted_split!r} split, only {', '.join(splits)}")
    dataset = splits[name]
    if isinstance(dataset, IterableDataset):
        raise InputError(
            "with streaming, evaluate scores only held-out splits: name the shards so, or pass --split validation"
        )
    if wanted_split is None and name == "train":
        name = "all"
    return _add_groups_and_leaks(name, dataset, found, loaded.model, data_options.get("group_by"))


def _add_groups_and_leaks(
    name: str, dataset: Dataset, found: LoadedData, model: Model, group_by: str | None
) -> ScoredSplit:
    # The same images as a run searches, so that its result is taken from the cache.
    stored = {split: images for split, images in found.splits.items() if isinstance(images, Dataset)}
    duplicates = find_duplicates(list(stored.values()))
    duplicate_groups = duplicates.groups_of(image_keys(dataset))
    groups = merge_groups(group_numbers(dataset), duplicate_groups)
    if group_by == LOOKALIKES and GROUP not in dataset.features:
        groups = merge_groups(groups, find_lookalikes(dataset, strata(dataset), model.device))
    is_leak = None
    if name != "train":
        is_leak = np.isin(duplicate_groups, _find_trained_groups(model, stored, duplicates, name))
    return ScoredSplit(name=name, dataset=with_groups(dataset, groups), is_leak=is_leak)


def _reading_options(task_data: TaskData, data_options: Mapping[str, Any], split: str | None) -> dict[str, Any]:
    options = {**task_data.data_options, **data_options}
    if split in ("train", "validation"):
        return options
    for option in SPLIT_OPTIONS:
        if data_options.get(option):
            raise UnusedOptionError(option, "would do nothing unless split is validation or train")
    if split is None:
        options["validation_fraction"] = 0
    if options.get("group_by") in AUTOMATIC_GROUPINGS:
        del options["group_by"]  # the training images are not split, so only the scored images are grouped, later
    return options


def _find_trained_groups(
    model: Model, splits: Mapping[str, Dataset], duplicates: Duplicates, scored_name: str
) -> np.ndarray:
    """The duplicate groups that hold a training image: one in the model's record, or in the data's own train split."""
    trained = [np.zeros(0, np.int64)]
    if "train" in splits and scored_name in splits:
        trained.append(duplicates.groups_by_split(splits)["train"])
    record = _find_local_record(model)
    if record is not None:
        trained.append(duplicates.groups[np.isin(duplicates.keys, record.train_keys)])
    return np.concatenate(trained)


def _find_local_record(model: Model) -> SplitRecord | None:
    record = SplitRecord.attached_to(model)
    folder = Path(model.name_or_path)
    if record is None and model.name_or_path and (folder / SPLIT_NAME).is_file():
        return SplitRecord.load(folder, splits={})
    return record


def _is_trained_on(model: Model, dataset: Dataset) -> bool:
    record = _find_local_record(model)
    return record is not None and bool(record.is_trained_only(image_keys(dataset)).all())


def _find_out_of_fold(
    source: ModelSource, model: Model, task_data: TaskData, splits: Mapping[str, Dataset]
) -> HeldOutPredictions | None:
    """The predictions that the model's run made for this data's images, with the labels that the data has now."""
    folder = Path(model.name_or_path)
    record = None
    if isinstance(source, Run):
        record = source._fold_record
    elif model.name_or_path and not folder.name.startswith("checkpoint-"):  # theirs are not about their own weights
        record = read_fold_record(folder)
    parts = [splits[name] for name in ("train", "validation") if isinstance(splits.get(name), Dataset)]
    if record is None or not parts:
        return None
    out_of_fold = decode_out_of_fold(record, concatenate_datasets(parts))
    if out_of_fold is None:
        return None

    num_images = sum(map(len, parts))
    num_scored = len(out_of_fold.images)
    text = "The model was trained on these images, so its run's out-of-fold predictions are scored in its place."
    if num_scored < num_images:
        text += f" The data's {num_images - num_scored:,} other images are left out."
    print_status(text)
    rows = task_data.rows(out_of_fold.images)
    batches = read_batches(rows, _LABELS_PER_BATCH, task_data.collate, "Reading labels", model.device)
    return replace(out_of_fold, labels=torch.cat([batch["labels"] for batch in batches]))


def _run_recipe(source: ModelSource, loaded: LoadedModel) -> Mapping[str, Any]:
    if isinstance(source, Run):
        return source._recipe
    if not os.path.isdir(loaded.model.name_or_path):
        return {}
    folder = Path(loaded.model.name_or_path)
    if folder.name.startswith("checkpoint-"):
        folder = folder.parent
    return read_saved_recipe(folder, loaded.trained_task().name)


def _read_for_model(
    data: Source, options: Mapping[str, Any], recipe: Mapping[str, Any], task_data: TaskData, holds_out: bool
) -> LoadedData:
    """Where the data leaves a choice, such as among columns of numbers, the model may decide it."""
    try:
        return _read_like_the_run(data, options, recipe, holds_out)
    except InputError:
        fallback = {name: value for name, value in task_data.fallback_data_options().items() if not options.get(name)}
        if fallback:
            with suppress(InputError):
                return find_data(data, holds_out=holds_out, inherited=fallback, **{**options, **fallback})
        raise


def _read_like_the_run(
    data: Source, options: Mapping[str, Any], recipe: Mapping[str, Any], holds_out: bool
) -> LoadedData:
    """Use the options with which the run read its data, unless the user says how to read this data."""
    is_told_how = any(options.get(name) is not None for name in (*_LAYOUT_OPTIONS, *_SELECTION_OPTIONS))
    if is_told_how or not isinstance(data, str | os.PathLike):
        return find_data(data, holds_out=holds_out, **options)

    is_same_data = bool(recipe.get("data")) and is_same_source(recipe["data"], os.fspath(data))
    names = (*_LAYOUT_OPTIONS, *_SELECTION_OPTIONS) if is_same_data else _LAYOUT_OPTIONS
    remembered = {name: recipe[name] for name in names if recipe.get(name) is not None}
    if remembered:
        try:
            found = find_data(data, holds_out=holds_out, inherited=remembered, **{**options, **remembered})
        except InputError:
            if is_same_data:
                raise
        else:
            print_status(f"The data is read as in the model's run, with its {' and '.join(remembered)}.")
            return found
    return find_data(data, holds_out=holds_out, **options)  # other data may be laid out in another way


def _default_split(splits: Mapping[str, Dataset], task_data: TaskData) -> str:
    scorable = [name for name in reversed(SPLITS) if name in splits and task_data.can_score(splits[name])]
    name = scorable[0] if scorable else next(iter(splits))
    if name == "train":
        logger.warning(
            "Scoring every image, as the data has no held-out split. If the model was trained on this data, "
            "--split validation gives its score on images that it had not seen."
        )
    return name


def _with_validation_of_run(model: Model, splits: Mapping[str, Dataset], options: Mapping[str, Any]) -> DatasetDict:
    """The images that the model's run held out. Of other data, the usual split, less any image that it trained on."""
    default_splits = with_validation(splits, *split_settings(options))
    record = _find_split_record(model, default_splits)
    if record is None:
        if model.config.task is not None:
            raise InputError(
                f"this model has no {SPLIT_NAME} beside it, so the images that it was trained on are unknown; "
                "give the images to score as a dataset of their own"
            )
        return default_splits

    keys = image_keys(splits["train"])
    rows = np.flatnonzero(np.isin(keys, record.validation_keys))
    if len(rows):
        num_gone = len(np.setdiff1d(record.validation_keys, keys))
        if num_gone:
            num_recorded = len(record.validation_keys)
            logger.warning(f"{num_gone:,} of the run's {num_recorded:,} validation images are no longer in the data.")
        return DatasetDict(validation=with_groups(splits["train"].select(rows), record.groups_of(keys[rows])))

    if np.isin(keys, record.train_keys).all():
        raise InputError(_NONE_HELD_OUT)
    if "validation" not in default_splits:
        return default_splits
    if not len(record.train_keys):  # a pushed record leaves the training images out
        raise InputError(
            "the data has none of this model's validation images, and the images that it was trained on are unknown; "
            "give the images to score as a dataset of their own"
        )
    validation = default_splits["validation"]
    untrained_rows = np.flatnonzero(~np.isin(image_keys(validation), record.train_keys))
    if not len(untrained_rows):
        raise InputError(_NONE_HELD_OUT)
    return DatasetDict(validation=validation.select(untrained_rows))


def _find_split_record(model: Model, default_splits: DatasetDict) -> SplitRecord | None:
    record = SplitRecord.attached_to(model)
    if record is not None:
        return record
    folder = model.name_or_path
    if is_hub_id(folder):
        with explain_hub_errors(folder):
            folder = snapshot_download(folder, allow_patterns=["config.json", f"*{SPLIT_NAME}"])
    return SplitRecord.load(Path(folder), default_splits) if os.path.isdir(folder) else None
