"""Label Studio's JSON export, full or minimal: rectangles, ellipses, polygons and choices, in percent of the image."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from ...models.errors import InputError, as_input_error
from ..files import read_json, read_start
from ..folders.folder import Folder
from ..label_maps import to_class_name
from ..objects import Annotation, Shape, upright_size
from ..shapes import ellipse, enclose, rectangle, rotate
from .annotations import SHAPES_AND_TAGS, add_annotation, annotation_layout, find_annotated_image
from .layout import LayoutMatch

_LABEL_KEYS = ("rectanglelabels", "ellipselabels", "polygonlabels")
_EXPORT = re.compile(rf'\s*\[.*"({"|".join(_LABEL_KEYS)}|brushlabels|choices|original_width)"\s*:', re.DOTALL)


def _read_shape(value: dict[str, Any], image: Path, file: Path) -> Shape:
    if "points" in value:
        points = value["points"]
    elif "radiusX" in value:
        points = ellipse(value["x"], value["y"], value["radiusX"], value["radiusY"])
    else:
        points = rectangle(value["x"], value["y"], value["x"] + value["width"], value["y"] + value["height"])
    polygon = np.reshape(points, (-1, 2)) / 100
    if value.get("rotation"):  # in pixels, around a rectangle's first corner or an ellipse's centre
        size = np.array(upright_size({"path": image, "bytes": None}) or (1, 1))
        pivot = np.array([value["x"], value["y"]]) / 100 * size
        polygon = np.reshape(rotate(polygon * size, value["rotation"], pivot), (-1, 2)) / size
    names = next(value[key] for key in (*_LABEL_KEYS, "labels") if key in value)
    return Shape(to_class_name(names[0], file), enclose(polygon), [polygon.ravel().tolist()])


def _find_values(task: dict[str, Any]) -> list[dict[str, Any]] | None:
    """Those of the task's ground truth, or else of its last annotation. None if nobody has annotated it."""
    if "data" not in task:  # the minimal export
        return [item for field in task.values() if isinstance(field, list) for item in field if isinstance(item, dict)]
    done = [annotation for annotation in task.get("annotations") or () if not annotation.get("was_cancelled")]
    if not done:
        return None
    chosen = [annotation for annotation in done if annotation.get("ground_truth")] or done
    return [result["value"] for result in chosen[-1]["result"] if "value" in result]


def _read_annotation(values: list[dict[str, Any]], image: Path, file: Path) -> Annotation:
    place = f"{file}, image {image.name}"
    if any("brushlabels" in value for value in values):
        raise InputError(f"{place}: brush strokes are not read; export them from Label Studio as PNG masks")
    regions = [value for value in values if value.keys() & {"points", "height", "radiusX"}]
    shapes = [_read_shape(value, image, file) for value in regions if value.keys() & {*_LABEL_KEYS, "labels"}]
    choices = [choice for value in values if value not in regions for choice in value.get("choices", ())]
    return Annotation(place, shapes, tags=[to_class_name(choice, file) for choice in choices])


def _parse(folder: Folder) -> LayoutMatch | None:
    files = [file for file in folder.with_suffix(".json") if _EXPORT.match(read_start(file))]
    if not files:
        return None
    why = f"{folder.relative(files[0])} is Label Studio's JSON"
    match = LayoutMatch(why, accounted=set(files), box_format="relative_xyxy")
    unannotated = []
    for file in files:
        if '"keypointlabels"' in read_start(file):
            match.warnings.append(f"The keypoints of {file} were left out.")
        with as_input_error(
            f"{file} is not as Label Studio writes it", LookupError, TypeError, ValueError, AttributeError
        ):
            for task in read_json(file):
                texts = [value for value in task.get("data", task).values() if isinstance(value, str)]
                image = find_annotated_image(folder, match, next(filter(folder.named, texts), texts[0]), file)
                values = _find_values(task)
                if image and values is None:
                    unannotated.append(image)
                elif image and values is not None:
                    add_annotation(match, image, _read_annotation(values, image, file), folder.split_of_document(file))
    match.leave_out("Images that nobody has annotated", unannotated)
    return match


LABEL_STUDIO = annotation_layout("label-studio", SHAPES_AND_TAGS, _parse)
