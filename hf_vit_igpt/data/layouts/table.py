"""Tables or text lists that name the images, and give each its labels, its mask or its objects.

A `metadata.csv` or `metadata.jsonl` rules out any other table. Otherwise the rows of all tables are joined by image.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..columns import KEPT_COLUMNS
from ..folders.folder import Folder, LayoutError, Remedy
from ..folders.label_columns import (
    choose_label_columns,
    find_usual_column,
    is_uncertain,
    may_hold_labels,
    read_columns,
    read_labels,
)
from ..folders.label_map_files import find_label_map
from ..folders.names import MASK_WORDS, column_key, letter_words
from ..folders.paired_files import find_masks
from ..folders.split_lists import group_into_sets
from ..folders.tables import METADATA_NAMES, Table, find_tables
from ..identities import camera_in
from ..options import BOXES, LABELS, MASKS
from .class_folders import find_class_folders
from .file_names import find_named_classes
from .layout import Layout, LayoutMatch, Rows


@dataclass
class JoinedTables:
    rows: Rows = field(default_factory=dict)
    places: dict[Path, str] = field(default_factory=dict)  # the file and line of each image's first row
    conflicts: dict[str, LayoutError] = field(default_factory=dict)  # by column; an error only if that one is used

    def column(self, heading: str) -> list[Any]:
        return [row.get(heading) for row in self.rows.values()]


def _ignoring_either(folder: Folder, tables: list[Table], first: Path, second: Path) -> list[Remedy]:
    """A table goes with the rest of its set, or the splits would be left with different kinds of label."""
    set_of = {file: files for files in group_into_sets(tables) for file in files}
    if set_of[first] == set_of[second]:
        set_of = {first: [first], second: [second]}
    return [folder.ignoring(set_of[file], f"To ignore {folder.show(set_of[file])}") for file in (first, second)]


def join_tables(folder: Folder, tables: list[Table]) -> JoinedTables:
    joined = JoinedTables()
    headings = {key: key for key in (*KEPT_COLUMNS, "objects", "label")}
    label_heading = None  # one table may say `class` where another says `label`
    for table in tables:
        columns = read_columns(table, folder.options)
        if not folder.options.label_column and (usual := find_usual_column(columns)):
            label_heading = label_heading or usual
            columns[label_heading] = columns.pop(usual)
        columns = {headings.setdefault(column_key(heading), heading): column for heading, column in columns.items()}
        for index, row in enumerate(table.rows):
            place = f"{table.file}, line {row.line}"
            earlier = joined.places.setdefault(row.image, place)
            cells = joined.rows.setdefault(row.image, {})
            for heading, column in columns.items():
                if cells.get(heading) is None:
                    cells[heading] = column[index]
                elif column[index] not in (None, cells[heading]) and heading not in joined.conflicts:
                    joined.conflicts[heading] = LayoutError(
                        f"{place}: {row.image.name!r} is listed twice, with another {heading} than in {earlier}",
                        *_ignoring_either(folder, tables, table.file, tables[0].file),
                    )
    joined.rows = {image: joined.rows[image] for image in folder.images if image in joined.rows}
    return joined


def _find_mask_column(folder: Folder, table: Table) -> str | None:
    for heading in table.headings:
        if folder.options.mask_column:
            is_called_so = column_key(heading) == column_key(folder.options.mask_column)
        else:
            is_called_so = bool(letter_words(heading) & MASK_WORDS)
        first = next(filter(None, table.column(heading)), None)
        if is_called_so and isinstance(first, str) and "." in first and folder.named(first):
            return heading
    return None


def _read_masks(folder: Folder, tables: list[Table], match: LayoutMatch) -> Rows:
    rows = {}
    for table in tables:
        if heading := _find_mask_column(folder, table):
            for row in filter(lambda row: row.cells[heading], table.rows):
                mask = folder.find_image(row.cells[heading], table.file, {row.image})
                if mask is None:
                    match.reject(row.image, f"{table.file}, line {row.line}: there is no mask {row.cells[heading]!r}")
                else:
                    rows[row.image] = {"mask": mask}
                    match.accounted.add(mask)
    return rows


def _name_numbers(folder: Folder, labels: dict[Path, Any]) -> dict[Path, Any]:
    """Class numbers take the names of the folders or files that go with them one to one, or those of a class list."""
    if not all(isinstance(label, str) and label.isdecimal() for label in labels.values()):
        return labels
    numbers = set(labels.values())
    for classes in (find_class_folders(folder), find_named_classes(folder)):
        pairs = {(number, classes[image]) for image, number in labels.items() if image in classes}
        names = dict(pairs)
        if len(pairs) == len(names) == len(set(names.values())) == len(numbers):
            return {image: names[number] for image, number in labels.items()}
    label_map = find_label_map(folder)
    if label_map is None or label_map.names.keys() != numbers:
        return labels
    return {image: label_map.names[number] for image, number in labels.items()}


def _read_labels(folder: Folder, tables: list[Table], joined: JoinedTables, match: LayoutMatch) -> dict[Path, Any]:
    """Also takes the columns of the labels out of the joined rows."""
    options, file = folder.options, tables[0].file
    classes = find_class_folders(folder)
    headings = dict.fromkeys(heading for row in joined.rows.values() for heading in row)
    columns = {heading: joined.column(heading) for heading in headings}
    chosen = choose_label_columns(columns, [classes.get(image) for image in joined.rows], options, file)
    for heading in chosen:
        if heading in joined.conflicts:
            raise joined.conflicts[heading]
    if options.uncertain_as == "skip":
        uncertain = [image for image, row in joined.rows.items() if is_uncertain(map(row.get, chosen))]
        match.leave_out("Images with an uncertain mark", uncertain)
        joined.rows = {image: row for image, row in joined.rows.items() if image not in match.accounted}
    cells = read_labels({heading: joined.column(heading) for heading in chosen}, options, tables[0], match.warnings)
    labels = {image: label for image, label in zip(joined.rows, cells, strict=True) if label is not None}
    for row in joined.rows.values():
        for heading in chosen:
            row.pop(heading, None)
    if tables[0].is_metadata:
        return labels

    labels = _name_numbers(folder, labels)
    in_folders = [image for image in labels if image in classes]
    differing = [image for image in in_folders if labels[image] != classes[image]]
    if 0 < len(differing) < len(in_folders) and not (options.label_column or options.layout):
        raise LayoutError(
            f"{file} labels some images as their folders do, but {differing[0]} as {labels[differing[0]]!r}",
            Remedy("To go by the table", {"layout": "table"}),
        )
    if not differing and set(map(str, labels.values())) & set(classes.values()):
        return classes | labels  # Tiny ImageNet has class folders to train on, and a list to validate
    return labels


def _tell_identities_apart(tables: list[Table], rows: Rows) -> None:
    """Where there are queries, the test identities are new ones, whatever their numbers."""
    tested = {row.image for table in tables if table.subset in ("query", "gallery") for row in table.rows}
    for image, row in rows.items():
        row.setdefault("camera", camera_in(image.name))
        if image in tested:
            row["label"] = f"test {row['label']}"


def _select_tables(folder: Folder, target: str) -> list[Table]:
    tables = find_tables(folder).tables
    if not folder.options.label_column:
        tables = [table for table in tables if table.is_metadata] or tables
    if target == BOXES:
        return [table for table in tables if "objects" in map(column_key, table.headings)]
    if target == MASKS:
        return [table for table in tables if _find_mask_column(folder, table)]
    if not folder.options.label_column:
        tables = [table for table in tables if not table.has_run_lengths]
    return [table for table in tables if may_hold_labels(table, folder.options)]


def _check_metadata(folder: Folder, target: str) -> None:
    table_files = {table.file for table in find_tables(folder).tables} | find_tables(folder).damaged.keys()
    for file in folder.others:
        if target == LABELS and file.name.lower() in METADATA_NAMES and file not in table_files:
            raise LayoutError(f"{file} needs a file_name column", folder.ignoring([file], "To ignore that file"))


def read(folder: Folder, target: str) -> LayoutMatch | None:
    tables = _select_tables(folder, target)
    if not tables:
        _check_metadata(folder, target)
        return None
    named = ", ".join(folder.relative(table.file) for table in tables[:3])
    match = LayoutMatch(f"the images are named in {named}", accounted=find_masks(folder).files)
    for table in tables:
        match.add_table(table)
    masks = _read_masks(folder, tables, match)
    if target == MASKS:
        match.rows = {image: masks[image] for image in folder.images if image in masks}
        match.label_map = find_label_map(folder)
        return match
    joined = join_tables(folder, tables)
    if target == BOXES:
        match.rows = joined.rows
        return match

    for row in joined.rows.values():
        row.pop("mask", None)  # the name of a file, where that column is expected to hold the mask itself
    labels = _read_labels(folder, tables, joined, match)
    for image in folder.images:
        if image in labels:
            match.rows[image] = joined.rows.get(image, {}) | {"label": labels[image]}
        elif image in joined.rows:
            match.gaps[image] = f"{joined.places[image]}: the label is missing"
    if any(table.subset == "query" for table in tables):
        _tell_identities_apart(tables, match.rows)
    return match


TABLE = Layout(
    "table", (LABELS, MASKS, BOXES), read, options=("label_column", "mask_column", "label_separator", "uncertain_as")
)
