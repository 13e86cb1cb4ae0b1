"""Finding the image, label and mask columns, and giving them their standard names."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from datasets import Array2D, Array3D, ClassLabel, Dataset, Features, Image

from ..models.errors import InputError
from .anomalies import DEFECT_MASK, IS_ANOMALOUS
from .labels import encode_labels
from .masks import DecodedMask
from .rows import TEACHER, download_if_remote, without_decoding
from .splits import GROUP
from .values import VALUES_COLUMN, target_names

USUAL_NAMES = {
    "image": ("image", "img", "images", "picture", "photo", "pixel_values", "jpg", "png"),
    "mask": ("mask", "masks", "annotation", "segmentation", "segmentation_mask", "label", "labels"),
    "label": ("label", "labels", "fine_label", "class", "classes", "class_name", "category", "target", "cls", "tags"),
}
IMAGE_COLUMNS = frozenset(("image", "mask", "degraded"))
# Columns that one task reads, under their own names.
KEPT_COLUMNS = ("degraded", "camera", "view", "is_query", TEACHER, IS_ANOMALOUS, DEFECT_MASK)


def holds_images(feature: object) -> bool:
    # Parquet written without `datasets` has the struct but not its Image annotation.
    return isinstance(feature, Image | Array2D | Array3D) or (isinstance(feature, dict) and "bytes" in feature)


def _choose(kind: str, given: str | None, fitting: Sequence[str], likely: Sequence[str]) -> str | None:
    by_name = {name.lower(): name for name in fitting}
    if given is not None:
        if given not in fitting and given.lower() not in by_name:
            raise InputError(
                f"{kind}_column={given!r} is not among the columns that fit: {', '.join(fitting) or 'none'}"
            )
        return given if given in fitting else by_name[given.lower()]
    if usual := [by_name[name] for name in USUAL_NAMES[kind] if name in by_name]:
        return usual[0]
    if len(likely) > 1:
        raise InputError(f"the {kind} column could be any of {', '.join(likely)}; name it with {kind}_column")
    return likely[0] if likely else None


def _find(features: Features, image: str | None, label: str | None, mask: str | None) -> dict[str, str]:
    images = [name for name, feature in features.items() if holds_images(feature)]
    unmasked = [name for name in images if name not in (mask, "degraded") and name.lower() not in USUAL_NAMES["mask"]]
    image = _choose("image", image, images, unmasked)
    if image is None:
        raise InputError(f"none of the columns holds images: {', '.join(features)}")
    mask = _choose("mask", mask, [name for name in images if name != image], [])
    others = [name for name in features if name not in images]
    classes = [name for name in others if isinstance(getattr(features[name], "feature", features[name]), ClassLabel)]
    label = _choose("label", label, others, classes)
    return {old: new for old, new in ((image, "image"), (label, "label"), (mask, "mask")) if old is not None}


def standard_columns(dataset: Any, image: str | None, label: str | None, mask: str | None, boxes: bool = False) -> Any:
    """Keep the image, label and mask columns of a dataset or stream, under those names, and `objects` if asked."""
    if isinstance(dataset, Dataset) and dataset.format["type"] == "custom":
        raise InputError(
            "this dataset's transform would be skipped: augment through VisionTrainingArguments, or let the "
            "transform return the model's inputs"
        )
    columns = _find(dataset.features, image, label, mask)
    columns |= {name: name for name in (*KEPT_COLUMNS, GROUP) if name in dataset.features and name not in columns}
    if target_names(dataset):
        columns[VALUES_COLUMN] = VALUES_COLUMN
    if boxes and "objects" in dataset.features:
        columns["objects"] = "objects"
    dataset = dataset.with_format(None).select_columns(list(columns))
    if changes := {old: new for old, new in columns.items() if old != new}:
        dataset = dataset.rename_columns(changes)
    for column in IMAGE_COLUMNS & set(dataset.features):
        if isinstance(dataset.features[column], dict):
            dataset = dataset.cast_column(column, Image())
    return dataset


def standardise(
    splits: Mapping[str, Dataset],
    image: str | None = None,
    label: str | None = None,
    mask: str | None = None,
    *,
    boxes: bool = True,
) -> dict[str, Dataset]:
    """Standard columns, with one list of classes for all splits."""
    return encode_labels(
        {name: standard_columns(dataset, image, label, mask, boxes) for name, dataset in splits.items()}
    )


def without_withheld_masks(splits: dict[str, Dataset]) -> dict[str, Dataset]:
    """A test split on the Hub may hold no masks, or the same blank in place of each."""
    test = splits.get("test")
    if test is None or not isinstance(test.features.get("mask"), Image):
        return splits
    values = set()
    for row in without_decoding(test.select_columns("mask")):
        if row["mask"] is not None:
            with suppress(InputError):  # a bad file is reported where it is used
                values.update(DecodedMask(download_if_remote(row["mask"])).summary.values.tolist())
        if len(values) > 1:
            return splits
    is_withheld = not values or (len(test) > 1 and len(splits) > 1)
    return splits | {"test": test.remove_columns("mask")} if is_withheld else splits
