"""YOLO: a text file for each image, beside it or in `labels/`, with a box or a polygon on each line.

The classes are named in `data.yaml` or in a list such as `classes.txt`, and `data.yaml` may name the splits.
"""

import os
import re
from contextlib import suppress
from itertools import combinations
from pathlib import Path
from typing import Any

from ...models.errors import InputError, as_input_error
from ..files import normalize_unicode, read_json, read_start, read_text, read_yaml
from ..folders.folder import Folder, LayoutError, group_by_folder
from ..folders.paired_files import find_masks
from ..label_maps import check_one_id_each, describe_conflict, to_class_name
from ..objects import Annotation, Shape
from ..shapes import enclose
from ..splits import split_name
from .annotations import SHAPES, add_annotation, add_empty_images, annotation_layout
from .layout import LayoutMatch

ClassList = dict[int, str]


def _read_configs(folder: Folder) -> dict[Path, dict[str, Any]]:
    """The YAML files that name classes. Any other may be another program's, and need not be valid."""
    configs = {}
    for file in folder.with_suffix(".yaml", ".yml"):
        if file.stem.lower() in ("data", "dataset") or "names:" in read_text(file):
            content = read_yaml(file)
            if not isinstance(content, dict) or not isinstance(content.get("names"), list | dict):
                raise LayoutError(f"{file} has no list of class names under `names`", folder.ignoring([file]))
            configs[file] = content
    return configs


def _read_class_lists(folder: Folder, configs: dict[Path, dict[str, Any]]) -> dict[Path, ClassList]:
    lists = {file: config["names"] for file, config in configs.items()}
    for file in folder.others:
        if file.name.lower() in ("classes.txt", "_darknet.labels") or file.suffix.lower() == ".names":
            lists[file] = read_text(file).rstrip().split("\n")
        elif file.name == "notes.json":  # Label Studio writes it beside classes.txt
            with suppress(KeyError, TypeError):
                lists[file] = {category["id"]: category["name"] for category in read_json(file)["categories"]}
    for file, names in lists.items():
        numbered = names.items() if isinstance(names, dict) else enumerate(names)
        with as_input_error(f"the names in {file} must be a list, or numbered", ValueError):
            lists[file] = dict(sorted((int(index), to_class_name(name, file)) for index, name in numbered))
    return lists


def _choose_class_list(folder: Folder, place: Path, lists: dict[Path, ClassList]) -> Path | None:
    """A list applies to the label files below it or in its split, or else to all. Those that apply must agree."""
    split = folder.split_of(place / "*")
    applying = [file for file in lists if place.is_relative_to(file.parent) or folder.split_of(file) == split]
    applying = applying or list(lists)
    for first, second in combinations(applying, 2):
        if conflict := describe_conflict(first, lists[first], second, lists[second]):
            raise LayoutError(
                conflict,
                folder.ignoring([second], f"To go by {folder.relative(first)}"),
                folder.ignoring([first], f"To go by {folder.relative(second)}"),
            )
    return max(applying, key=lambda file: len(lists[file]), default=None)


def _read_annotation(file: Path, classes: ClassList | None, has_keypoints: bool, used: set[int]) -> Annotation:
    shapes = []
    for number, line in enumerate(read_text(file).splitlines(), start=1):
        cells = line.split()[:5] if has_keypoints else line.split()
        if not cells:
            continue
        place = f"{file}, line {number}"
        if len(cells) < 5 or len(cells) % 2 == 0 or not cells[0].removesuffix(".0").isdecimal():
            raise InputError(f"{place}: a YOLO line is a class number, then a box's centre and size, or a polygon")
        with as_input_error(place, ValueError):
            index = int(float(cells[0]))
            values = [float(cell) for cell in cells[1:]]
        if classes is not None and index not in classes:
            raise InputError(f"{place}: the class {index} is not among the {len(classes)} with names")
        used.add(index)
        name = classes[index] if classes else str(index)
        if len(values) == 4:
            shapes.append(Shape(name, values))
        else:
            left, top, right, bottom = enclose(values)
            shapes.append(Shape(name, [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top], [values]))
    return Annotation(str(file), shapes)


def _find_listed_images(folder: Folder, config: Path, path: str, match: LayoutMatch) -> list[Path]:
    """Those in a folder or a text list. The paths in data.yaml often start on another machine, or too high."""
    names = [name for name in path.replace("\\", "/").split("/") if name not in ("", ".", "..")]
    for start in range(len(names)):
        for place in (config.parent.joinpath(*names[start:]), folder.root.joinpath(*names[start:])):
            if os.path.isdir(place):
                return [image for image in folder.images if image.parts[: len(place.parts)] == place.parts]
            if os.path.isfile(place):
                match.accounted.add(place)
                found = (folder.find_image(line.strip(), place) for line in read_text(place).splitlines())
                return [image for image in found if image]
    return []


def _add_splits(folder: Folder, file: Path, config: dict[str, Any], match: LayoutMatch) -> None:
    for key in sorted(filter(split_name, config), key=lambda key: (key != "train", key == "test")):
        paths = config[key] if isinstance(config[key], list) else [config[key]]
        paths = [f"{config.get('path') or ''}/{path}" for path in paths if path]
        images = [image for path in paths for image in _find_listed_images(folder, file, path, match)]
        if any(image in match.subsets for image in images):
            match.warnings.append(f"{file} gives images of another split as {key} too; they stay in the first.")
        match.subsets = dict.fromkeys(images, str(split_name(key))) | match.subsets


def _parse(folder: Folder) -> LayoutMatch | None:
    def pairing_key(file: Path) -> str:
        folders = [name for name in folder.parts(file)[:-1] if name.lower() not in ("images", "jpegimages", "labels")]
        return normalize_unicode("/".join([*folders, file.stem]))

    texts = {pairing_key(file): file for file in folder.with_suffix(".txt") if file.name.lower() != "classes.txt"}
    masks = find_masks(folder).files
    photos = [image for image in folder.images if image not in masks] if texts else []
    label_files = {image: texts[pairing_key(image)] for image in photos if pairing_key(image) in texts}
    if not label_files:
        return None
    configs = _read_configs(folder)
    lists = _read_class_lists(folder, configs)
    in_labels = [file for file in texts.values() if "labels" in map(str.lower, folder.parts(file)[:-1])]
    start = "".join(read_start(file, 100) for file in list(label_files.values())[:20])
    if re.match(r"\s*[^\W\d_]", start) or not (lists or in_labels or re.match(r"\s*\d+( [01]?\.\d+){4}", start)):
        return None  # text beside an image may be a caption, or in another format

    example = folder.relative(next(iter(label_files.values())))
    match = LayoutMatch(f"{example} is a YOLO label file", box_format="relative_cxcywh")
    match.accounted = {*label_files.values(), *lists}
    match.leave_out("Label files without an image", [file for file in in_labels if not folder.is_sidecar(file)])
    list_of_place = {place: _choose_class_list(folder, place, lists) for place in group_by_folder(label_files.values())}
    used: dict[Any, set[int]] = {file: set() for file in list_of_place.values()}
    has_keypoints = any("kpt_shape" in config for config in configs.values())
    for image, file in label_files.items():
        own: Any = list_of_place[file.parent]
        try:
            add_annotation(match, image, _read_annotation(file, lists.get(own), has_keypoints, used[own]))
        except InputError as error:
            match.reject(image, error)
    used_lists = [file for file in used if file is not None]
    for file in used_lists:
        check_one_id_each(file, lists[file], used[file])
        if conflict := describe_conflict(used_lists[0], lists[used_lists[0]], file, lists[file]):
            match.warnings.append(f"{conflict}. Each split's own names are used.")
    match.classes = [name for file in used_lists for name in lists[file].values()]

    add_empty_images(match, photos, "a label file")
    for file, config in configs.items():
        if not match.subsets:
            _add_splits(folder, file, config, match)
    return match


YOLO = annotation_layout("yolo", SHAPES, _parse)
