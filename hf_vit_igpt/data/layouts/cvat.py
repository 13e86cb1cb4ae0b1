"""CVAT for images: one XML file of boxes, polygons, masks and tags."""

import re
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from ...models.errors import InputError, as_input_error
from ..evidence.folder import Folder, head_of
from ..evidence.tables import is_sidecar
from ..evidence.twins import twins_in
from ..files import read_xml
from ..labels import tidied
from ..shapes import ellipse, enclosing, rectangle, turned
from ..splits import split_name
from .annotations import Annotations, Entry, annotation_layout, drawn
from .layout import warn_of_left_out

_WITH_AREA = ("box", "polygon", "ellipse", "mask")


def _shape(shape: Element) -> tuple[str, list[float], Any]:
    def numbers(*names: str) -> list[float]:
        return [float(shape.attrib[name]) for name in names]

    name = tidied(shape.attrib["label"])
    if shape.tag == "mask":
        left, top, width, height = map(int, numbers("left", "top", "width", "height"))
        runs = [int(run) for run in shape.attrib["rle"].split(",")]
        bits = np.repeat(np.arange(len(runs)) % 2 > 0, runs).reshape(height, width)
        return name, [left, top, left + width, top + height], (left, top, bits)
    if shape.tag == "polygon":
        polygon = [float(value) for value in re.split("[,;]", shape.attrib["points"])]
    else:
        is_box = shape.tag == "box"
        upright = (
            rectangle(*numbers("xtl", "ytl", "xbr", "ybr")) if is_box else ellipse(*numbers("cx", "cy", "rx", "ry"))
        )
        polygon = turned(upright, float(shape.get("rotation") or 0))
    return name, enclosing(polygon), [polygon]


def _parse(folder: Folder) -> Annotations:
    entries, classes, thin = [], [], []
    for file in folder.with_suffix(".xml"):
        if is_sidecar(folder, file) or "<annotations" not in head_of(file, 1 << 12):
            continue
        if (root := read_xml(file)).find("track") is not None:
            raise InputError(f"{file} holds the tracks of a video; export it from CVAT for images")
        classes += [tidied(name.text or "") for name in root.iterfind("meta//labels/label/name")]
        for image in root.iterfind("image"):
            place = f"{file}, image {image.get('name')}"
            with as_input_error(f"{place} is not as CVAT writes it", KeyError, ValueError):
                shapes = [_shape(shape) for shape in image if shape.tag in _WITH_AREA]
                size = float(image.get("width") or 0), float(image.get("height") or 0)
                tags = [tidied(tag.attrib["label"]) for tag in image.iterfind("tag")]
            thin += [file] * (len(image) - len(shapes) - len(tags))
            split = split_name(image.get("subset", "")) or folder.split_of(file, by_name=True)
            found = folder.find(image.get("name", ""), file, split, twins_in(folder).mask_files)
            entries.append(Entry(found, drawn(place, shapes, size), split, tags))
    warn_of_left_out("Points and lines", thin)
    return Annotations(entries, "xyxy", classes)


CVAT = annotation_layout("cvat", _parse)
