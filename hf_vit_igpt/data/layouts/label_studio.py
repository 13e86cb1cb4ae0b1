"""Label Studio's JSON, full or minimal: rectangles, ellipses, polygons, brush masks and choices.

Places are in percent of the image. The labelling interface, in any XML file beside it, gives the classes' order.
"""

import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
from pycocotools import mask as coco_masks

from ...models.errors import as_input_error
from ..files import read_json, read_start, read_xml
from ..folders.folder import Folder
from ..label_maps import to_class_name
from ..objects import Annotation, Shape, upright_size
from ..run_lengths import decode_brush
from ..shapes import ellipse, enclose, rectangle, rotate
from .annotations import SHAPES_AND_TAGS, add_annotation, annotation_layout, find_annotated_image
from .layout import LayoutMatch

Task = dict[str, Any]

_LABEL_KEYS = ("rectanglelabels", "ellipselabels", "polygonlabels", "brushlabels", "labels")
_EXPORT = re.compile(
    r'\s*\[.*"((rectangle|ellipse|polygon|brush)labels|choices|original_width|model_version)"\s*:', re.S
)


def _read_size(image: Path) -> np.ndarray:
    """Width and height. An unreadable image is reported where it is decoded."""
    return np.array(upright_size({"path": image, "bytes": None}) or (1, 1))


def _read_shape(value: dict[str, Any], image: Path, file: Path) -> Shape:
    names = next(value[key] for key in _LABEL_KEYS if key in value)
    name = to_class_name(names[0], file)
    if "rle" in value:
        width, height = _read_size(image).tolist()
        code = coco_masks.encode(np.asfortranarray(decode_brush(value["rle"], height, width), np.uint8))
        left, top, box_width, box_height = coco_masks.toBbox(code) / (width, height, width, height)
        outline = {"size": code["size"], "counts": code["counts"].decode()}
        return Shape(name, [left, top, left + box_width, top + box_height], outline)
    if "points" in value:
        points = value["points"]
    elif "radiusX" in value:
        points = ellipse(value["x"], value["y"], value["radiusX"], value["radiusY"])
    else:
        points = rectangle(value["x"], value["y"], value["x"] + value["width"], value["y"] + value["height"])
    polygon = np.reshape(points, (-1, 2)) / 100
    if value.get("rotation"):  # in pixels, around a rectangle's first corner or an ellipse's centre
        size = _read_size(image)
        pivot = np.array([value["x"], value["y"]]) / 100 * size
        polygon = np.reshape(rotate(polygon * size, value["rotation"], pivot), (-1, 2)) / size
    return Shape(name, enclose(polygon), [polygon.ravel().tolist()])


def _find_values(task: Task, key: str) -> list[dict[str, Any]] | None:
    """Those of the task's ground truth, or else of its last entry under `key`. None if it has no such entry."""
    if "data" not in task:  # the minimal export
        return [item for field in task.values() if isinstance(field, list) for item in field if isinstance(item, dict)]
    done = [annotation for annotation in task.get(key) or () if not annotation.get("was_cancelled")]
    if not done:
        return None
    chosen = [annotation for annotation in done if annotation.get("ground_truth")] or done
    return [result["value"] for result in chosen[-1]["result"] if "value" in result]


def _read_annotation(values: list[dict[str, Any]], image: Path, file: Path) -> Annotation:
    regions = [value for value in values if value.keys() & {"points", "height", "radiusX", "rle"}]
    shapes = [_read_shape(value, image, file) for value in regions if value.keys() & set(_LABEL_KEYS)]
    choices = [choice for value in values if value not in regions for choice in value.get("choices", ())]
    return Annotation(f"{file}, image {image.name}", shapes, tags=[to_class_name(choice, file) for choice in choices])


def _find_image_name(folder: Folder, task: Task) -> str:
    urls = [value for value in task.get("data", task).values() if isinstance(value, str)]
    paths = [unquote(url.partition("?d=")[2] or url) for url in urls]
    return next(filter(folder.named, paths), paths[0])


def _read_interface(folder: Folder, match: LayoutMatch) -> None:
    for file in folder.with_suffix(".xml"):
        if read_start(file, 100).lstrip().startswith("<View"):
            root = read_xml(file)
            match.accounted.add(file)
            match.classes = [to_class_name(label.get("value"), file) for label in root.iter("Label")]
            match.is_multi_label = root.find(".//Choices[@choice='multiple']") is not None


def _parse(folder: Folder) -> LayoutMatch | None:
    files = [file for file in folder.with_suffix(".json") if _EXPORT.match(read_start(file))]
    if not files:
        return None
    why = f"{folder.relative(files[0])} is Label Studio's JSON"
    match = LayoutMatch(why, accounted=set(files), box_format="relative_xyxy")
    _read_interface(folder, match)
    # An export lists each task's annotations, even if there are none. A file for import has only predictions.
    exports = [file for file in files if re.search(r'"(annotations|annotation_id|annotator)"', read_start(file))]
    exports = exports or [file for file in files if '"predictions"' not in read_start(file)]
    if not exports:
        match.warnings.append(f"The labels in {files[0]} are a model's predictions, which nobody has confirmed.")
    key = "annotations" if exports else "predictions"
    unannotated = []
    for file in exports or files:
        if '"keypointlabels"' in read_start(file):
            match.warnings.append(f"The keypoints of {file} were left out.")
        errors = (LookupError, TypeError, ValueError, AttributeError)
        with as_input_error(f"{file} is not as Label Studio writes it", *errors):
            for task in read_json(file):
                image = find_annotated_image(folder, match, _find_image_name(folder, task), file)
                values = _find_values(task, key)
                if image and values is None:
                    unannotated.append(image)
                elif image and values is not None:
                    add_annotation(match, image, _read_annotation(values, image, file), folder.split_of_document(file))
    match.leave_out("Images that nobody has annotated", unannotated)
    return match


LABEL_STUDIO = annotation_layout("label-studio", SHAPES_AND_TAGS, _parse)
