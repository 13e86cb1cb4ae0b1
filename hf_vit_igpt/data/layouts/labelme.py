"""LabelMe: a JSON file of shapes for each image. Later shapes lie on earlier ones."""

import base64
import math
from pathlib import Path
from typing import Any

import numpy as np

from ...models.errors import InputError, as_input_error
from ...models.images import open_image
from ..files import read_json, read_start
from ..folders.folder import Folder
from ..label_maps import to_class_name
from ..objects import Annotation, Shape
from ..shapes import BACKGROUND, IGNORED_REGION, Bitmap, ellipse, enclose, rectangle
from .annotations import SHAPES_AND_TAGS, add_annotation, annotation_layout, find_annotated_image
from .layout import LayoutMatch

_WITHOUT_AREA = ("point", "points", "line", "linestrip")
_RESERVED_LABELS = {"_background_": BACKGROUND, "__ignore__": IGNORED_REGION}


def _read_shape(found: dict[str, Any], layer: int, file: Path) -> Shape:
    points = found["points"]
    if found.get("shape_type") == "circle":
        radius = math.dist(*points)
        polygon = ellipse(points[0][0], points[0][1], radius, radius)
    elif len(points) == 2:
        polygon = rectangle(*enclose(points))
    else:
        polygon = [value for point in points for value in point]
    name = to_class_name(found["label"], file)
    shape = Shape(name, enclose(polygon), [polygon], layer=layer, group=found.get("group_id"))
    if found.get("shape_type") == "mask":
        bits = np.array(open_image(base64.b64decode(found["mask"]))) > 0
        shape.outline = Bitmap(left=int(shape.box[0]), top=int(shape.box[1]), bits=bits)
    if name in _RESERVED_LABELS:
        shape.name = _RESERVED_LABELS[name]
        shape.is_object = False
    return shape


def _read_file(folder: Folder, file: Path, match: LayoutMatch) -> bool:
    """Adds the file's image to `match`, and returns whether it had points or lines."""
    content = read_json(file)
    with as_input_error(f"{file} is not as LabelMe writes it", KeyError, TypeError, ValueError, AttributeError):
        name = file.stem if folder.is_sidecar(file) else content["imagePath"]  # the name inside goes stale
        with_area = [found for found in content["shapes"] if found.get("shape_type") not in _WITHOUT_AREA]
        shapes = [_read_shape(found, layer, file) for layer, found in enumerate(with_area)]
        size = float(content.get("imageWidth") or 0), float(content.get("imageHeight") or 0)
        flags = [flag for flag, is_set in (content.get("flags") or {}).items() if is_set]
    tags = [to_class_name(flag, file) for flag in flags if flag not in _RESERVED_LABELS]
    if image := find_annotated_image(folder, match, name, file):
        add_annotation(match, image, Annotation(str(file), shapes, size, tags))
    return len(shapes) < len(content["shapes"])


def _parse(folder: Folder) -> LayoutMatch | None:
    recognised = {file for file in folder.with_suffix(".json") if '"shapes"' in read_start(file)}
    if not recognised:
        return None
    # Beside these, a file that has an image's name and is empty or cut short is one of them too.
    files = [file for file in folder.with_suffix(".json") if file in recognised or folder.is_sidecar(file)]
    match = LayoutMatch(f"{folder.relative(min(recognised))} is LabelMe's JSON", accounted=set(files))
    with_lines = []
    for file in files:
        try:
            if _read_file(folder, file, match):
                with_lines.append(file)
        except InputError as error:
            match.reject(folder.find_image(file.stem, file), error)
    match.leave_out("The points and lines of some files", with_lines)
    return match


LABELME = annotation_layout("labelme", SHAPES_AND_TAGS, _parse)
