"""Pascal VOC: an XML file of boxes that has its image's name. The file name inside it goes stale, and is not used."""

from pathlib import Path
from xml.etree.ElementTree import Element

from ...models.errors import InputError, as_input_error
from ..files import read_start, read_xml
from ..folders.folder import Folder
from ..label_maps import to_class_name
from ..objects import Annotation, Shape
from ..options import BOXES
from ..shapes import enclose, rectangle, rotate
from .annotations import add_annotation, annotation_layout, find_annotated_image
from .layout import LayoutMatch


def _read_shape(found: Element, file: Path) -> Shape:
    box = [float(found.findtext(f"bndbox/{side}", "nan")) for side in ("xmin", "ymin", "xmax", "ymax")]
    if degrees := float(found.findtext("attributes/attribute[name='rotation']/value") or 0):  # as CVAT writes it
        box = enclose(rotate(rectangle(*box), degrees))
    is_difficult = found.findtext("difficult", "").strip().lower() in ("1", "true")
    return Shape(to_class_name(found.findtext("name"), file), box, is_crowd=is_difficult)


def _read_annotation(file: Path) -> Annotation:
    root = read_xml(file)
    with as_input_error(f"{file} holds a wrong number", ValueError):
        size = float(root.findtext("size/width") or 0), float(root.findtext("size/height") or 0)
        return Annotation(str(file), [_read_shape(found, file) for found in root.findall("object")], size)


def _find_files(folder: Folder) -> list[Path]:
    """Beside files that can be recognised, one that has an image's name and is empty is one of them too."""
    files = folder.with_suffix(".xml")
    recognised = {file for file in files if "<annotation" in read_start(file, 1024).replace("<annotations", "")}
    if not any(map(folder.is_sidecar, recognised)):
        return []
    return [file for file in files if file in recognised or folder.is_sidecar(file)]


def _parse(folder: Folder) -> LayoutMatch | None:
    files = _find_files(folder)
    if not files:
        return None
    match = LayoutMatch(f"{folder.relative(files[0])} is Pascal VOC XML", accounted=set(files))
    for file in files:
        image = find_annotated_image(folder, match, file.stem, file)
        split = folder.split_of(file)
        if image and split and folder.split_of(image) not in (None, split):
            match.reject(None, f"{file} has no image in its split; {image} is in another")
        elif image:
            try:
                add_annotation(match, image, _read_annotation(file), None if folder.split_of(image) else split)
            except InputError as error:
                match.reject(image, error)
    return match


VOC = annotation_layout("voc", (BOXES,), _parse)
