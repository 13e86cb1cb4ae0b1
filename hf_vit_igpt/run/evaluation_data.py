"""The data that `evaluate` scores, read and split as the model's own run read and split it."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset, DatasetDict, IterableDataset
from huggingface_hub import snapshot_download

from ..console import print_status
from ..data.duplicate_search import find_duplicates
from ..data.groups import with_groups
from ..data.image_keys import image_keys
from ..data.loading import Source, find_data
from ..data.sources.found import LoadedData
from ..data.split_record import SplitRecord
from ..data.split_settings import split_settings
from ..data.splits import GROUP, SPLITS, split_name, with_validation
from ..hub_errors import explain_hub_errors
from ..models.errors import InputError
from ..models.remote_code import is_hub_id
from ..outputs.ownership import SPLIT_NAME
from ..outputs.recipes import read_saved_recipe
from ..tasks.base.data import TaskData
from ..tasks.base.inference import Model
from ..tasks.loading import LoadedModel, ModelSource
from .result import Run

logger = logging.getLogger(__name__)

# Data options that describe a layout, and so also suit other data that is laid out the same way.
_LAYOUT_OPTIONS = (
    "layout",
    "image_pattern",
    "mask_pattern",
    "label_pattern",
    "label_separator",
    "image_column",
    "label_column",
    "mask_column",
    "box_format",
)
# Data options that choose a part of one dataset.
_SELECTION_OPTIONS = ("include", "exclude", "data_config")


def load_split_to_score(
    source: ModelSource,
    loaded: LoadedModel,
    task_data: TaskData,
    data: Source,
    wanted_split: str | None,
    data_options: Mapping[str, Any],
) -> tuple[str, Dataset]:
    """The split's name, which is `all` for data with no held-out split, and its images."""
    options = {**task_data.data_options, **data_options}
    name = None
    if wanted_split is None:
        options["validation_fraction"] = 0
    else:
        name = split_name(wanted_split) or wanted_split
    found = _read_like_the_run(data, options, _run_recipe(source, loaded), holds_out=name == "train")
    if found.label_map is not None:
        task_data.check_label_map(found.label_map)

    splits = found.splits
    if name is None:
        name = _default_split(splits, task_data)
    elif name == "validation" and name not in splits and isinstance(splits.get("train"), Dataset):
        splits = _with_validation_of_run(loaded.model, splits, options)
    if name not in splits:
        raise InputError(f"the data has no {wanted_split!r} split, only {', '.join(splits)}")
    dataset = splits[name]
    if isinstance(dataset, IterableDataset):
        raise InputError(
            "with streaming, evaluate scores only held-out splits: name the shards so, or pass --split validation"
        )
    if GROUP not in dataset.features:  # in a score's interval, copies count once
        dataset = with_groups(dataset, find_duplicates([dataset]).groups)
    if wanted_split is None and name == "train":
        return "all", dataset
    return name, dataset


def _run_recipe(source: ModelSource, loaded: LoadedModel) -> Mapping[str, Any]:
    if isinstance(source, Run):
        return source._recipe
    if not os.path.isdir(loaded.model.name_or_path):
        return {}
    folder = Path(loaded.model.name_or_path)
    if folder.name.startswith("checkpoint-"):
        folder = folder.parent
    return read_saved_recipe(folder, loaded.trained_task().name)


def _read_like_the_run(
    data: Source, options: Mapping[str, Any], recipe: Mapping[str, Any], holds_out: bool
) -> LoadedData:
    """Use the options with which the run read its data, unless the user says how to read this data."""
    is_told_how = any(options.get(name) is not None for name in (*_LAYOUT_OPTIONS, *_SELECTION_OPTIONS))
    if is_told_how or not isinstance(data, str | os.PathLike):
        return find_data(data, holds_out=holds_out, **options)

    is_same_data = bool(recipe.get("data")) and Path(recipe["data"]).resolve() == Path(data).resolve()
    names = (*_LAYOUT_OPTIONS, *_SELECTION_OPTIONS) if is_same_data else _LAYOUT_OPTIONS
    remembered = {name: recipe[name] for name in names if recipe.get(name) is not None}
    if remembered:
        try:
            found = find_data(data, holds_out=holds_out, **{**options, **remembered})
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
            "--split validation scores only the images that it left out."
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

    if "validation" not in default_splits:
        return default_splits
    validation = default_splits["validation"]
    untrained_rows = np.flatnonzero(~np.isin(image_keys(validation), record.train_keys))
    if not len(untrained_rows):
        raise InputError("this model was trained on those images, and its run held none of them out for validation")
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
