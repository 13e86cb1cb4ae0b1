"""The files that a layout did not read, and that may say otherwise than it does."""

import glob
import re
from collections import defaultdict
from pathlib import Path

from ...models.errors import InputError
from ..files import read_start, read_xml
from ..layouts.layout import Layout, LayoutMatch
from ..options import IMAGES
from .cells import DELIMITED, LISTS, RECORDS
from .folder import Folder, LayoutError, Remedy, is_submission
from .label_columns import may_hold_labels
from .names import letter_words, subset_named
from .split_lists import is_split_list
from .tables import find_tables, is_documentation, mentioned_images
from .templates import ENDING

_SPREADSHEETS = (".xlsx", ".xls", ".ods", ".mat")
_DESCRIBING = (*DELIMITED, *RECORDS, *LISTS, *_SPREADSHEETS, ".xml", ".names", ".npy", ".npz", ".geojson")
_YAML = (".yaml", ".yml")
_MANY = 0.2  # of the images


def check_undamaged(folder: Folder, match: LayoutMatch) -> None:
    damaged = dict(find_tables(folder).damaged)
    for file in folder.with_suffix(".xml"):
        if file not in match.accounted and not folder.is_sidecar(file):
            try:
                read_xml(file)
            except InputError as error:
                damaged[file] = str(error)
    for file, reason in damaged.items():
        if file not in match.accounted:
            raise LayoutError(reason, folder.ignoring([file], "To ignore that file"))


def _check_one_folder_per_split(folder: Folder, layout: Layout, images: list[Path]) -> None:
    """`train_lab/` beside `train_img/` may hold the masks of those images."""
    firsts: dict[tuple, Path] = {}
    repeated = []
    for image in images:
        split = folder.split_folders.get(folder.parts(image.parent))
        if split and firsts.setdefault((image.parent.parent, split, image.stem), image).parent != image.parent:
            repeated.append(image)
    if len(repeated) >= max(2, _MANY * len(images)):
        raise LayoutError(
            f"files such as {folder.show(repeated)} have the names of others in their split, so they may be masks",
            Remedy("If each is an example of its own", {"layout": layout.name}),
        )


def check_unrelated(folder: Folder, layout: Layout, images: list[Path]) -> None:
    """Many images whose names only add one ending to their neighbours' names may be the masks of those."""
    _check_one_folder_per_split(folder, layout, images)
    by_stem = {(image.parent, image.stem): image for image in reversed(images)}
    by_ending = defaultdict(list)
    for image in images:
        for stem in {image.stem, ENDING.sub("", image.stem)}:
            if by_stem.get((image.parent, stem), image) != image:
                by_ending[image.name.removeprefix(stem)].append(image)
    for ending, files in by_ending.items():
        if len(files) >= max(2, _MANY * len(images)):
            raise LayoutError(
                f"files such as {folder.show(files)} are named after other images, so they may be masks or versions",
                Remedy("To leave those out", {"exclude": [f"*{glob.escape(ending)}"]}),
                Remedy("If each is an example of its own", {"layout": layout.name}),
            )


def find_unread_tables(folder: Folder, layout: Layout, match: LayoutMatch) -> list[Path]:
    unread = []
    for table in find_tables(folder).tables:
        if table.file in match.accounted:  # perhaps only for its split
            is_unread = not layout.states_labels and may_hold_labels(table, folder.options)
        else:
            is_selection = not table.headings and not table.is_submission and len(table.rows) < len(match.rows)
            is_unread = is_selection or is_split_list(table) or may_hold_labels(table, folder.options)
        if is_unread:
            unread.append(table.file)
    return unread


def find_unread_documents(folder: Folder, layout: Layout, match: LayoutMatch) -> list[Path]:
    """Files that are no tables of the images, but are spreadsheets, are named as splits, or mention many images."""
    table_stems = {table.file.with_suffix("") for table in find_tables(folder).tables}  # train.json beside train.txt
    many = max(2, min(1000, _MANY * len(match.rows)))
    unread = []
    for file in folder.with_suffix(*_DESCRIBING, *_YAML):
        is_known = file in match.accounted or file.with_suffix("") in table_stems or "ImageSets" in folder.parts(file)
        if is_known or is_documentation(file) or folder.is_sidecar(file) or is_submission(file):
            continue
        # Beside images that have no labels, any table may be one whose ids are misspelled.
        suspect_suffixes = (*_SPREADSHEETS, *DELIMITED) if IMAGES in layout.targets else _SPREADSHEETS
        is_config = file.suffix.lower() in _YAML  # train.yaml holds a program's settings
        is_split = (subset_named(file.stem) and not is_config) or letter_words(file.stem) & {"split", "splits"}
        if is_split or file.suffix.lower() in suspect_suffixes or len(mentioned_images(folder, file)) >= many:
            unread.append(file)
    return unread


def find_unread_sidecars(folder: Folder, match: LayoutMatch) -> list[Path]:
    """Files that are named after images, if many images have one. Words beside an image are its caption."""
    sidecars = [file for file in folder.with_suffix(*_DESCRIBING) if folder.is_sidecar(file)]
    captions = {image.with_suffix(".txt") for image in match.rows} if sidecars else set()
    sidecars = [file for file in sidecars if file not in captions or re.fullmatch(r"[-\d.e\s]*", read_start(file, 32))]
    return sidecars if len(sidecars) >= _MANY * len(match.rows) else []


def find_unknown_files(folder: Folder, match: LayoutMatch) -> list[Path]:
    """Those that may be images without their extension."""
    unknown = [file for file in folder.others if file.suffix.lower() not in (*_DESCRIBING, *_YAML)]
    return [
        file for file in unknown if not (is_documentation(file) or folder.is_sidecar(file) or file in match.accounted)
    ]
