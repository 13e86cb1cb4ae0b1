"""What tasks with named classes share: naming a model's classes, and reading data in its numbering."""

import logging
from collections import Counter
from typing import Any

from datasets import Dataset, DatasetDict, IterableDataset

from ..models.base_config import VisionConfig
from ..models.errors import InputError
from .anomalies import ANOMALY_NOTE
from .labels import REGRESSION_NOTE, UNLABELLED, class_names, format_list, is_multi_label, match_classes
from .rows import TEACHER, ImageRows, image_names
from .summary import class_counts, classes_never_trained

logger = logging.getLogger(__name__)

_MAX_SMALL_CLASSES = 10  # numbered classes of one image or two each
NO_LABELS = (
    "the images have no labels: put them in one folder per class, add a table with a label column, "
    "name the column with label_column, or find them in the paths with image_pattern or label_pattern"
)


def classes_of(dataset: Dataset, overrides: dict[str, Any]) -> dict[int, str]:
    names = class_names(dataset)
    if names is None:
        raise InputError(NO_LABELS)
    used = set(range(len(names))) if isinstance(dataset, IterableDataset) else class_counts(dataset).keys()
    if (len(used) == 1 and UNLABELLED not in used and not is_multi_label(dataset)) or len(names) == 1:
        raise InputError(
            f"the training data has only the class {names[max(used)]!r}, and a classifier needs at least two. "
            f"{ANOMALY_NOTE}"
        )
    is_numeric = all(name.lstrip("-").replace(".", "", 1).isdecimal() for name in names)
    if is_numeric and isinstance(dataset, Dataset) and len(used) > max(_MAX_SMALL_CLASSES, len(dataset) / 2):
        raise InputError(
            f"the labels are {len(used):,} different numbers for {len(dataset):,} images, so they are no classes. "
            f"{REGRESSION_NOTE}"
        )
    given = overrides.get("id2label")
    if given and len(given) < max(2, len(used - {UNLABELLED})):
        raise InputError(f"class_names needs a name for each of the data's classes, which are {format_list(names)}")
    return given or dict(enumerate(names))


def checked_classes(dataset: Dataset) -> tuple[list[str], list[int]]:
    """The data's class names, and the numbers of those in use. Every image must have one."""
    names = class_names(dataset)
    if names is None:
        raise InputError(NO_LABELS)
    counts = Counter(range(len(names))) if isinstance(dataset, IterableDataset) else class_counts(dataset)
    if TEACHER in dataset.features:
        del counts[UNLABELLED]
    if UNLABELLED in counts:
        row = next(index for index, label in enumerate(dataset["label"][:]) if label in (None, UNLABELLED))
        (name,) = image_names(dataset, [row])
        raise InputError(
            f"{counts[UNLABELLED]:,} of {len(dataset):,} images have no label, such as {name}; "
            "label them, or leave them out with --exclude"
        )
    return names, sorted(counts)


def labelled_rows(dataset: Dataset, config: VisionConfig) -> ImageRows:
    names, used = checked_classes(dataset)
    return ImageRows(dataset, model_ids(names, config, used))


def model_ids(names: list[str], config: VisionConfig, used: list[int]) -> dict[int, int]:
    if config.class_names == [f"LABEL_{index}" for index in range(len(names))]:  # built from num_labels alone
        config.id2label = dict(enumerate(names))
        config.label2id = {name: index for index, name in enumerate(names)}
    return match_classes(names, config.class_names, used)


def warn_of_untrained_classes(data: DatasetDict) -> None:
    if unseen := classes_never_trained(data):
        logger.warning(f"These classes have no training image, so they cannot be learned: {', '.join(unseen)}")
