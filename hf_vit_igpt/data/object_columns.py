"""A dataset's own `objects` column, brought into the standard form."""

import json
from collections.abc import Mapping
from typing import Any

from datasets import Dataset

from ..models.errors import InputError
from .labels import as_name
from .objects import Annotation, object_classes, with_objects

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


def _annotation(objects: Any, place: str, declared: list[str]) -> Annotation:
    try:
        fields = _as_lists(objects)
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f'{place}: objects must look like {{"bbox": [[...]], "category": [...]}}') from error
    boxes, classes = _pick("box", fields) or [], _pick("class", fields) or []
    if any(fields.values()) and not (boxes and classes):
        raise InputError(f"{place}: objects need a bbox and a category field, and have {', '.join(fields)}")
    if any(value in (None, -1) for value in classes):
        raise InputError(f"{place}: an object has no class")
    names = [declared[value] if declared else as_name(value) for value in classes]
    return Annotation(place, boxes, names, [*map(bool, _pick("crowd", fields) or [False] * len(names))])


def encode_objects(splits: dict[str, Dataset], box_format: str | None) -> dict[str, Dataset]:
    """Without `box_format`, a column whose format is unknown stays as it is; the detection task then asks for one."""
    holders = {name: dataset for name, dataset in splits.items() if "objects" in dataset.features}
    classes = [object_classes(dataset) for dataset in holders.values()]
    if box_format is not None and (not holders or all(classes)):
        raise InputError("box_format is for an objects column with a bbox field; COCO, VOC and YOLO have their own")
    if not holders or (box_format is None and (not all(classes) or classes.count(classes[0]) == len(classes))):
        return splits
    annotated, declared = {}, []
    for split, dataset in holders.items():
        declared += (names := _declared_classes(dataset))
        rows = enumerate(dataset["objects"][:])
        annotations = [_annotation(objects, f"row {row} of the {split} split", names) for row, objects in rows]
        splits = splits | {split: dataset.remove_columns("objects")}
        if any(annotation.names for annotation in annotations):  # test splits on the Hub often withhold their boxes
            annotated[split] = splits[split], annotations
    return splits | with_objects(annotated, box_format or "xyxy", declared)
