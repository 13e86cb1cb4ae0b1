"""A layout's match, completed: each image has its split, and every file of the folder is accounted for."""

import os
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..layouts.layout import Layout, LayoutMatch, Rows
from ..options import BOXES, COLUMN_OF_TARGET, IMAGES, LABELS, MASKS, PAIRS, VALUES
from ..splits import GROUP, split_name
from . import unexplained
from .folder import Folder, LayoutError, Remedy
from .label_columns import may_hold_labels
from .names import column_key
from .parts import check_one_dataset
from .split_lists import read_split_lists
from .split_names import SPLIT_OF_SUBSET, subset_named
from .tables import find_tables
from .versions import check_no_versions

_NOUN_OF_TARGET = {
    LABELS: "label",
    MASKS: "mask",
    BOXES: "annotation",
    PAIRS: "input",
    VALUES: "value",
    IMAGES: "place",
}
_TRAINING = ("train", "trainval")


@dataclass
class Reading:
    layout: Layout
    target: str
    match: LayoutMatch
    splits: dict[str, Rows]

    def _roles(self) -> dict[Path, str]:
        """The column that each file is in: image, mask or degraded."""
        rows = [{"image": image, **row} for split in self.splits.values() for image, row in split.items()]
        cells = [(column, cell) for row in rows for column, cell in row.items()]
        cells += [
            ("degraded", file) for row in rows if isinstance(row.get("degraded"), list) for file in row["degraded"]
        ]
        return {cell: column for column, cell in cells if isinstance(cell, Path)}

    def annotations(self) -> dict[str, dict[Path, object]]:
        column = COLUMN_OF_TARGET[self.target]
        return {name: {image: row.get(column) for image, row in rows.items()} for name, rows in self.splits.items()}

    def files_in(self, *columns: str) -> list[Path]:
        return [file for file, role in self._roles().items() if role in columns]

    @property
    def has_one_class(self) -> bool:
        """As the one folder that holds all the images has. Such a reading is no rival to another."""
        cells = [row.get("label") for rows in self.splits.values() for row in rows.values()]
        classes = {name for cell in cells if cell for name in (cell if isinstance(cell, list) else [cell])}
        return self.target == LABELS and len(classes) < 2

    def contradicts(self, chosen: "Reading") -> bool:
        """A reading for another target does so if an example of the one is a mask or an input of the other."""
        if self.target == chosen.target:
            return self.annotations() != chosen.annotations()
        roles = chosen._roles()
        is_rival = len(self.match.defects) <= len(chosen.match.defects)
        return is_rival and any(roles.get(file, role) != role for file, role in self._roles().items())


def _find_stated_subsets(folder: Folder, match: LayoutMatch, target: str) -> tuple[dict[Path, str], set[Path]]:
    """By the user's template, the layout or else the lists; and the images that a list of training images rules out."""
    stated = match.subsets | {image: own["split"] for image, own in folder.pattern_fields.items() if "split" in own}
    if stated.keys() >= match.rows.keys():
        return stated, set()
    lists = read_split_lists(folder, target)
    for table in lists.tables:
        match.add_table(table)
    is_selection = any(subset in _TRAINING for subset in (lists.subsets | match.subsets).values())
    # `train.csv` with labels is no choice among the images, so an image without a row there is unexplained.
    are_labels = target in (LABELS, VALUES) and any(
        each.has_header and may_hold_labels(each, folder.options) for each in lists.tables
    )
    candidates = folder.images if lists.subsets and not are_labels else match.rows
    stated = lists.subsets | stated
    unlisted = {image for image in candidates if image not in stated and folder.split_of(image) in (None, "train")}
    return stated, unlisted if is_selection else set()


def _find_subsets_in_names(images: list[Path]) -> dict[Path, str | None]:
    """`train_1.png` beside `test_1.png`. Empty unless every name has a split, and there is one to hold out."""
    if not all(subset_named(image.stem) for image in images):
        return {}
    subsets = {image: subset_named(image.stem) for image in images}
    found = set(subsets.values())
    return subsets if len(found) > 1 and not found.isdisjoint(_TRAINING) else {}


def _assign_subsets(folder: Folder, match: LayoutMatch, target: str, images: list[Path]) -> dict[Path, str | None]:
    """What is stated, or else what the folders or the files' names say. None is for an image outside all splits."""
    stated, unlisted = _find_stated_subsets(folder, match, target)
    match.leave_out("Images in none of the lists of splits", [image for image in images if image in unlisted])
    by_folder = {image: folder.split_of(image) for image in images if image not in unlisted}
    is_class_named_as_split = any(subset_named(own.get("label", "")) for own in folder.pattern_fields.values())
    is_lone_folder = len(set(by_folder.values())) == 1 and not any(
        split_name(each[-1]) for each in folder.split_folders
    )
    is_all_there_is = target == IMAGES and is_lone_folder  # such as val2017, with nothing else to train on
    if is_class_named_as_split or is_all_there_is:
        by_folder = dict.fromkeys(by_folder)
    if not (stated or is_class_named_as_split or any(by_folder.values())):
        by_folder |= _find_subsets_in_names(list(by_folder))
    subsets = {image: stated.get(image, split) for image, split in by_folder.items()}
    if any(subsets.get(image) in _TRAINING for image in match.rows):
        return subsets
    return {image: subset or "train" for image, subset in subsets.items()}


def _make_row(folder: Folder, match: LayoutMatch, image: Path, subset: str) -> dict[str, Any]:
    row = dict(match.rows.get(image, {}))
    if subset in ("query", "gallery"):
        row["is_query"] = subset == "query"
    if "group" in folder.pattern_fields.get(image, ()):
        row[GROUP] = folder.pattern_fields[image]["group"]
    return row


def _split_rows(folder: Folder, match: LayoutMatch, target: str) -> tuple[dict[str, Rows], list[Path]]:
    """The splits, and the unexplained images. A held-out split may lack its annotations as a whole."""
    annotated = [image for image in match.rows if image in folder.kept]
    bare = [image for image in folder.images if image not in match.rows and image not in match.accounted]
    subsets = _assign_subsets(folder, match, target, [*annotated, *bare])
    annotated_subsets = {*_TRAINING, *map(subsets.get, annotated)}
    annotated_folders = {image.parent for image in annotated}
    splits: dict[str, Rows] = defaultdict(dict)
    strays = []
    gaps = []
    for image, subset in subsets.items():
        if subset is not None and (image in match.rows or subset not in annotated_subsets):
            splits[SPLIT_OF_SUBSET.get(subset, subset)][image] = _make_row(folder, match, image, subset)
        elif image not in match.rows and (image in match.gaps or image.parent in annotated_folders):
            gaps.append(match.gaps.get(image, f"{image} has no {_NOUN_OF_TARGET[target]}"))
        else:
            strays.append(image)
    if len(gaps) > max(3, len(annotated)) and not (folder.options.skip_bad_images or folder.options.names_layout):
        raise LayoutError(  # so many are no damage, but files that this reading does not explain
            f"{gaps[0]}, and so it is with most of the images",
            Remedy("To leave those out", {"skip_bad_images": True}),
        )
    match.defects += gaps
    return dict(splits), strays


def _add_group_column(folder: Folder, splits: dict[str, Rows], group_by: str) -> None:
    """Any table may hold the column that `group_by` names."""
    rows = {image: row for split in splits.values() for image, row in split.items()}
    for table in find_tables(folder).tables:
        for heading in table.headings:
            if column_key(heading) == column_key(group_by):
                for table_row in table.rows:
                    rows.get(table_row.image, {}).setdefault(heading, table_row.cells[heading])


def _refuse_unread(folder: Folder, unread: list[Path]) -> LayoutError:
    remedies = [folder.ignoring(unread, "To ignore them")]
    ending = os.path.commonprefix([image.name[::-1] for image in folder.images])[::-1]  # noqa: RUF071 (names, no paths)
    if not folder.options.image_pattern and (found := re.search(r"[_\-. ].*", ending)):
        purpose = f"If they name the images without the ending {found[0]}"
        remedies.append(Remedy(purpose, {"image_pattern": f"**/{{id}}{found[0]}"}))
    message = f"files such as {folder.show(unread)} may hold the images' labels or splits, but are not read"
    return LayoutError(message, *remedies)


def _check_beyond_doubt(folder: Folder, reading: Reading, unread: list[Path]) -> None:
    """What a layout only implies, any other file may contradict. What it states, only a list of splits can."""
    layout, match = reading.layout, reading.match
    if not layout.states_labels:
        check_no_versions(folder, list(match.rows), layout.name)
        unread = [*unread, *unexplained.find_unread_sidecars(folder, match)]
    else:
        unread = list(filter(unexplained.is_named_as_split, unread)) if len(reading.splits) == 1 else []
    if reading.target in (MASKS, BOXES, PAIRS):  # for labels, such folders may be the classes
        check_one_dataset(folder, reading.splits, layout.name)
    if unread:
        raise _refuse_unread(folder, unread)


def complete_reading(folder: Folder, layout: Layout, target: str, match: LayoutMatch) -> Reading:
    """Raises LayoutError if files are left unexplained, unless the user has said how to read the folder."""
    options = folder.options
    match = replace(match, accounted=set(match.accounted), defects=[*match.defects], warnings=[*match.warnings])
    needs_no_labels = target == IMAGES and options.target in (IMAGES, PAIRS)
    if options.layout in (None, "table", "value-table") and not needs_no_labels:
        unexplained.check_undamaged(folder, match)
    splits, strays = _split_rows(folder, match, target)
    if strays and not options.names_layout:
        raise LayoutError(
            f"read as {layout.name}, {folder.root} has {len(strays):,} images that are in no split or have no "
            f"{_NOUN_OF_TARGET[target]}, such as {folder.show(strays)}",
            folder.ignoring(strays, "To leave those out"),
        )
    reading = Reading(layout=layout, target=target, match=match, splits=splits)
    unread = unexplained.find_unread_documents(folder, layout, match)
    if not (options.names_layout or needs_no_labels):
        _check_beyond_doubt(folder, reading, unread)
    if options.image_pattern:
        strays += [image for image in folder.unexcluded if image not in folder.kept and image not in match.accounted]
    match.leave_out("Images that this reading has no place for", strays)
    match.leave_out("Files that may hold labels or splits", unread)
    match.leave_out("Files without an image's extension", unexplained.find_unknown_files(folder, match))
    if options.group_by:
        _add_group_column(folder, splits, options.group_by)
    return reading
