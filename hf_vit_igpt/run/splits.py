"""Loading the data, and choosing the validation split: whole groups, checked for leaks."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path

import numpy as np
from datasets import Dataset, DatasetDict, concatenate_datasets

from ..console import print_status
from ..data.bad_images import check_readable
from ..data.duplicate_search import find_duplicates
from ..data.duplicates import list_duplicates, warn_of_duplicates
from ..data.groups import group_numbers, with_groups
from ..data.image_keys import image_keys
from ..data.label_maps import LabelMap
from ..data.labels import format_list
from ..data.loading import find_data
from ..data.partitions import merge_groups
from ..data.split_record import SplitRecord
from ..data.split_settings import SplitSettings, split_settings
from ..data.splits import GROUP, split_off, with_validation
from ..data.summary import describe
from ..models.errors import InputError
from ..tasks.base.training import InitialModel
from .spec import RunSpec

logger = logging.getLogger(__name__)

_ROW_NUMBER = "row_number"


@dataclass(frozen=True, kw_only=True)
class Splits:
    datasets: DatasetDict  # `train`, and those of `validation` and `test` that exist; a stored one has a GROUP column
    label_map: LabelMap | None
    group_by: str | None  # for the recipe
    # Under a teacher, the steps take this for `train`: those images and any unlabelled ones, with soft labels.
    distillation_set: Dataset | None = None

    @property
    def held_out(self) -> dict[str, Dataset]:
        return {name: dataset for name, dataset in self.datasets.items() if name != "train"}


def load_and_split(spec: RunSpec) -> Splits:
    """A resumed run gets the split that its checkpoint recorded. With folds, no validation split is held out."""
    options = {**spec.task.data.data_options, **spec.data_options}
    if spec.folds:
        options["validation_fraction"] = 0
    loaded = find_data(spec.data, holds_out=False, **options)
    datasets = DatasetDict(loaded.splits)
    if "train" not in datasets:
        raise InputError(f"the data has no train split, only {', '.join(datasets)}")
    print_status(f"Read as {loaded.layout}, since {loaded.why}.")
    if spec.folds and "validation" in datasets:
        datasets["train"] = concatenate_datasets([datasets["train"], datasets.pop("validation")])

    if isinstance(datasets["train"], Dataset):
        _warn_of_shared_groups(datasets)
        grouped = _group_duplicates(datasets)
        restored = _split_of_checkpoint(spec.folder.checkpoint, datasets, grouped, split_settings(options))
        datasets = with_validation(grouped, *split_settings(options)) if restored is None else restored
        if "validation" not in datasets and options.get("group_by") and split_settings(options).fraction:
            raise InputError(f"group_by={options['group_by']!r} leaves too few groups to hold one out")
    print_status(describe(datasets))
    return Splits(datasets=datasets, label_map=loaded.label_map, group_by=options.get("group_by"))


def keep_scorable_splits(spec: RunSpec, splits: Splits, initial: InitialModel) -> Splits:
    """Drop held-out splits that have no annotations, and check the others, so that a fault stops the run now."""
    task_data = spec.task.data(initial.model.config, initial.processor)
    datasets = DatasetDict(train=splits.datasets["train"])
    for name, dataset in splits.held_out.items():
        if not task_data.can_score(dataset):
            logger.warning(f"The {name} split has nothing to score against, and is not used.")
            continue
        task_data.rows(dataset)
        if not spec.data_options.get("skip_bad_images"):  # with that option, every file has been read already
            check_readable(dataset, name)
        datasets[name] = dataset
    return replace(splits, datasets=datasets)


def _warn_of_shared_groups(datasets: Mapping[str, Dataset]) -> None:
    groups = {name: set(dataset[GROUP][:]) for name, dataset in datasets.items() if GROUP in dataset.features}
    for first, second in combinations(groups, 2):
        shared = sorted(groups[first] & groups[second])
        if shared:
            logger.warning(
                f"Groups leak across splits and inflate the score: {format_list(shared)} are in {first} and {second}."
            )


def _group_duplicates(datasets: DatasetDict) -> DatasetDict:
    """Put copies of one image into one group, and warn of those that the data's own splits separate."""
    duplicates = find_duplicates(list(datasets.values()))
    warn_of_duplicates(list_duplicates(datasets, duplicates))
    grouped = DatasetDict()
    first_row = 0
    for name, dataset in datasets.items():
        own_duplicates = duplicates.groups[first_row : first_row + len(dataset)]
        grouped[name] = with_groups(dataset, merge_groups(group_numbers(dataset), own_duplicates))
        first_row += len(dataset)
    return grouped


def _split_of_checkpoint(
    checkpoint: Path | None, datasets: DatasetDict, grouped: DatasetDict, settings: SplitSettings
) -> DatasetDict | None:
    """The split that the checkpoint recorded, applied to `grouped`. `datasets` is the same data as it was loaded."""
    if checkpoint is None:
        return None
    row_numbers = np.arange(len(datasets["train"]))
    numbered = {**datasets, "train": datasets["train"].add_column(_ROW_NUMBER, row_numbers)}
    default_splits = with_validation(numbered, *settings)
    record = SplitRecord.load(checkpoint, default_splits)
    if record is None:
        return None
    is_default_validation = ~np.isin(row_numbers, default_splits["train"][_ROW_NUMBER][:])
    return _restore_split(record, grouped, is_default_validation)


def _restore_split(record: SplitRecord, datasets: DatasetDict, is_default_validation: np.ndarray) -> DatasetDict:
    """Put each image on the side where the run had it, and in its group. Adding one must not reshuffle the others."""
    train = datasets["train"]
    if "validation" not in datasets:
        pool = train
        keys = image_keys(pool)
        # New images are trained on. Only exact copies that the run had on both sides need the default split.
        is_on_both_sides = np.isin(keys, record.train_keys) & np.isin(keys, record.validation_keys)
        is_held_out = is_on_both_sides & is_default_validation
    elif datasets["validation"].features == train.features:
        pool = concatenate_datasets([train, datasets["validation"]])
        keys = image_keys(pool)
        is_held_out = np.arange(len(pool)) >= len(train)
    else:  # no image can change sides
        return datasets
    is_held_out = (is_held_out | record.is_validated_only(keys)) & ~record.is_trained_only(keys)
    pool = with_groups(pool, merge_groups(group_numbers(pool), record.groups_of(keys)))
    others = {name: dataset for name, dataset in datasets.items() if name == "test"}
    return split_off({"train": pool, **others}, is_held_out)
