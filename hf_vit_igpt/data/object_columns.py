"""A dataset's own `objects` column, brought into the standard form."""

import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from datasets import Dataset

from ..models.errors import InputError
from .labels import tidy_name, to_name
from .objects import BOX_FORMATS, Annotation, Shape, Warn, object_classes, with_objects

logger = logging.getLogger(__name__)

_ROWS_TRIED = 200
_KEYS = {
    "box": ("bbox", "bboxes", "boxes", "box", "xyxy"),
    "class": ("category", "categories", "label", "labels", "category_id", "class", "classes", "name"),
    "crowd": ("iscrowd", "is_crowd", "crowd"),
}


def _pick(kind: str, fields: Mapping[str, Any]) -> Any:
    return next((fields[key] for key in _KEYS[kind] if fields.get(key) is not None), None)


def _declared_classes(dataset: Dataset) -> list[str]:
    feature = dataset.features["objects"]
    fields = getattr(feature, "feature", feature)
    classes = _pick("class", fields) if isinstance(fields, dict) else None
    return getattr(getattr(classes, "feature", classes), "names", [])


def _as_lists(objects: Any) -> dict[str, Any]:
    """A row holds a list for each field, or a record for each object. From a metadata table, they are JSON text."""
    objects = json.loads(objects) if isinstance(objects, str) else objects
    if isinstance(objects, list):
        records = [json.loads(record) if isinstance(record, str) else record for record in objects]
        return {key: [record.get(key) for record in records] for key in set().union(*records)}
    return dict(objects or {})


def _read_annotation(objects: Any, place: str, declared: list[str]) -> Annotation:
    try:
        fields = _as_lists(objects)
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f'{place}: objects must look like {{"bbox": [[...]], "category": [...]}}') from error
    boxes = _pick("box", fields) or []
    classes = _pick("class", fields) or []
    if any(fields.values()) and not (boxes and classes):
        raise InputError(f"{place}: objects need a bbox and a category field, and have {', '.join(fields)}")
    if any(value in (None, -1) for value in classes):
        raise InputError(f"{place}: an object has no class")
    if len(boxes) != len(classes):
        raise InputError(f"{place}: each object needs a class and a box of four numbers")
    names = [declared[value] if declared else tidy_name(to_name(value)) for value in classes]
    crowds = _pick("crowd", fields) or [False] * len(names)
    shapes = [Shape(name, box, is_crowd=bool(crowd)) for name, box, crowd in zip(names, boxes, crowds, strict=False)]
    return Annotation(place, shapes)


def lacks_box_format(splits: Mapping[str, Dataset]) -> bool:
    return any("objects" in split.features and object_classes(split) is None for split in splits.values())


def find_box_formats(splits: dict[str, Dataset]) -> Iterator[str]:
    """Those in which the first rows can be read."""
    samples = {name: split.take(min(len(split), _ROWS_TRIED)) for name, split in splits.items()}
    for box_format in BOX_FORMATS:
        defects: list[str] = []
        with suppress(InputError):
            encode_objects(samples, box_format, defects, warn=lambda message: None)
            if not defects:
                yield box_format


def encode_objects(
    splits: dict[str, Dataset], box_format: str | None, defects: list[str], warn: Warn = logger.warning
) -> dict[str, Dataset]:
    """Without `box_format`, a column whose format is unknown stays as it is; the detection task then asks for one."""
    holders = {name: dataset for name, dataset in splits.items() if "objects" in dataset.features}
    classes = [object_classes(dataset) for dataset in holders.values()]
    are_standard = all(classes)
    if box_format is not None and are_standard:
        raise InputError("box_format is for an objects column with a bbox field; COCO, VOC and YOLO have their own")
    if box_format is None and (not are_standard or all(names == classes[0] for names in classes)):
        return splits
    splits = dict(splits)
    annotated = {}
    declared = []
    for split, dataset in holders.items():
        names = _declared_classes(dataset)
        declared += names
        cells = dataset["objects"][:]
        annotations = [
            _read_annotation(cell, f"row {row} of the {split} split", names) for row, cell in enumerate(cells)
        ]
        splits[split] = dataset.remove_columns("objects")
        if any(annotation.shapes for annotation in annotations):  # test splits on the Hub often withhold their boxes
            annotated[split] = splits[split], annotations
    splits |= with_objects(annotated, box_format or "xyxy", declared, defects, warn)
    return {name: split for name, split in splits.items() if len(split)}
