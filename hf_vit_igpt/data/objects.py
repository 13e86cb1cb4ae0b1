"""The `objects` column: each image's checked boxes in upright pixels, with one class list for all splits."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from datasets import ClassLabel, Dataset, List, Value
from PIL import Image
from torchvision.ops import box_convert

from ..models.errors import InputError
from ..models.images import read_header
from .labels import natural_order
from .rows import download_if_remote, without_decoding

logger = logging.getLogger(__name__)

BOX_FORMATS = tuple(f"{scale}{order}" for scale in ("", "relative_") for order in ("xyxy", "xywh", "cxcywh"))

_MAX_OUTSIDE = 0.25  # of a split's boxes


class Annotation(NamedTuple):
    """One image's objects, as their file or row gives them."""

    place: str  # for messages
    boxes: Sequence[Sequence[Any]]
    names: Sequence[str]
    crowds: Sequence[bool]
    declared_size: tuple[float, float] | None = None  # width and height
    outlines: Sequence[Any] = ()  # in the boxes' unit, as `shapes.painted` takes them


def object_classes(dataset: Any) -> list[str] | None:
    """None unless the dataset has objects in the standard form."""
    feature = dataset.features.get("objects")
    is_standard = isinstance(feature, dict) and feature.keys() == {"xyxy", "label", "crowd"}
    return getattr(getattr(feature["label"], "feature", None), "names", None) if is_standard else None


def object_counts(dataset: Dataset) -> Counter[int]:
    return Counter(index for objects in dataset["objects"][:] for index in objects["label"])


def upright_size(record: Any) -> tuple[int, int] | None:
    """Width and height, from the header. A bad file is reported, or skipped, where it is decoded."""
    if isinstance(record, Image.Image):
        return record.size
    try:
        header = read_header(record)
    except InputError:
        return None
    return header.width, header.height


def _corners(annotation: Annotation, box_format: str, size: tuple[int, int]) -> np.ndarray:
    try:
        boxes = np.array(annotation.boxes, dtype=float).reshape(len(annotation.names), 4)
    except (TypeError, ValueError) as error:
        raise InputError(f"{annotation.place}: each object needs a class and a box of four numbers") from error
    if not np.isfinite(boxes).all():
        raise InputError(f"{annotation.place}: a box lacks a number")
    if box_format.startswith("relative"):
        if (boxes > 1.5).any():
            raise InputError(f"{annotation.place}: {box_format} boxes run from 0 to 1, but one holds {boxes.max():g}")
        boxes *= np.tile(size, 2)
    boxes = box_convert(torch.from_numpy(boxes), box_format.removeprefix("relative_"), "xyxy").numpy()
    if (boxes[:, 2:] < boxes[:, :2]).any():
        raise InputError(f"{annotation.place}: read as {box_format}, a box has a negative width or height")
    return boxes


def check_size(annotation: Annotation, size: tuple[int, int]) -> None:
    declared = annotation.declared_size
    if declared and all(declared) and declared != size:
        cause = "before its EXIF rotation" if declared == size[::-1] else "at another size"
        raise InputError(
            f"{annotation.place} describes an image of {declared[0]:g}x{declared[1]:g} pixels, but the image has "
            f"{size[0]}x{size[1]}: it was annotated {cause}"
        )


def _rows(images: Dataset, annotations: Iterable[Annotation], box_format: str, ids: dict[str, int]) -> list[dict]:
    rows: list[dict] = []
    empty, outside, repeated, largest, total = [], [], [], 0.0, 0
    for image, annotation in zip(without_decoding(images.select_columns("image")), annotations, strict=True):
        if (size := upright_size(download_if_remote(image["image"]))) is None:
            rows.append({"xyxy": [], "label": [], "crowd": []})
            continue
        check_size(annotation, size)
        given = _corners(annotation, box_format, size)
        boxes = given.clip(0, np.tile(size, 2))
        given_areas, areas = ((corners[:, 2:] - corners[:, :2]).prod(1) for corners in (given, boxes))
        empty += [annotation.place] * int((areas == 0).sum())
        outside += [annotation.place] * int((areas < 0.75 * given_areas).sum())
        largest, total = max(largest, given.max(initial=0)), total + len(given)
        firsts: dict[tuple, int] = {}
        for index in np.flatnonzero(areas).tolist():
            firsts.setdefault((annotation.names[index], annotation.crowds[index], *given[index]), index)
        kept = list(firsts.values())
        repeated += [annotation.place] * (np.count_nonzero(areas) - len(kept))
        labels, crowds = [ids[annotation.names[i]] for i in kept], [annotation.crowds[i] for i in kept]
        rows.append({"xyxy": boxes[kept].tolist(), "label": labels, "crowd": crowds})
    if 0 < largest <= 2 and not box_format.startswith("relative"):
        raise InputError(
            f"read as {box_format}, in pixels, no box passes pixel 2; they look like fractions of the image"
        )
    if len(outside) > max(1, _MAX_OUTSIDE * total):
        raise InputError(
            f"read as {box_format}, {len(outside)} of {total} boxes reach far outside their images, as in "
            f"{outside[0]}; they seem to have another format"
        )
    if outside:
        logger.warning(f"Boxes that reach far outside their images were cut: {len(outside)}, as in {outside[0]}")
    if repeated:
        logger.warning(f"Boxes that repeat another were left out: {len(repeated)}, as in {repeated[0]}")
    if empty:
        logger.warning(f"Boxes with no area were left out: {len(empty)}, as in {empty[0]}")
    return rows


def with_objects(
    splits: Mapping[str, tuple[Dataset, Sequence[Annotation]]], box_format: str, declared: Iterable[str]
) -> dict[str, Dataset]:
    """Each split's images with their annotations as `objects`. The `declared` classes come first, in their order."""
    used = {name for _, annotations in splits.values() for annotation in annotations for name in annotation.names}
    names = list(dict.fromkeys([*declared, *sorted(used, key=natural_order)]))
    if not used:
        raise InputError("the annotations hold no box")
    ids = {name: index for index, name in enumerate(names)}
    feature = {
        "xyxy": List(List(Value("float64"), length=4)),
        "label": List(ClassLabel(names=names)),
        "crowd": List(Value("bool")),
    }
    return {
        split: images.add_column("objects", _rows(images, annotations, box_format, ids), feature=feature)
        for split, (images, annotations) in splits.items()
    }
