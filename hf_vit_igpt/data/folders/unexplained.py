"""The files that a layout did not read, and that may say otherwise than it does."""

import re
from pathlib import Path

from ...models.errors import InputError
from ..files import IMAGE_SUFFIXES, read_start, read_xml
from ..layouts.layout import Layout, LayoutMatch
from ..options import IMAGES
from .cells import DELIMITED, LISTS, RECORDS
from .folder import Folder, LayoutError, is_submission
from .label_columns import may_hold_labels
from .names import letter_words
from .split_lists import is_split_list
from .split_names import subset_named
from .tables import find_tables, is_documentation, mentioned_images

_SPREADSHEETS = (".xlsx", ".xls", ".ods", ".mat")
_DESCRIBING = (*DELIMITED, *RECORDS, *LISTS, *_SPREADSHEETS, ".xml", ".names", ".npy", ".npz", ".geojson")
_YAML = (".yaml", ".yml")
_IMAGE_NAME = re.compile(rf"\w(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})\b", re.IGNORECASE)
_MANY = 0.2  # of the images
_MIN_UNNAMED_SIDECARS = 10  # fewer files are about single images only if they have their names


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


def is_named_as_split(file: Path) -> bool:
    is_config = file.suffix.lower() in _YAML  # train.yaml holds a program's settings
    return bool((subset_named(file.stem) and not is_config) or letter_words(file.stem) & {"split", "splits"})


def _find_unread_tables(folder: Folder, layout: Layout, match: LayoutMatch) -> list[Path]:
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


def _count_image_names(folder: Folder, file: Path) -> int:
    """With the names that fit no file, since the images may have been renamed or converted."""
    return max(len(mentioned_images(folder, file)), len(_IMAGE_NAME.findall(read_start(file))))


def find_unread_documents(folder: Folder, layout: Layout, match: LayoutMatch) -> list[Path]:
    """Tables of the images, spreadsheets, and files that are named as splits or that name many images."""
    unread = _find_unread_tables(folder, layout, match)
    table_stems = {table.file.with_suffix("") for table in find_tables(folder).tables}  # train.json beside train.txt
    many = max(2, min(1000, _MANY * len(match.rows)))
    # Beside images that have no labels, any table may be one whose ids are misspelled.
    suspect_suffixes = (*_SPREADSHEETS, *DELIMITED) if IMAGES in layout.targets else _SPREADSHEETS
    for file in folder.with_suffix(*_DESCRIBING, *_YAML):
        is_known = file in match.accounted or file.with_suffix("") in table_stems or "ImageSets" in folder.parts(file)
        if is_known or is_documentation(file) or folder.is_sidecar(file) or is_submission(file):
            continue
        is_suspect = file.suffix.lower() in suspect_suffixes or file.stem.lower() in ("gt", "groundtruth")
        if is_suspect or is_named_as_split(file) or _count_image_names(folder, file) >= many:
            unread.append(file)
    return unread


def find_unread_sidecars(folder: Folder, match: LayoutMatch) -> list[Path]:
    """Files that are so many that each may be about one image. Words beside an image are its caption."""
    files = [file for file in folder.with_suffix(*_DESCRIBING) if file not in match.accounted]
    if len(files) < _MIN_UNNAMED_SIDECARS:
        files = list(filter(folder.is_sidecar, files))
    captions = {image.with_suffix(".txt") for image in match.rows} if files else set()
    files = [file for file in files if file not in captions or re.fullmatch(r"[-\d.e,;\s]*", read_start(file, 32))]
    return files if len(files) >= _MANY * len(match.rows) else []


def find_unknown_files(folder: Folder, match: LayoutMatch) -> list[Path]:
    """Those that may be images without their extension."""
    unknown = [file for file in folder.others if file.suffix.lower() not in (*_DESCRIBING, *_YAML)]
    return [
        file for file in unknown if not (is_documentation(file) or folder.is_sidecar(file) or file in match.accounted)
    ]
