"""What a dataset holds: a description for the user, and the shape of its images for a new model."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
from datasets import Dataset, DatasetDict, IterableDataset

from ..models.images import read_image
from .anomalies import DEFECT_MASK
from .labels import UNLABELLED, class_names, is_multi_label
from .objects import object_classes, object_counts
from .rows import without_decoding
from .values import target_array, target_names

_CLASSES_SHOWN = 20
_IMAGES_INSPECTED = 200


def class_counts(dataset: Dataset) -> Counter[int]:
    rows = dataset["label"][:]
    if is_multi_label(dataset):
        return Counter(index for row in rows for index in ([UNLABELLED] if row is None else row))
    return Counter(UNLABELLED if index is None else index for index in rows)


def label_counts(dataset: Dataset) -> Counter[int]:
    if object_classes(dataset):
        return object_counts(dataset)
    return class_counts(dataset) if class_names(dataset) else Counter()


def _describe_values(dataset: Dataset, names: list[str]) -> str:
    columns = zip(names[:_CLASSES_SHOWN], target_array(dataset, names).T, strict=False)
    ranges = [f"{name} from {each.min():g} to {each.max():g} (median {np.median(each):g})" for name, each in columns]
    return ", ".join(ranges)


def _describe_split(dataset: Dataset | IterableDataset) -> str:
    names = object_classes(dataset) or class_names(dataset)
    if isinstance(dataset, IterableDataset):
        classes = f" in {_count_classes(len(names))}" if names else ""
        return f"a stream of images{classes}, from {dataset.num_shards} shards"
    text = f"{len(dataset):,} images"
    if "mask" in dataset.features:
        text += " with masks"
    if DEFECT_MASK in dataset.features:
        text += " with masks of the defects"
    if "degraded" in dataset.features:
        text += " with degraded versions"
    if targets := target_names(dataset):
        text += f" with {_describe_values(dataset, targets)}"
    if not names:
        return text
    counts = label_counts(dataset)
    if object_classes(dataset):
        text += f" with {counts.total():,} boxes"
    shown = [f"{name}: {counts[index]}" for index, name in enumerate(names) if counts[index]]
    if len(shown) > _CLASSES_SHOWN:
        shown = [*shown[:_CLASSES_SHOWN], "..."]
    if UNLABELLED in counts:
        shown.append(f"no label: {counts[UNLABELLED]}")
    classes = _count_classes(len(counts.keys() - {UNLABELLED}))
    kind = ", multi-label" if is_multi_label(dataset) else ""
    return f"{text} in {classes}{kind} ({', '.join(shown)})"


def _count_classes(count: int) -> str:
    return "1 class" if count == 1 else f"{count} classes"


def describe(splits: DatasetDict) -> str:
    return "\n".join(f"{name}: {_describe_split(split)}" for name, split in splits.items())


def classes_never_trained(splits: DatasetDict) -> list[str]:
    """Those that only the held-out splits have."""
    names = object_classes(splits["train"]) or class_names(splits["train"])
    if names is None or isinstance(splits["train"], IterableDataset):
        return []
    used = {index for split in splits.values() for index in label_counts(split)}
    return [names[index] for index in sorted(used - {UNLABELLED, *label_counts(splits["train"])})]


def shuffled_images(dataset: Dataset, seed: int = 0) -> Iterator[Any]:
    """The images in random order, so that a prefix is a fair sample even where rows are sorted by class."""
    rows = without_decoding(dataset.select_columns("image"))
    if isinstance(rows, IterableDataset):
        return (row["image"] for row in rows.shuffle(seed))
    return (rows[int(index)]["image"] for index in np.random.default_rng(seed).permutation(len(rows)))


def image_shape(dataset: Dataset) -> tuple[tuple[int, int] | None, int]:
    """The size that a sample of the images shares, if it does, and the most channels that one has."""
    shapes = {tuple(read_image(image).shape) for image in islice(shuffled_images(dataset), _IMAGES_INSPECTED)}
    sizes = {(height, width) for _, height, width in shapes}
    shared_size = sizes.pop() if len(sizes) == 1 else None
    return shared_size, max(channels for channels, _, _ in shapes)
