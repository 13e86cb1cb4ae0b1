"""YOLO: a text file for each image, with a box or a polygon on each line."""

import logging
from pathlib import Path

from ...models.errors import InputError, as_input_error
from ..evidence.folder import Folder, shared_start
from ..evidence.split_lists import yaml_splits
from ..evidence.twins import twins_in
from ..files import composed, read_text, read_yaml
from ..label_maps import check_one_id_each
from ..objects import Annotation
from ..shapes import enclosing
from .annotations import Annotations, Entry, annotation_layout
from .layout import warn_of_left_out

logger = logging.getLogger(__name__)

ClassList = dict[int, str]


def _class_list(file: Path) -> ClassList | None:
    if file.suffix.lower() in (".yaml", ".yml"):
        names = content.get("names") if isinstance(content := read_yaml(file), dict) else None
        if isinstance(names, list | dict):
            with as_input_error(f"the names in {file} must be a list, or numbered", ValueError, TypeError):
                pairs = names.items() if isinstance(names, dict) else enumerate(names)
                return dict(sorted((int(index), composed(name)) for index, name in pairs))
    elif file.name.lower() in ("classes.txt", "_darknet.labels") or file.suffix.lower() == ".names":
        return dict(enumerate(line.strip() for line in read_text(file).rstrip().splitlines()))
    return None


def _nearest_list(place: Path, lists: dict[Path, ClassList]) -> Path | None:
    """Labelling tools leave a list in each folder, and their orders may differ."""
    if not lists:
        return None
    nearness = {file: shared_start(file.parts, place.parts) for file in lists}
    first, *others = (file for file in lists if nearness[file] == max(nearness.values()))
    for other in others:
        if lists[other] != lists[first]:
            raise InputError(f"{first} and {other} name the classes differently; remove the one that does not apply")
    return first


def _annotation(file: Path, classes: ClassList | None, has_keypoints: bool, used: set[int]) -> Annotation:
    boxes, names, outlines = [], [], []
    for number, line in enumerate(read_text(file).splitlines(), start=1):
        if not (cells := line.split()[: 5 if has_keypoints else None]):
            continue
        index, place = cells[0].removesuffix(".0"), f"{file}, line {number}"
        if len(cells) < 5 or len(cells) % 2 == 0 or not index.isdecimal():
            raise InputError(
                f"{place}: a YOLO line is a class number, then centre x and y, width and height, or a polygon"
            )
        if classes is not None and int(index) not in classes:
            raise InputError(f"{place}: the class {index} is not among the {len(classes)} with names")
        with as_input_error(place, ValueError):
            values = list(map(float, cells[1:]))
        outlines.append([values] if values[4:] else None)
        if values[4:]:
            left, top, right, bottom = enclosing(values)
            values = [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top]
        boxes.append(values)
        used.add(int(index))
        names.append(str(int(index)) if classes is None else classes[int(index)])
    return Annotation(str(file), boxes, names, [False] * len(names), None, outlines)


def _parse(folder: Folder) -> Annotations | None:
    def key(file: Path) -> tuple[str, ...]:
        names = folder.parts(file)[:-1]
        return *(composed(name) for name in names if name.lower() not in ("images", "jpegimages", "labels")), composed(
            file.stem
        )

    def in_labels(file: Path) -> bool:
        return "labels" in map(str.lower, folder.parts(file)[:-1])

    texts = {key(file): file for file in folder.with_suffix(".txt") if file.name.lower() != "classes.txt"}
    photos = twins_in(folder).photos if texts else []
    paired = {image: texts[key(image)] for image in photos if key(image) in texts}
    lists = {file: names for file in folder.others if paired and (names := _class_list(file)) is not None}
    if not lists and not any(map(in_labels, paired.values())):  # text beside an image may be a caption
        return None
    orphans = [file for file in texts.values() if in_labels(file) and not folder.named(file.stem)]
    warn_of_left_out("Label files without an image", orphans)
    has_keypoints = any("kpt_shape" in read_text(file) for file in lists)
    nearest = {place: _nearest_list(place, lists) for place in sorted({file.parent for file in paired.values()})}
    used: dict[Path | None, set[int]] = {file: set() for file in nearest.values()}
    entries = []
    for image, file in paired.items():
        own = nearest[file.parent]
        entries.append(Entry(image, _annotation(file, lists[own] if own else None, has_keypoints, used[own])))
    for file in filter(None, used):
        check_one_id_each(file, lists[file], used[file])
    splits = {image: yaml_splits(folder).get(image) or folder.split_of(image) for image in photos}
    labelled = {splits[image] for image in paired}
    if bare := [file for file in photos if file not in paired and splits[file] in labelled]:
        logger.warning(f"Images without a label file count as holding no object: {len(bare)}, such as {bare[0]}")
        entries += [Entry(file, Annotation(str(file), [], [], [])) for file in bare]
    return Annotations(
        entries, "relative_cxcywh", [name for file in filter(None, used) for name in lists[file].values()]
    )


YOLO = annotation_layout("yolo", _parse)
