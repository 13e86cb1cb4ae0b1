"""The `objects` column: each image's checked boxes in upright pixels, with one class list for all splits."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from datasets import ClassLabel, Dataset, List, Value
from PIL import Image
from torchvision.ops import box_convert

from ..models.errors import InputError
from ..models.images import read_header
from .labels import natural_order
from .rows import download_if_remote, without_decoding

Warn = Callable[[str], object]

BOX_FORMATS = tuple(f"{scale}{order}" for scale in ("", "relative_") for order in ("xyxy", "xywh", "cxcywh"))

_MAX_OUTSIDE = 0.25  # of a split's boxes


@dataclass
class Shape:
    name: str
    box: Sequence[Any]  # in its file's box format
    outline: Any = field(default=None, compare=False)  # in the box's unit, as `shapes.paint_mask` takes it
    is_crowd: bool = False
    is_object: bool = True  # or else it only marks a region of the mask, as background or as unlabelled
    layer: int = 0  # a higher one lies on top
    group: Any = None  # shapes of one class and one group are the parts of one object


@dataclass
class Annotation:
    """One image's objects, as their file or row gives them."""

    place: str = field(compare=False)  # for messages
    shapes: list[Shape]
    declared_size: tuple[float, float] | None = None  # width and height
    tags: Sequence[str] = ()  # labels of the whole image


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
    if not isinstance(record, dict):  # an array, whose axes only a processor can tell
        return None
    try:
        header = read_header(record)
    except InputError:
        return None
    return header.width, header.height


def check_size(annotation: Annotation, size: tuple[int, int]) -> None:
    declared = annotation.declared_size
    if declared and all(declared) and declared != size:
        cause = "before its EXIF rotation" if declared == size[::-1] else "at another size"
        raise InputError(
            f"{annotation.place} describes an image of {declared[0]:g}x{declared[1]:g} pixels, but the image has "
            f"{size[0]}x{size[1]}: it was annotated {cause}"
        )


def _to_corners(place: str, shapes: list[Shape], box_format: str, size: tuple[int, int]) -> np.ndarray:
    """(shapes, 4): xyxy, in pixels."""
    try:
        boxes = np.array([shape.box for shape in shapes], dtype=float).reshape(len(shapes), 4)
    except (TypeError, ValueError) as error:
        raise InputError(f"{place}: each object needs a class and a box of four numbers") from error
    if not np.isfinite(boxes).all():
        raise InputError(f"{place}: a box lacks a number")
    if box_format.startswith("relative"):
        if (boxes > 1.5).any():
            raise InputError(f"{place}: {box_format} boxes run from 0 to 1, but one holds {boxes.max():g}")
        boxes *= np.tile(size, 2)
    boxes = box_convert(torch.from_numpy(boxes), box_format.removeprefix("relative_"), "xyxy").numpy()
    if (boxes[:, 2:] < boxes[:, :2]).any():
        raise InputError(f"{place}: read as {box_format}, a box has a negative width or height")
    return boxes


def _find_objects(annotation: Annotation, box_format: str, size: tuple[int, int]) -> list[Shape]:
    """With xyxy boxes in pixels. The parts of an object give the one box around them all."""
    check_size(annotation, size)
    shapes = [shape for shape in annotation.shapes if shape.is_object]
    objects: dict[Any, Shape] = {}
    for index, box in enumerate(_to_corners(annotation.place, shapes, box_format, size)):
        shape = shapes[index]
        key = index if shape.group is None else (shape.name, shape.group)
        whole = objects.setdefault(key, Shape(shape.name, box, is_crowd=shape.is_crowd))
        whole.box = [*np.minimum(whole.box[:2], box[:2]).tolist(), *np.maximum(whole.box[2:], box[2:]).tolist()]
    return list(objects.values())


def _area(box: Sequence[float]) -> float:
    return (box[2] - box[0]) * (box[3] - box[1])


@dataclass
class _BoxTally:
    """What was corrected in a split's boxes, by the place of each box."""

    total: int = 0
    largest: float = 0  # coordinate
    empty: list[str] = field(default_factory=list)
    outside: list[str] = field(default_factory=list)
    repeated: list[str] = field(default_factory=list)

    def clip(self, objects: list[Shape], size: tuple[int, int], place: str) -> list[Shape]:
        """Cut to the image, without boxes that have no area or repeat another."""
        kept: dict[tuple, Shape] = {}
        for shape in objects:
            self.total += 1
            self.largest = max(self.largest, *shape.box)
            box = np.clip(shape.box, 0, size * 2).tolist()
            key = (shape.name, shape.is_crowd, *shape.box)
            if _area(box) < 0.75 * _area(shape.box):
                self.outside.append(place)
            if not _area(box):
                self.empty.append(place)
            elif key in kept:
                self.repeated.append(place)
            else:
                kept[key] = Shape(shape.name, box, is_crowd=shape.is_crowd)
        return list(kept.values())

    def report(self, box_format: str, warn: Warn) -> None:
        if 0 < self.largest <= 2 and not box_format.startswith("relative"):
            raise InputError(f"read as {box_format}, no box passes pixel 2; they look like fractions of the image")
        if len(self.outside) > max(1, _MAX_OUTSIDE * self.total):
            raise InputError(
                f"read as {box_format}, {len(self.outside)} of {self.total} boxes reach far outside their images, as "
                f"in {self.outside[0]}; they seem to have another format"
            )
        for what, places in (
            ("Boxes that reach far outside their images were cut", self.outside),
            ("Boxes that repeat another were left out", self.repeated),
            ("Boxes with no area were left out", self.empty),
        ):
            if places:
                warn(f"{what}: {len(places)}, as in {places[0]}")


def _add_objects(
    images: Dataset,
    annotations: Sequence[Annotation],
    box_format: str,
    names: list[str],
    defects: list[str],
    warn: Warn,
) -> Dataset:
    ids = {name: index for index, name in enumerate(names)}
    tally = _BoxTally()
    cells = {}
    for row, record in enumerate(without_decoding(images.select_columns("image"))):
        annotation = annotations[row]
        size = upright_size(download_if_remote(record["image"]))
        try:
            objects = tally.clip(_find_objects(annotation, box_format, size), size, annotation.place) if size else []
        except InputError as error:
            defects.append(str(error))
            continue
        cells[row] = {
            "xyxy": [shape.box for shape in objects],
            "label": [ids[shape.name] for shape in objects],
            "crowd": [shape.is_crowd for shape in objects],
        }
    tally.report(box_format, warn)
    if not cells:
        return images.select([])
    feature = {
        "xyxy": List(List(Value("float64"), length=4)),
        "label": List(ClassLabel(names=names)),
        "crowd": List(Value("bool")),
    }
    usable = images if len(cells) == len(images) else images.select(list(cells))
    return usable.add_column("objects", list(cells.values()), feature=feature)


def with_objects(
    splits: Mapping[str, tuple[Dataset, Sequence[Annotation]]],
    box_format: str,
    declared: Iterable[str],
    defects: list[str],
    warn: Warn,
) -> dict[str, Dataset]:
    """Each split's images with their annotations as `objects`. The `declared` classes come first, in their order.

    An image whose boxes cannot be used is left out, and the reason is added to `defects`.
    """
    annotations = [annotation for _, own in splits.values() for annotation in own]
    used = {shape.name for annotation in annotations for shape in annotation.shapes if shape.is_object}
    if not used:
        raise InputError(next(iter(defects), "the annotations hold no box"))
    names = list(dict.fromkeys([*declared, *sorted(used, key=natural_order)]))
    return {
        split: _add_objects(images, own, box_format, names, defects, warn) for split, (images, own) in splits.items()
    }
