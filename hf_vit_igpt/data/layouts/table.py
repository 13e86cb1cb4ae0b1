"""Tables or text lists give each image its labels, or its mask or objects."""

import logging
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...models.errors import InputError
from ..columns import KEPT_COLUMNS
from ..evidence.cells import key_of
from ..evidence.folder import Folder, UnclearError, once
from ..evidence.label_columns import is_file_fact, label_columns, labels_in, usual_column
from ..evidence.split_lists import marks_one_class, split_column, split_lists
from ..evidence.tables import Table, role_in, tables_in
from ..evidence.twins import twins_in
from ..identities import camera_in
from ..label_maps import legend_in
from .file_names import name_classes
from .folders import class_names_in, folder_classes
from .layout import BOXES, LABELS, MASKS, Fit, Layout, Reading, Rows, by_split, warn_of_left_out

logger = logging.getLogger(__name__)

_MINOR = 0.1  # of the images: a table about fewer gives way to what labels them all


def _columns(folder: Folder, table: Table) -> dict[str, list[Any]]:
    """Without the split. In a list the label is the first word, or else the first number, unless of a box."""
    split = split_column(table)
    columns = {name: values for name, values in table.columns.items() if name not in (split, "row id")}
    if table.has_header or folder.options.label_column or not columns:
        return columns
    if marks_one_class(table):
        return {}
    cells = list(columns.values())
    distinct = {str(value) for values in cells for value in values}
    if cells[1:] and distinct <= {"0", "1", "-1"} and distinct != {"1"}:
        return columns  # a mark for each class
    texts = [values for values in cells if not re.fullmatch(r"[-\d.,]+", str(values[0]))]
    is_box = len(cells) >= 4 or str(cells[0][0]).count(",") >= 3
    return {"label": (texts or cells)[0]} if texts or not is_box else {}


def _says_more(folder: Folder, table: Table) -> bool:
    asked = key_of(folder.options.label_column or "")
    return any(key_of(name) == asked or not is_file_fact(name, each) for name, each in _columns(folder, table).items())


@once
def _tables(folder: Folder) -> list[Table]:
    tables, photos = tables_in(folder), twins_in(folder).photos
    if metadata := [table for table in tables if table.is_metadata]:
        return metadata
    _, lists = split_lists(folder, tables, set(photos))
    tables = [table for table in tables if table in lists or not table.role]
    tables = [table for table in tables if table.masks or _says_more(folder, table)]
    minor = [table for table in tables if not table.role and len(set(table.images)) < _MINOR * len(photos)]
    major = [table for table in tables if table not in minor]
    covered = {image for table in major for image in table.images}
    if major or class_names_in(folder)[1:]:
        ignored = [table for table in minor if not major or covered.issuperset(table.images)]
        warn_of_left_out("Tables about a few of the images", [table.file for table in ignored])
        return [table for table in tables if table not in ignored]
    return tables


def _ignoring_kin(folder: Folder, table: Table) -> str:
    """With the lists of the other splits, and all the tables that differ from the first."""
    first, *others = _tables(folder)
    kind = role_in(first.file.stem)[1]
    rivals = [each.file for each in others if role_in(each.file.stem)[1] != kind] if table.role else []
    return folder.ignoring(*(rivals if table.file in rivals else [table.file]))


@dataclass
class _Merged:
    """The rows of all tables, by image."""

    rows: Rows = field(default_factory=dict)
    places: dict[Path, tuple[Table, int]] = field(default_factory=dict)
    conflicts: dict[str, str] = field(default_factory=dict)  # a message, by column
    names: dict[str, str] = field(default_factory=lambda: {key: key for key in (*KEPT_COLUMNS, "objects")})

    def add(self, folder: Folder, table: Table) -> None:
        columns = _columns(folder, table) | ({"mask": table.masks} if table.masks else {})
        if not folder.options.label_column and (usual := usual_column(columns)):
            columns["label"] = columns.pop(usual)
        columns = {self.names.setdefault(key_of(name), name): values for name, values in columns.items()}
        for index, (line, image) in enumerate(zip(table.lines, table.images, strict=True)):
            earlier, earlier_line = self.places.setdefault(image, (table, line))
            if table.is_metadata and (earlier, earlier_line) != (table, line):
                raise InputError(f"{table.file}, line {line}: {image.name!r} is listed twice")
            row = self.rows.setdefault(image, {})
            for name, values in columns.items():
                if row.get(name) is None:
                    row[name] = values[index]
                elif values[index] not in (None, row[name]) and name not in self.conflicts:
                    self.conflicts[name] = (
                        f"{table.file}, line {line}: {image.name!r} is listed twice, with another {name} than in "
                        f"{earlier.file}, line {earlier_line}. To ignore that file, pass {_ignoring_kin(folder, table)}"
                    )


def _named_numbers(folder: Folder, labels: dict[Path, Any]) -> dict[Path, Any]:
    """Class numbers take the names of the folders or files that go with them one to one, or those of a legend."""
    numbers = {image: label for image, label in labels.items() if label is not None}
    if not numbers or not all(isinstance(label, str) and label.isdecimal() for label in numbers.values()):
        return labels
    for classes in (folder_classes(folder), name_classes(folder)):
        pairs = {(number, classes[image]) for image, number in numbers.items() if classes.get(image)}
        if len(pairs) == len(names := dict(pairs)) == len(set(names.values())) == len(set(numbers.values())):
            return {image: names.get(label) for image, label in labels.items()}
    label_map = legend_in(folder)
    is_whole = label_map is not None and label_map.names.keys() == set(numbers.values())
    return {image: label_map.names.get(label) for image, label in labels.items()} if label_map and is_whole else labels


def _add_labels(folder: Folder, merged: _Merged, rows: Rows, needed: bool) -> None:
    tables, options = _tables(folder), folder.options
    names = dict.fromkeys(name for row in rows.values() for name in row if name != "mask")
    columns = {name: [row.get(name) for row in rows.values()] for name in names}
    if not (options.label_column or usual_column(columns)) and (not columns or (tables[0].is_metadata and not needed)):
        return
    place, flag = str(tables[0].file), folder.ignoring(*(table.file for table in tables))
    chosen = label_columns(columns, list(map(folder_classes(folder).get, rows)), options, place, flag)
    if conflicts := [merged.conflicts[name] for name in chosen if name in merged.conflicts]:
        raise UnclearError(conflicts[0])
    labels = dict(zip(rows, labels_in(columns, chosen, options.label_separator, place), strict=True))
    classes = folder_classes(folder)
    differ = [
        image for image, label in labels.items() if isinstance(label, str) and classes.get(image) not in (None, label)
    ]
    is_asked = tables[0].is_metadata or options.label_column or options.layout
    if differ and not is_asked and any(label and classes.get(image) == label for image, label in labels.items()):
        raise UnclearError(
            f"{place} labels some images as their folders do, but {differ[0]} as {labels[differ[0]]!r}. To go by "
            f"the table, pass --layout table; to go by the folders, pass {flag}"
        )
    for image, label in (labels if tables[0].is_metadata else _named_numbers(folder, labels)).items():
        rows[image] = {name: value for name, value in rows[image].items() if name not in chosen} | {"label": label}


def _with_unlisted(folder: Folder, rows: Rows) -> Rows:
    """Class folders label the images that no row names, if they are the table's classes. A test split needs none."""
    classes = folder_classes(folder)
    known = {row["label"] for row in rows.values() if isinstance(row.get("label"), str)}
    agree = known & set(classes.values()) and all(
        classes.get(image) in (None, row.get("label")) for image, row in rows.items()
    )
    tested = {image for table in tables_in(folder) if table.role == "test" for image in table.images}
    whole: Rows = {}
    for image in twins_in(folder).photos:
        if image in rows or (agree and classes.get(image)):
            whole[image] = rows.get(image) or {"label": classes.get(image)}
        elif image in tested or folder.split_of(image) == "test":
            whole[image] = {}
    return whole


def _tell_identities_apart(folder: Folder, splits: dict[str, Rows]) -> None:
    """Where there are queries, the test identities are new ones, whatever their numbers."""
    for split, rows in splits.items():
        for image, row in rows.items():
            row.setdefault("camera", camera_in(image.name))
            if split == "test" and row.get("label"):
                row["label"] = f"test {row['label']}"


def fit(folder: Folder) -> Fit | None:
    if not (tables := _tables(folder)):
        return None
    keys = {key_of(name) for table in tables for name in _columns(folder, table)}
    has_masks = any(table.masks for table in tables)
    has_labels = (keys - {"objects"} and not has_masks) or usual_column(keys) or folder.options.label_column
    targets = [BOXES] * ("objects" in keys) + [MASKS] * has_masks
    targets += [LABELS] * bool(has_labels or not targets)
    count = len({image for table in tables for image in table.images})
    named = ", ".join(folder.relative(table.file) for table in tables[:3])
    return Fit(f"{count:,} images are named in {named}", tuple(targets))


def read(folder: Folder, target: str) -> Reading:
    merged, tables = _Merged(), _tables(folder)
    for table in tables:
        table.check_complete(folder.options.skip_bad_images)
        merged.add(folder, table)
    rows = {image: merged.rows[image] for image in folder.images if image in merged.rows}
    _add_labels(folder, merged, rows, needed=target == LABELS and folder.options.target in (LABELS, None))
    masks = {row.get("mask") for row in rows.values()}
    rows = rows if tables[0].is_metadata else _with_unlisted(folder, rows)
    unlisted = [image for image in twins_in(folder).photos if image not in rows and image not in masks]
    warn_of_left_out("Images that no row names", unlisted)
    splits = by_split(folder, rows)
    for name, split in splits.items():
        for column in ("label", "mask"):
            bare = [image for image, row in split.items() if row.get(column) is None]
            if (
                not bare
                or len(bare) == len(split)
                or (column == "label" and folder.options.target != LABELS and bare[0] in merged.places)
            ):
                continue
            if listed := [merged.places[image] for image in bare if image in merged.places]:
                table, line = listed[0]
                raise InputError(f"{table.file}, line {line}: the {column} is missing ({len(listed):,} such rows)")
            warn_of_left_out(f"Images of the {name} split that no row names", bare)
            splits[name] = split = {image: row for image, row in split.items() if row.get(column) is not None}
    if not tables[0].is_metadata and any(table.role == "query" for table in tables):
        _tell_identities_apart(folder, splits)
    return Reading(splits, legend_in(folder) if any(masks) else None)


TABLE = Layout("table", fit, read)
