"""KITTI: a text file for each image. A line has a class, three numbers, the box's corners in pixels, and seven more."""

import re
from pathlib import Path

from ...models.errors import InputError
from ..files import read_start, read_text
from ..folders.folder import Folder
from ..objects import Annotation, Shape
from ..options import BOXES
from .annotations import add_annotation, annotation_layout, find_annotated_image
from .layout import LayoutMatch

_LINE = re.compile(r"[^\W\d_]\S*( +-?[\d.]+(e[-+]?\d+)?){14,15}\s*")  # a detector's output also has a score
_FILES_SEEN = 20


def _read_annotation(file: Path) -> Annotation:
    shapes = []
    for number, line in enumerate(read_text(file).splitlines(), start=1):
        if line.strip() and not _LINE.fullmatch(line):
            raise InputError(f"{file}, line {number}: a KITTI line is a class and then 14 numbers")
        cells = line.split()
        if cells and cells[0] != "DontCare":
            shapes.append(Shape(cells[0], cells[4:8]))
    return Annotation(str(file), shapes)


def _parse(folder: Folder) -> LayoutMatch | None:
    texts = [file for file in folder.with_suffix(".txt") if file.parent.name.lower() in ("label_2", "labels")]
    files = list(filter(folder.is_sidecar, texts))
    if not any(_LINE.fullmatch(read_start(file).partition("\n")[0]) for file in files[:_FILES_SEEN]):
        return None
    match = LayoutMatch(f"{folder.relative(files[0])} is a KITTI label file", accounted=set(files))
    for file in files:
        if image := find_annotated_image(folder, match, file.stem, file):
            try:
                add_annotation(match, image, _read_annotation(file))
            except InputError as error:
                match.reject(image, error)
    return match


KITTI = annotation_layout("kitti", (BOXES,), _parse)
