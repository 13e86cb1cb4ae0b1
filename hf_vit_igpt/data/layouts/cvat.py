"""CVAT for images: one XML file of boxes, polygons, ellipses, masks and tags. `z_order` says what lies on top."""

import re
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from ...models.errors import InputError, as_input_error
from ..files import read_start, read_xml
from ..folders.folder import Folder
from ..label_maps import to_class_name
from ..objects import Annotation, Shape
from ..shapes import Bitmap, ellipse, enclose, rectangle, rotate
from ..splits import split_name
from .annotations import SHAPES_AND_TAGS, add_annotation, annotation_layout, find_annotated_image
from .layout import LayoutMatch

_WITH_AREA = ("box", "polygon", "ellipse", "mask")


def _read_shape(found: Element, file: Path) -> Shape:
    def numbers(*names: str) -> list[float]:
        return [float(found.attrib[name]) for name in names]

    name = to_class_name(found.get("label"), file)
    layer = int(found.get("z_order") or 0)
    if found.tag == "mask":
        left, top, width, height = map(int, numbers("left", "top", "width", "height"))
        runs = [int(run) for run in found.attrib["rle"].split(",")]
        bits = np.repeat(np.arange(len(runs)) % 2 > 0, runs).reshape(height, width)
        return Shape(name, [left, top, left + width, top + height], Bitmap(left, top, bits), layer=layer)
    if found.tag == "polygon":
        polygon = [float(value) for value in re.split("[,;]", found.attrib["points"])]
    elif found.tag == "box":
        polygon = rectangle(*numbers("xtl", "ytl", "xbr", "ybr"))
    else:
        polygon = ellipse(*numbers("cx", "cy", "rx", "ry"))
    polygon = rotate(polygon, float(found.get("rotation") or 0))
    return Shape(name, enclose(polygon), [polygon], layer=layer)


def _read_annotation(entry: Element, file: Path) -> Annotation:
    place = f"{file}, image {entry.get('name')}"
    with as_input_error(f"{place} is not as CVAT writes it", KeyError, ValueError):
        shapes = [_read_shape(found, file) for found in entry if found.tag in _WITH_AREA]
        size = float(entry.get("width") or 0), float(entry.get("height") or 0)
    return Annotation(place, shapes, size, [to_class_name(tag.get("label"), file) for tag in entry.iterfind("tag")])


def _parse(folder: Folder) -> LayoutMatch | None:
    files = [file for file in folder.with_suffix(".xml") if "<annotations" in read_start(file, 1024)]
    if not files:
        return None
    match = LayoutMatch(f"{folder.relative(files[0])} is CVAT's XML", accounted=set(files))
    for file in files:
        root = read_xml(file)
        if root.find("track") is not None:
            raise InputError(f"{file} holds the tracks of a video; export it from CVAT for images")
        declared = [to_class_name(name.text, file) for name in root.iterfind("meta//labels/label/name")]
        match.classes = [*match.classes, *declared]
        if any(found.tag not in (*_WITH_AREA, "tag") for found in root.iterfind("image/*")):
            match.warnings.append(f"The points and lines of {file} were left out.")
        for entry in root.iterfind("image"):
            if image := find_annotated_image(folder, match, entry.get("name", ""), file):
                split = split_name(entry.get("subset", "")) or folder.split_of_document(file)
                try:
                    add_annotation(match, image, _read_annotation(entry, file), split)
                except InputError as error:
                    match.reject(image, error)
    return match


CVAT = annotation_layout("cvat", SHAPES_AND_TAGS, _parse)
