"""The file of a folder that names the classes of its masks."""

import re
from pathlib import Path

from ...models.errors import InputError
from ..label_maps import LabelMap, describe_conflict, read_label_map
from .folder import Folder, LayoutError, once_per_folder
from .split_names import subset_named
from .tables import find_tables

_CALLED_SO = re.compile(r"class|label|colou?r|legend|palette|names|categor|object", re.IGNORECASE)
_MAX_BYTES = 1 << 20


def find_label_map_files(folder: Folder) -> list[Path]:
    """`id2label.json`, or else the files that are named as lists of classes."""
    if files := [file for file in folder.others if file.name == "id2label.json"]:
        return files
    tables = {table.file for table in find_tables(folder).tables}
    files = [file for file in folder.with_suffix(".csv", ".tsv", ".txt", ".json") if _CALLED_SO.search(file.stem)]
    files = [file for file in files if not (file in tables or folder.is_sidecar(file) or subset_named(file.stem))]
    return [file for file in files if file.stat().st_size < _MAX_BYTES]


@once_per_folder
def find_label_map(folder: Folder) -> LabelMap | None:
    """Where there are several, they must agree."""
    found = {}
    for file in find_label_map_files(folder):
        try:
            if label_map := read_label_map(file):
                found[file] = label_map
        except InputError as error:
            raise LayoutError(str(error), folder.ignoring([file], "To go without its names")) from None
    if not found:
        return None
    first, *others = sorted(found, key=lambda file: len(file.parts))
    for other in others:
        if conflict := describe_conflict(first, found[first].names, other, found[other].names):
            raise LayoutError(
                conflict,
                folder.ignoring(others, f"To go by {folder.relative(first)}"),
                folder.ignoring(found.keys() - {other}, f"To go by {folder.relative(other)}"),
            )
        if other.name == first.name:  # each split's may name only the classes that it has
            found[first].names.update(found[other].names)
    return found[first]
