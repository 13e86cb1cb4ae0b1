"""What a layout is: it says whether it fits a folder and why, and then reads it."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..evidence.folder import Folder
from ..evidence.split_lists import split_lists, yaml_splits
from ..evidence.tables import SPLIT_OF_ROLE, Table, lists_in, tables_in
from ..evidence.trees import find_splits
from ..label_maps import LabelMap

logger = logging.getLogger(__name__)

# What a model is to learn from the images. With IMAGES, labels are welcome but not needed.
LABELS, MASKS, BOXES, PAIRS, IMAGES = "labels", "masks", "boxes", "pairs", "images"

Rows = dict[Path, dict[str, Any]]  # the columns of each image


class Fit(NamedTuple):
    why: str
    targets: tuple[str, ...]


class Reading(NamedTuple):
    splits: dict[str, Rows]
    label_map: LabelMap | None = None  # of the masks
    box_format: str | None = None  # where `objects` holds annotations
    classes: Sequence[str] = ()  # of the boxes, in their declared order


class Layout(NamedTuple):
    name: str
    fit: Callable[[Folder], Fit | None]
    read: Callable[[Folder, str], Reading]  # for a target


def warn_of_left_out(what: str, files: Sequence[Path]) -> None:
    if files:
        logger.warning(f"{what} were left out: {len(files):,}, such as {files[0]}")


def usable_tables(folder: Folder) -> list[Table]:
    """Naming a layout is how a user has the tables ignored."""
    return tables_in(folder) if folder.options.layout in (None, "table") else lists_in(folder)


def by_split(folder: Folder, rows: Rows, annotated: Sequence[Path] | None = None) -> dict[str, Rows]:
    """By the official lists, or else by the folders. Beside a list of training images, the others are left out."""
    roles, lists = split_lists(folder, usable_tables(folder), set(annotated or rows))
    roles = yaml_splits(folder) or roles
    for table in lists:
        table.check_complete(folder.options.skip_bad_images)
    trees = {} if rows.keys() <= roles.keys() else find_splits({folder.parts(file): file for file in rows}, False)
    placed = {file: split for split, tree in trees.items() for file in tree.values()}
    lists_train = bool({"train", "trainval"} & set(roles.values()))
    has_queries = "query" in roles.values()
    splits: dict[str, Rows] = defaultdict(dict)
    unplaced = []
    for file, row in rows.items():
        role = roles.get(file) or (None if lists_train and placed.get(file) == "train" else placed.get(file))
        if role is None:
            unplaced.append(file)
        elif file in folder.kept:
            split = SPLIT_OF_ROLE.get(role, role)
            splits[split][file] = row | {"is_query": role == "query"} if has_queries and split == "test" else row
    warn_of_left_out("Images in none of the splits", unplaced)
    return splits
