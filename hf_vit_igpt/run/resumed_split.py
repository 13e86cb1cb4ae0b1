"""The split of a resumed run: the one that its checkpoint recorded, even if the data has changed since."""

from pathlib import Path

import numpy as np
from datasets import DatasetDict, concatenate_datasets

from ..data.groups import group_numbers, with_groups
from ..data.image_keys import image_keys
from ..data.partitions import merge_groups
from ..data.split_record import SplitRecord
from ..data.split_settings import SplitSettings
from ..data.splits import split_off, with_validation

_ROW_NUMBER = "row_number"


def restore_checkpoint_split(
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
        # Only exact copies that the run had on both sides need the default split.
        is_on_both_sides = np.isin(keys, record.train_keys) & np.isin(keys, record.validation_keys)
        is_held_out = is_on_both_sides & is_default_validation
    elif datasets["validation"].features == train.features:
        pool = concatenate_datasets([train, datasets["validation"]])
        keys = image_keys(pool)
        is_held_out = np.arange(len(pool)) >= len(train)
    else:  # no image can change sides
        return datasets
    is_held_out = (is_held_out | record.is_validated_only(keys)) & ~record.is_trained_only(keys)
    groups = merge_groups(group_numbers(pool), record.groups_of(keys))

    # A new image is trained on, unless its group is on the validation side alone.
    was_trained = np.isin(keys, record.train_keys)
    was_validated = np.isin(keys, record.validation_keys)
    is_in_validated_group = np.isin(groups, groups[was_validated]) & ~np.isin(groups, groups[was_trained])
    is_held_out |= is_in_validated_group

    others = {name: dataset for name, dataset in datasets.items() if name == "test"}
    return split_off({"train": with_groups(pool, groups), **others}, is_held_out)
