"""COCO: JSON files of `images`, `annotations` and `categories`, with boxes and polygons or run-length masks."""

import re
from pathlib import Path
from typing import Any

from ...models.errors import InputError, as_input_error
from ..files import read_json, read_start
from ..folders.folder import Folder, LayoutError
from ..label_maps import check_one_id_each, describe_conflict, to_class_name
from ..objects import Annotation, Shape
from ..shapes import enclose, rectangle, rotate
from .annotations import SHAPES, add_annotation, annotation_layout, find_annotated_image
from .layout import LayoutMatch

_FIRST_KEYS = re.compile(r'\s*\{.*"(images|annotations|categories)"\s*:\s*\[', re.DOTALL)


def _read_box(found: dict[str, Any]) -> Any:
    degrees = (found.get("attributes") or {}).get("rotation") or found.get("rotation")
    if degrees and len(found["bbox"]) == 4:
        left, top, width, height = found["bbox"]
        points = rotate(rectangle(left, top, left + width, top + height), float(degrees))
    elif not found.get("bbox") and isinstance(found.get("segmentation"), list) and found["segmentation"]:
        points = [value for polygon in found["segmentation"] for value in polygon]
    else:
        return found["bbox"]
    left, top, right, bottom = enclose(points)
    return [left, top, right - left, bottom - top]


def _is_crowd(found: dict[str, Any]) -> bool:
    """CVAT, which adds the attribute `occluded`, marks every brush mask as a crowd."""
    is_brush_mask = "occluded" in (found.get("attributes") or {}) and isinstance(found.get("segmentation"), dict)
    return bool(int(found.get("iscrowd") or 0)) and not is_brush_mask


def _read_file(folder: Folder, file: Path, content: dict[str, Any], match: LayoutMatch) -> dict[Any, str]:
    """Adds the file's images to `match`, and returns its classes by id."""
    categories = sorted(content["categories"], key=lambda category: category["id"])
    names = {category["id"]: to_class_name(category["name"], file) for category in categories}
    shapes: dict[Any, list[Shape]] = {image["id"]: [] for image in content["images"]}
    if len(shapes) < len(content["images"]) or len(names) < len(categories):
        raise InputError(f"{file} gives two images, or two categories, the same id")
    for found in content["annotations"]:
        for key, known in (("image_id", shapes), ("category_id", names)):
            if found[key] not in known:
                raise InputError(f"{file} has an annotation with the {key} {found[key]!r}, which it does not list")
        shape = Shape(names[found["category_id"]], _read_box(found), found.get("segmentation"), _is_crowd(found))
        shapes[found["image_id"]].append(shape)
    check_one_id_each(file, names, {found["category_id"] for found in content["annotations"]})
    for entry in content["images"]:
        size = float(entry.get("width") or 0), float(entry.get("height") or 0)
        annotation = Annotation(f"{file}, image {entry['file_name']}", shapes[entry["id"]], size)
        if image := find_annotated_image(folder, match, entry["file_name"], file):
            add_annotation(match, image, annotation, folder.split_of_document(file))
    return names


def _promote_crowds(match: LayoutMatch) -> None:
    """Crowds are not trained on, so a class with nothing else would be learned as background."""
    shapes = [shape for row in match.rows.values() for shape in row["objects"].shapes]
    only_crowds = {shape.name for shape in shapes} - {shape.name for shape in shapes if not shape.is_crowd}
    for shape in shapes:
        shape.is_crowd = shape.is_crowd and shape.name not in only_crowds
    if only_crowds:
        match.warnings.append(
            f"These classes have only crowds, which count as objects: {', '.join(sorted(only_crowds))}"
        )


def _parse(folder: Folder) -> LayoutMatch | None:
    files = [
        file
        for file in folder.with_suffix(".json")
        if file.name.startswith("instances_") or file.name.endswith(".coco.json") or _FIRST_KEYS.match(read_start(file))
    ]
    match = LayoutMatch("", box_format="xywh")
    classes: dict[Path, dict[Any, str]] = {}
    imageless = []
    # COCO's own download has captions and keypoints of the same images.
    for file in [file for file in files if file.name.startswith("instances_")] or files:
        content = read_json(file)
        with as_input_error(f"{file} is not valid COCO JSON", KeyError, ValueError, TypeError, AttributeError):
            if "annotations" not in content and "images" not in content:
                continue  # a list of categories
            if "annotations" in content and any(folder.named(image["file_name"]) for image in content["images"]):
                classes[file] = _read_file(folder, file, content, match)
            else:  # COCO's annotations come in one download, its images split by split, and the test's are withheld
                imageless.append(file)
    if imageless and not classes:
        raise LayoutError(f"{imageless[0]} annotates none of the images in {folder.root}")
    if not classes:
        return None
    first, *others = classes
    match.why = f"{folder.relative(first)} is COCO JSON"
    match.accounted.update(files)
    match.leave_out("Annotation files for images that are not there", imageless)
    match.classes = [name for names in classes.values() for name in names.values()]
    for other in others:
        if conflict := describe_conflict(first, classes[first], other, classes[other]):
            match.warnings.append(f"{conflict}. Each file's own names are used.")
    _promote_crowds(match)
    return match


COCO = annotation_layout("coco", SHAPES, _parse)
