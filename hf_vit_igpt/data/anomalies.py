"""Data for anomaly detection: which images are good, which have a defect, and where."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from datasets import Dataset

from ..models.errors import InputError
from ..models.images import open_image
from .labels import UNLABELLED, class_names, format_list, is_multi_label

IS_ANOMALOUS = "is_anomalous"
DEFECT_MASK = "defect_mask"  # empty for an image that has none, unlike a segmenter's `mask`
ANOMALY_NOTE = "To learn from good images alone, train the anomaly task"

_GOOD_NAMES = ("good", "ok", "normal", "pass", "healthy", "defectfree", "nodefect", "nondefective")


def is_good_name(name: str, good_class: str | None = None) -> bool:
    """Whether a class is that of the good images. Unless the user names it, `OK` and `0_normal` are such names."""
    if good_class is not None:
        return name == good_class
    return re.sub(r"[\W\d_]", "", name.lower()) in _GOOD_NAMES


def _find_good_classes(splits: Mapping[str, Dataset], names: list[str], good_class: str | None) -> list[int]:
    named = [index for index, name in enumerate(names) if is_good_name(name, good_class)]
    if named:
        return named
    if good_class is not None:
        raise InputError(f"good_class={good_class!r} is not among the data's classes, {format_list(names)}")
    if "train" in splits and class_names(splits["train"]):
        trained = set(splits["train"]["label"][:])
        if len(trained) == 1:
            return list(trained)
    raise InputError(
        f"none of the classes {format_list(names)} is named good, ok or normal. Name that of the good images with "
        "--good_class or, if every image of a folder is good, pass --layout unlabelled"
    )


def _check_labels(split: str, dataset: Dataset) -> None:
    if is_multi_label(dataset):
        raise InputError("each image needs one label, which says that it is good or names its defect, and not a list")
    num_unlabelled = sum(label in (None, UNLABELLED) for label in dataset["label"][:])
    if num_unlabelled:
        raise InputError(f"{num_unlabelled:,} images of the {split} split have no label, beside others that have one")


def _check_marks(split: str, dataset: Dataset) -> None:
    if not all(isinstance(mark, bool) for mark in dataset[IS_ANOMALOUS][:]):
        raise InputError(f"the column {IS_ANOMALOUS} of the {split} split must be true or false for every image")


def mark_anomalies(splits: Mapping[str, Dataset], good_class: str | None) -> dict[str, Dataset]:
    """Add the column IS_ANOMALOUS where it is missing.

    Training images without labels are good. A held-out split without labels does not get the column.
    """
    unmarked = {split: dataset for split, dataset in splits.items() if IS_ANOMALOUS not in dataset.features}
    labelled = {split: dataset for split, dataset in unmarked.items() if class_names(dataset)}
    for split, dataset in labelled.items():
        _check_labels(split, dataset)
    names = next(map(class_names, labelled.values()), None) or []
    good_classes = _find_good_classes(splits, names, good_class) if names or good_class else []

    marked = {}
    for split, dataset in splits.items():
        if "mask" in dataset.features:
            dataset = dataset.rename_column("mask", DEFECT_MASK)
        if split not in unmarked:
            _check_marks(split, dataset)
        elif split in labelled:
            dataset = dataset.add_column(IS_ANOMALOUS, ~np.isin(dataset["label"][:], good_classes))
        elif split == "train":
            dataset = dataset.add_column(IS_ANOMALOUS, np.zeros(len(dataset), bool))
        marked[split] = dataset
    return marked


def read_defect_mask(source: Any) -> np.ndarray:
    """(height, width), and true at the defect. It is drawn in white or a colour, or is numbered from 1."""
    image = open_image(source)
    values = np.asarray(image if len(image.getbands()) == 1 else image.convert("RGB"))
    if values.ndim == 3:
        values = values.max(axis=2)
    # A white mask may have grey edges, from resizing or from JPEG.
    return values > (127 if values.max() > 127 else 0)
