"""Pascal VOC: an XML file of boxes for each image."""

from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

from ...models.errors import InputError, NotFoundError, as_input_error
from ..evidence.folder import Folder
from ..evidence.twins import twins_in
from ..files import composed, read_xml
from ..objects import Annotation
from ..shapes import enclosing, rectangle, turned
from .annotations import Annotations, Entry, annotation_layout


def _box(found: Element) -> Any:
    box = [found.findtext(f"bndbox/{side}") for side in ("xmin", "ymin", "xmax", "ymax")]
    degrees = float(found.findtext("attributes/attribute[name='rotation']/value") or 0)  # as CVAT writes it
    return enclosing(turned(rectangle(*(float(str(side)) for side in box)), degrees)) if degrees else box


def _annotation(file: Path, root: Element) -> Annotation:
    objects = root.findall("object")
    names = [composed(found.findtext("name", "").strip()) for found in objects]
    if not all(names):
        raise InputError(f"{file} has an object without a name")
    hard = [found.findtext("difficult", "").strip().lower() in ("1", "true") for found in objects]
    with as_input_error(f"{file} holds a wrong number", ValueError):
        width, height = (float(root.findtext(f"size/{side}") or 0) for side in ("width", "height"))
        return Annotation(str(file), list(map(_box, objects)), names, hard, (width, height))


def _parse(folder: Folder) -> Annotations | None:
    entries, files = [], folder.with_suffix(".xml")
    if not any(composed(file.stem) in folder.by_name for file in files):
        return None
    for file in files:
        if (root := read_xml(file)).tag == "annotation":
            # Paired by its own name, as the one inside goes stale when files are renamed.
            split = folder.split_of(file)
            image = folder.find(file.stem, file, split, twins_in(folder).mask_files)
            if split and folder.split_of(image) not in (None, split):
                raise NotFoundError(f"{file} has no image in its split; {image} is in another")
            entries.append(Entry(image, _annotation(file, root), split))
    return Annotations(entries)


VOC = annotation_layout("voc", _parse)
