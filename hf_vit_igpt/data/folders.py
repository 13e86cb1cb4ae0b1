"""Folders of images: class folders, a metadata table, two folders of pairs, or files of boxes."""

import logging
import os
import re
from pathlib import Path, PurePath
from typing import Any

from datasets import Dataset, Image

from ..models.errors import InputError
from .box_folders import read_box_folder
from .columns import IMAGE_COLUMNS
from .files import UNREADABLE_SUFFIXES, composed, is_image, is_visible, visible_files, warn_of_others
from .identities import read_market
from .layouts import Tree, by_folder, find_splits
from .metadata import METADATA_NAMES, read_metadata

logger = logging.getLogger(__name__)


def read_folder(root: Path, files: list[Path], boxes: bool, pairs: bool) -> dict[str, Dataset]:
    images = list(filter(is_image, files))
    if unreadable := [file for file in images if file.suffix.lower() in UNREADABLE_SUFFIXES]:
        kind = unreadable[0].suffix[1:].upper()
        raise InputError(f"cannot read {kind} files such as {unreadable[0]}; convert them to JPEG or PNG")
    if not images:
        raise InputError(f"{root} holds no images")
    if garbled := [file for file in images if re.search("[\udc80-\udcff]", str(file))]:
        raise InputError(f"the name of {os.fsencode(garbled[0])!r} is not UTF-8; rename it")
    tables = [file for file in files if file.name.lower() in METADATA_NAMES]
    if boxes and not tables and (annotated := read_box_folder(root, files, images)):
        return annotated
    warn_of_others(sorted({file for file in files if file.name != "id2label.json"} - {*images, *tables}))

    described = read_metadata(tables, images) if tables else None
    whole = {file.parts[len(root.parts) :]: file for file in images}
    paired = {"image": "target", "degraded": "input"} if pairs else {"image": "images", "mask": "masks"}
    contents = (not described and read_market(whole)) or {
        name: _from_table(tree, described) if described else _paired(tree, paired) or _labelled_by_folder(tree)
        for name, tree in find_splits(whole).items()
    }
    splits = {}
    for name, content in contents.items():
        dataset = Dataset.from_dict(content)
        for column in IMAGE_COLUMNS & set(content):
            dataset = dataset.cast_column(column, Image())
        splits[name] = dataset
    return splits


def _from_table(tree: Tree, described: dict[Path, dict[str, Any]]) -> dict[str, list]:
    content = {}
    for key in dict.fromkeys(key for row in described.values() for key in row):
        cells = [described[file].get(key) for file in tree.values() if file in described]
        has_lists = any(isinstance(row.get(key), list) for row in described.values())
        content[key] = [[cell] if has_lists and isinstance(cell, str) else cell for cell in cells]
    return content


def _labelled_by_folder(tree: Tree) -> dict[str, list]:
    groups = by_folder(tree)
    content: dict[str, list] = {"image": [str(file.absolute()) for files in groups.values() for file in files.values()]}
    if set(groups) != {None}:
        content["label"] = [name and composed(name) for name, files in groups.items() for _ in files]
    names, file = next(iter(tree.items()))
    if file.parts[-len(names) :] == names:  # the classes lie side by side
        for entry in sorted(file.parents[len(names) - 1].iterdir()):
            if (
                entry.is_dir()
                and is_visible(entry)
                and entry.name not in groups
                and not any(map(is_image, visible_files(entry)))
            ):
                logger.warning(f"{entry} holds no images, so it is no class.")
    return content


def _paired(tree: Tree, folders: dict[str, str]) -> dict[str, list] | None:
    """Two columns from the two `folders` that they name, matched by file name."""
    groups = {(name or "").lower(): files for name, files in by_folder(tree).items()}
    if not set(folders.values()) <= set(groups):
        return None
    by_stem: dict[str, dict[PurePath, Path]] = {column: {} for column in folders}
    for column, found in by_stem.items():
        for names, file in groups.pop(folders[column]).items():
            if (twin := found.setdefault(PurePath(*names).with_suffix(""), file)) != file:
                raise InputError(f"{twin} and {file} differ only in their extension, so they cannot be paired")
    images, others = by_stem.values()
    if unpaired := sorted(images.keys() ^ others.keys()):
        lacking = list(folders.values())[unpaired[0] in images].removesuffix("s")
        raise InputError(
            f"{(images | others)[unpaired[0]]} has no {lacking} of the same name ({len(unpaired)} unpaired)"
        )
    for files in groups.values():
        example, inside = next(iter(files.values())), "/ and ".join(folders.values())
        logger.warning(f"Images outside {inside}/ were left out: {len(files)}, such as {example}")
    return {column: [str(found[stem].absolute()) for stem in images] for column, found in by_stem.items()}
