"""Loading the data, and choosing the validation split: whole groups, checked for leaks."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import combinations

import numpy as np
from datasets import Dataset, DatasetDict, concatenate_datasets

from ..console import print_status
from ..data.bad_images import check_readable
from ..data.duplicate_search import Duplicates, find_duplicates
from ..data.duplicates import list_duplicates, warn_of_duplicates
from ..data.groups import AUTOMATIC_GROUPINGS, DUPLICATES, LOOKALIKES, group_numbers, with_groups
from ..data.image_keys import image_keys
from ..data.label_maps import LabelMap
from ..data.labels import format_list
from ..data.loading import find_data
from ..data.lookalikes import ENCODER, EncoderUnavailableError, find_lookalikes
from ..data.origins import with_origins
from ..data.partitions import merge_groups
from ..data.split_settings import SPLIT_OPTIONS, SplitSettings, split_settings
from ..data.splits import GROUP, assign_folds, holds_out_classes, strata, with_validation
from ..data.summary import describe
from ..distributed import broadcast_from_main
from ..models.errors import InputError, UnusedOptionError
from ..tasks.base.training import InitialModel
from .resumed_split import restore_checkpoint_split
from .spec import RunSpec

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Splits:
    datasets: DatasetDict  # `train`, and those of `validation` and `test` that exist; a stored one has a GROUP column
    label_map: LabelMap | None
    group_by: str | None  # for the recipe
    # For each row of a held-out split: whether it is a copy of a training image.
    leaks: Mapping[str, np.ndarray] = field(default_factory=dict)
    # Under a teacher, the steps take this for `train`: those images and any unlabelled ones, with soft labels.
    distillation_set: Dataset | None = None
    folds: np.ndarray | None = None  # in a run that cross-validates: the fold of each row of `train`

    @property
    def num_folds(self) -> int:
        return 0 if self.folds is None else int(self.folds.max()) + 1

    @property
    def held_out(self) -> dict[str, Dataset]:
        return {name: dataset for name, dataset in self.datasets.items() if name != "train"}


def load_and_split(spec: RunSpec) -> Splits:
    """A resumed run gets the split that its checkpoint recorded. With folds, no validation split is held out."""
    options = {**spec.task.data.data_options, **spec.data_options}
    group_by = options.get("group_by")
    if group_by in AUTOMATIC_GROUPINGS:  # found below, from all splits at once, and not again for a resumed run
        del options["group_by"]
    read_back = spec.data_options.keys() - spec.given_names
    loaded = find_data(spec.data, holds_out=False, inherited=read_back, **options)
    datasets = with_origins(loaded)
    if "train" not in datasets:
        raise InputError(f"the data has no train split, only {', '.join(datasets)}")
    print_status(f"Read as {loaded.layout}, since {loaded.why}.")
    if spec.folds and "validation" in datasets:
        datasets["train"] = concatenate_datasets([datasets["train"], datasets.pop("validation")])
    has_folds = spec.request.folds is not None and "validation" not in datasets
    if has_folds:
        options["validation_fraction"] = 0
    if "validation" in datasets and isinstance(datasets["train"], Dataset):
        _refuse_split_options(spec, "the data has its own validation split", cause="data")
    elif not has_folds and split_settings(options).fraction == 0:
        _refuse_split_options(spec, "no validation split is held out", cause="validation_fraction")

    splits = Splits(datasets=datasets, label_map=loaded.label_map, group_by=group_by)
    if isinstance(datasets["train"], Dataset):
        splits = _split_stored_data(spec, splits, split_settings(options), has_folds)
    elif group_by is not None:
        raise InputError("a stream cannot be grouped; put its validation images in shards of their own")
    print_status(describe(splits.datasets))
    return splits


def _refuse_split_options(spec: RunSpec, reason: str, cause: str) -> None:
    for name in SPLIT_OPTIONS:
        if name in spec.given_names and spec.data_options[name]:
            raise UnusedOptionError(name, f"would do nothing: {reason}", cause=cause)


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


def _split_stored_data(spec: RunSpec, given: Splits, settings: SplitSettings, has_folds: bool) -> Splits:
    """Group the images, hold out a validation split or assign folds if either is wanted, and find the leaks."""
    _warn_of_shared_groups(given.datasets)
    duplicates = find_duplicates(list(given.datasets.values()))
    warn_of_duplicates(list_duplicates(given.datasets, duplicates))
    duplicate_groups = duplicates.groups_by_split(given.datasets)
    grouped = DatasetDict({name: _add_groups(given.datasets[name], duplicate_groups[name]) for name in given.datasets})

    group_by = given.group_by
    wants_validation = "validation" not in grouped and settings.fraction > 0
    datasets = restore_checkpoint_split(spec.folder.checkpoint, given.datasets, grouped, settings)
    if datasets is None:
        holds_out_images = wants_validation and not holds_out_classes(grouped, settings.holds_out_classes)
        if group_by is None:
            has_groups = GROUP in given.datasets["train"].features  # from a path template's {group}
            divides_images = holds_out_images or has_folds
            needs_lookalikes = spec.request.is_pretrained and divides_images and not has_groups
            group_by = LOOKALIKES if needs_lookalikes else DUPLICATES
        if group_by == LOOKALIKES:
            lookalikes = _find_lookalikes(spec, grouped["train"], is_required=given.group_by == LOOKALIKES)
            if lookalikes is None:
                group_by = DUPLICATES
            else:
                grouped["train"] = _add_groups(grouped["train"], lookalikes)
        datasets = with_validation(grouped, *settings)
        if wants_validation and "validation" not in datasets and group_by not in AUTOMATIC_GROUPINGS:
            raise InputError(f"group_by={group_by!r} leaves too few groups to hold one out")
    leaks = _find_leaks(datasets, duplicates, duplicate_groups)
    folds = _assign_folds(spec, datasets["train"], settings.seed, group_by) if has_folds else None
    return replace(given, datasets=datasets, group_by=group_by, leaks=leaks, folds=folds)


def _assign_folds(spec: RunSpec, train: Dataset, seed: int, group_by: str | None) -> np.ndarray | None:
    """With too few groups, the default number of folds gives way."""
    assert spec.request.folds is not None
    groups = group_numbers(train)
    num_groups = len(np.unique(groups))
    if spec.folds is not None and num_groups < spec.folds:
        raise InputError(f"folds={spec.folds} needs as many groups of images, but there are {num_groups}")
    if num_groups > 1:
        folds = assign_folds(groups, strata(train), spec.request.folds, seed)
        return np.unique(folds, return_inverse=True)[1]  # large groups can leave a fold empty
    if group_by not in AUTOMATIC_GROUPINGS:
        raise InputError(f"group_by={group_by!r} leaves too few groups to hold one out")
    return None


def _add_groups(dataset: Dataset, groups: np.ndarray) -> Dataset:
    """Rows stay together if they already did, or if `groups` has them together."""
    return with_groups(dataset, merge_groups(group_numbers(dataset), groups))


def _find_lookalikes(spec: RunSpec, train: Dataset, is_required: bool) -> np.ndarray | None:
    """None if the encoder is out of reach, and the user did not ask for look-alikes."""
    print_status(f"Grouping look-alikes with {ENCODER}. `--group_by duplicates` skips this.")
    groups = None
    try:
        groups = find_lookalikes(train, strata(train), spec.request.device, spec.request.deadline)
    except EncoderUnavailableError:
        if is_required:
            raise
        logger.warning(
            f"{ENCODER} is not in the cache and could not be downloaded, so this run has group_by=duplicates. Bursts "
            "or repeated exposures may then be on both sides of the split, which inflates the validation score."
        )
    return broadcast_from_main(groups)  # another host may round differently, or lack the encoder


def _find_leaks(
    datasets: DatasetDict, duplicates: Duplicates, given_groups: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """`datasets` is the final split. `given_groups` has the duplicate groups of the splits as the data gave them."""
    leaks = {}
    if "test" in datasets:
        # Images that the run set aside for validation count too, so that `evaluate` finds the same leaks.
        leaks["test"] = np.isin(given_groups["test"], given_groups["train"])
    if "validation" in datasets:
        # Every image outside the test split is trained on or validated on, so counting spares hashing `train` again.
        validation_groups = duplicates.groups_of(image_keys(datasets["validation"]))
        sizes = np.bincount(np.concatenate([groups for name, groups in given_groups.items() if name != "test"]))
        leaks["validation"] = sizes[validation_groups] > np.bincount(validation_groups)[validation_groups]
    return leaks
