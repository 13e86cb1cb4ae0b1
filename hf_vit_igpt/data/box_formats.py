"""Readers of COCO JSON, Pascal VOC and YOLO annotations. Each gives None for a folder that is not in its format."""

import json
import logging
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from xml.etree import ElementTree

import yaml

from ..models.errors import InputError, NotFoundError
from .files import composed, read_text
from .layouts import split_in_path
from .objects import Annotation
from .splits import split_name

logger = logging.getLogger(__name__)


class Entry(NamedTuple):
    image: Path
    annotation: Annotation
    split: str | None = None  # where the annotation file names one


class Reading(NamedTuple):
    entries: list[Entry]
    box_format: str
    classes: list[str]


def _shared(first: Any, second: Any) -> int:
    pairs = [composed(one) == composed(other) for one, other in zip(first, second, strict=False)]
    return [*pairs, False].index(False)


class ImageIndex:
    """Annotations name their images by stem, by file name, or by a path from some other machine."""

    def __init__(self, root: Path, files: list[Path]) -> None:
        self.root, self.files = root, files
        self.by_name: dict[str, list[Path]] = defaultdict(list)
        for file in files:
            for name in (file.name, file.stem):
                self.by_name[composed(name)].append(file)

    def split_of(self, file: Path, by_name: bool = False) -> str | None:
        *folders, name = file.relative_to(self.root).parts
        exact = [folder for folder in folders if split_name(folder)]  # val/train_station/ holds validation images
        return split_in_path((*folders, *exact, *[name] * by_name))

    def named(self, name: str) -> list[Path]:
        return self.by_name.get(composed(PurePosixPath(name.replace("\\", "/")).name), [])

    def find(self, name: str, named_in: Path, split: str | None = None) -> Path:
        parts = PurePosixPath(name.replace("\\", "/")).parts
        if not (found := self.named(name)):
            raise NotFoundError(f"{named_in} is about an image {name!r} that is not in {self.root}")

        def fit(file: Path) -> tuple[int, ...]:
            folders = file.parent.parts[::-1]
            return (
                _shared(folders, parts[-2::-1]),
                self.split_of(file) == split,
                _shared(file.parts, named_in.parts),
                _shared(folders, named_in.parent.parts[::-1]),
                "JPEGImages" in folders,  # VOC keeps masks of the same names beside it
            )

        best, *others = sorted(found, key=fit, reverse=True) if found[1:] else found
        if others and fit(others[0]) == fit(best):
            raise InputError(f"{named_in} is about {name!r}, which could be {best} or {others[0]}")
        return best


def _coco_entries(file: Path, content: dict[str, Any], names: dict[Any, str], images: ImageIndex) -> Iterator[Entry]:
    by_image: dict[Any, list[dict]] = {image["id"]: [] for image in content["images"]}
    if len(by_image) < len(content["images"]) or len(names) < len(content["categories"]):
        raise InputError(f"{file} gives two images, or two categories, the same id")
    for found in content["annotations"]:
        for key, known in (("image_id", by_image), ("category_id", names)):
            if found[key] not in known:
                raise InputError(f"{file} has an annotation with the {key} {found[key]!r}, which it does not list")
        by_image[found["image_id"]].append(found)
    split = images.split_of(file, by_name=True)
    for image in content["images"]:
        objects = by_image[image["id"]]
        annotation = Annotation(
            f"{file}, image {image['file_name']}",
            [found["bbox"] for found in objects],
            [names[found["category_id"]] for found in objects],
            [bool(int(found.get("iscrowd") or 0)) for found in objects],
            (float(image.get("width") or 0), float(image.get("height") or 0)),
        )
        yield Entry(images.find(image["file_name"], file, split), annotation, split)


def read_coco(files: list[Path], images: ImageIndex) -> Reading | None:
    tables = [file for file in files if file.suffix.lower() == ".json"]
    entries: list[Entry] = []
    classes: list[str] = []
    unmatched = []
    # COCO's own download has captions and keypoints of the same images.
    for file in [file for file in tables if file.name.startswith("instances_")] or tables:
        text = file.read_bytes()
        # A file that is named as COCO is read whatever it holds, so one that was cut short is not passed over.
        named = file.name.startswith("instances_") or file.name.endswith(".coco.json")
        if not named and not all(key in text.replace(b"\0", b"") for key in (b'"images"', b'"annotations"')):
            continue
        try:
            content = json.loads(text)
            categories = sorted(content["categories"], key=lambda category: category["id"])
            names = {category["id"]: composed(str(category["name"])) for category in categories}
            if content["images"] and not any(images.named(image["file_name"]) for image in content["images"]):
                unmatched.append(file)  # COCO's annotations come in one download, and its images split by split
                continue
            entries += _coco_entries(file, content, names, images)
        except (json.JSONDecodeError, UnicodeDecodeError, TypeError, AttributeError) as error:
            raise InputError(f"{file} is not valid COCO JSON: {error}") from error
        except KeyError as error:
            raise InputError(f"{file} is not valid COCO JSON: it lacks a {error} key") from error
        classes += names.values()
    for file in unmatched:
        message = f"none of the images that {file} names is in {images.root}"
        if not entries:
            raise NotFoundError(message)
        logger.warning(f"An annotation file was left out: {message}")
    return Reading(entries, "xywh", classes) if entries else None


def _voc_annotation(file: Path, root: Any) -> Annotation:
    objects = root.findall("object")
    names = [composed(found.findtext("name", "").strip()) for found in objects]
    if not all(names):
        raise InputError(f"{file} has an object without a name")
    boxes = [[found.findtext(f"bndbox/{side}") for side in ("xmin", "ymin", "xmax", "ymax")] for found in objects]
    hard = [found.findtext("difficult", "").strip().lower() in ("1", "true") for found in objects]
    width, height = (float(root.findtext(f"size/{side}") or 0) for side in ("width", "height"))
    return Annotation(str(file), boxes, names, hard, (width, height))


def read_voc(files: list[Path], images: ImageIndex) -> Reading | None:
    entries = []
    tables = [file for file in files if file.suffix.lower() == ".xml"]
    if not any(composed(file.stem) in images.by_name for file in tables):
        return None
    for file in tables:
        try:
            root = ElementTree.parse(file).getroot()
        except ElementTree.ParseError as error:
            raise InputError(f"{file} is not valid XML: {error}") from error
        if root.tag == "annotation":  # paired by its own name, as the one inside goes stale when files are renamed
            split = images.split_of(file)
            image = images.find(file.stem, file, split)
            if split and images.split_of(image) not in (None, split):
                raise NotFoundError(f"{file} has no image in its split; {image} is in another")
            entries.append(Entry(image, _voc_annotation(file, root), split))
    return Reading(entries, "xyxy", []) if entries else None


def _class_list(file: Path) -> dict[int, str] | None:
    if file.suffix.lower() in (".yaml", ".yml"):
        try:
            content = yaml.load(read_text(file), yaml.BaseLoader)  # builds only text, so "no" stays a name
        except yaml.YAMLError as error:
            raise InputError(f"{file} is not valid YAML") from error
        names = content.get("names") if isinstance(content, dict) else None
        if isinstance(names, list | dict):
            pairs = names.items() if isinstance(names, dict) else enumerate(names)
            return dict(sorted((int(index), composed(name)) for index, name in pairs))
    elif file.name.lower() in ("classes.txt", "_darknet.labels") or file.suffix.lower() == ".names":
        return dict(enumerate(line.strip() for line in read_text(file).rstrip().splitlines()))
    return None


def _nearest_classes(folder: Path, lists: dict[Path, dict[int, str]]) -> dict[int, str] | None:
    """Labelling tools leave a list in each folder, and their orders may differ."""
    if not lists:
        return None
    nearness = {file: _shared(file.parts, folder.parts) for file in lists}
    first, *others = (file for file in lists if nearness[file] == max(nearness.values()))
    for other in others:
        if lists[other] != lists[first]:
            raise InputError(f"{first} and {other} name the classes differently; remove the one that does not apply")
    return lists[first]


def _yolo_annotation(file: Path, classes: dict[int, str] | None) -> Annotation:
    boxes, names = [], []
    for number, line in enumerate(read_text(file).splitlines(), start=1):
        if not (words := line.split()):
            continue
        index = words[0].removesuffix(".0")
        if len(words) != 5 or not index.isdecimal():
            raise InputError(f"{file}, line {number}: a YOLO box is a class number, centre x and y, width and height")
        if classes is not None and int(index) not in classes:
            raise InputError(f"{file}, line {number}: the class {index} is not among the {len(classes)} with names")
        boxes.append(words[1:])
        names.append(str(int(index)) if classes is None else classes[int(index)])
    return Annotation(str(file), boxes, names, [False] * len(names))


def read_yolo(files: list[Path], images: ImageIndex) -> Reading | None:
    def key(file: Path) -> tuple[str, ...]:
        folders = file.parent.relative_to(images.root).parts
        return *(composed(name) for name in folders if name.lower() not in ("images", "labels")), composed(file.stem)

    def in_labels(file: Path) -> bool:
        return "labels" in map(str.lower, file.parent.relative_to(images.root).parts)

    texts = {key(file): file for file in files if file.suffix.lower() == ".txt" and file.name.lower() != "classes.txt"}
    paired = {image: texts[key(image)] for image in images.files if key(image) in texts}
    lists = {file: names for file in files if paired and (names := _class_list(file)) is not None}
    if not lists and not any(map(in_labels, paired.values())):  # text beside an image may be a caption
        return None
    if orphans := sorted(set(filter(in_labels, texts.values())) - set(paired.values())):
        logger.warning(f"Label files without an image were left out: {len(orphans)}, such as {orphans[0]}")
    classes = {folder: _nearest_classes(folder, lists) for folder in sorted({file.parent for file in paired.values()})}
    entries = [Entry(image, _yolo_annotation(file, classes[file.parent])) for image, file in paired.items()]
    labelled_splits = set(map(images.split_of, paired))
    if bare := [file for file in images.files if file not in paired and images.split_of(file) in labelled_splits]:
        logger.warning(f"Images without a label file count as holding no object: {len(bare)}, such as {bare[0]}")
        entries += [Entry(file, Annotation(str(file), [], [], [])) for file in bare]
    return Reading(entries, "relative_cxcywh", [name for names in classes.values() for name in (names or {}).values()])
