"""LabelMe: a JSON file of shapes for each image."""

import base64
import math
from typing import Any

import numpy as np

from ...models.errors import as_input_error
from ...models.images import open_image
from ..evidence.folder import Folder, head_of
from ..evidence.twins import twins_in
from ..files import read_json
from ..labels import tidied
from ..shapes import ellipse, enclosing, rectangle
from .annotations import Annotations, Entry, annotation_layout, drawn
from .layout import warn_of_left_out

_WITHOUT_AREA = ("point", "points", "line", "linestrip")


def _shape(shape: dict[str, Any]) -> tuple[str, list[float], Any]:
    kind, points = shape.get("shape_type"), shape["points"]
    if kind == "circle":
        polygon = ellipse(points[0][0], points[0][1], math.dist(*points), math.dist(*points))
    else:
        polygon = rectangle(*enclosing(points)) if len(points) == 2 else [value for point in points for value in point]
    box, outline = enclosing(polygon), [polygon]
    if kind == "mask":
        return (
            tidied(shape["label"]),
            box,
            (int(box[0]), int(box[1]), np.array(open_image(base64.b64decode(shape["mask"]))) > 0),
        )
    return tidied(shape["label"]), box, outline


def _parse(folder: Folder) -> Annotations:
    entries, thin = [], []
    for file in folder.with_suffix(".json"):
        if '"shapes"' not in head_of(file) or not isinstance(content := read_json(file), dict):
            continue
        with as_input_error(f"{file} is not as LabelMe writes it", KeyError, TypeError, ValueError, AttributeError):
            name = file.stem if folder.named(file.stem) else content["imagePath"]  # the one inside goes stale
            shapes = [_shape(shape) for shape in content["shapes"] if shape.get("shape_type") not in _WITHOUT_AREA]
            size = float(content.get("imageWidth") or 0), float(content.get("imageHeight") or 0)
            tags = [tidied(flag) for flag, is_set in (content.get("flags") or {}).items() if is_set]
        thin += [file] * (len(content["shapes"]) - len(shapes))
        image = folder.find(name, file, folder.split_of(file), twins_in(folder).mask_files)
        entries.append(Entry(image, drawn(str(file), shapes, size), None, tags))
    warn_of_left_out("Points and lines", thin)
    return Annotations(entries)


LABELME = annotation_layout("labelme", _parse)
