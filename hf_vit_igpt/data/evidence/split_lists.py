"""The official splits: from lists such as train.txt, from a table's split column, or from data.yaml."""

import logging
import os
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ...models.errors import InputError
from ..files import read_text, read_yaml
from ..splits import SPLIT_COLUMNS, split_name
from .cells import key_of
from .folder import Folder, once
from .tables import Table, role_in
from .words import words

logger = logging.getLogger(__name__)

Roles = dict[Path, str]  # a split, or trainval, query or gallery

_MARKED = {"is_valid": "validation", "is_val": "validation", "is_validation": "validation", "is_test": "test"}
_TRUE = ("1", "1.0", "true", "yes")
_SPLIT_WORDS = {"split", "splits", "partition"}
# Where each task has lists of its own, as in VOC, their folder says whose they are.
_FOLDER_OF_TARGET = {"boxes": "main", "masks": "segmentation"}


def split_column(table: Table) -> str | None:
    if not table.has_header:
        values = next(iter(table.columns.values()), [])
        is_split = _SPLIT_WORDS & set(words(table.file.stem)) or all(split_name(str(value)) for value in values)
        return (
            next(iter(table.columns))
            if values and is_split and not table.role and "row id" not in table.columns
            else None
        )
    for name, values in table.columns.items():
        if key_of(name) in ("split", "partition", "is_train", *_MARKED):
            return name
        is_likely = key_of(name) in SPLIT_COLUMNS or all(split_name(str(value)) for value in values)
        if is_likely and any(split_name(str(value)) for value in values) and key_of(name) not in ("label", "class"):
            return name
    return None


def _split_of_value(value: Any, heading: str, values: set[Any]) -> str | None:
    if heading in _MARKED:
        return _MARKED[heading] if str(value).lower() in _TRUE else "train"
    if heading == "is_train" or (values == {"0", "1"} and "train" in words(heading)):
        return "train" if str(value).lower() in _TRUE else "test"
    if values == {"0", "1", "2"}:
        return ("train", "validation", "test")[int(value)]
    return role_in(str(value))[0]


def _from_column(folder: Folder, table: Table, column: str) -> Roles:
    values, roles = table.columns[column], {}
    heading, distinct = key_of(column) if table.has_header else table.file.stem, set(map(str, values))
    for line, image, value in zip(table.lines, table.images, values, strict=True):
        if (role := _split_of_value(value, heading, distinct)) is None and not folder.split_of(image):
            raise InputError(
                f"{table.file}, line {line}: the column {column!r} holds {value!r}, not train, validation or test"
            )
        if role and not (table.is_metadata and role == "train" and folder.split_of(image)):
            roles[image] = role
    return roles


def _joined(folder: Folder, tables: list[Table]) -> list[Table]:
    """A list of splits may name the images by the numbers that another list gives them."""
    joined = []
    for numbered in (table for table in tables if "row id" in table.columns):
        by_id = dict(zip(numbered.columns["row id"], numbered.images, strict=True))
        for file in folder.with_suffix(".txt"):
            if file.parent == numbered.file.parent and _SPLIT_WORDS & set(words(file.stem)):
                rows = [line.split() for line in read_text(file).splitlines()]
                known = {line: row for line, row in enumerate(rows, start=1) if len(row) == 2 and row[0] in by_id}
                images, splits = [by_id[row[0]] for row in known.values()], [row[1] for row in known.values()]
                joined += [Table(file, False, list(known), images, {"split": splits})] * bool(known)
    return joined


def _roles(folder: Folder, family: list[Table]) -> Roles:
    roles: Roles = {}
    for table in sorted(family, key=lambda table: table.role == "trainval"):
        column = split_column(table)
        stated = _from_column(folder, table, column) if column else dict.fromkeys(table.images, table.role or "")
        for image, role in stated.items():
            both = {roles.setdefault(image, role), role}
            if len(both) > 1 and not ("trainval" in both and both & {"train", "validation"}):
                if both == {"query", "gallery"}:  # a query is never matched with itself
                    roles[image] = "query"
                    continue
                raise InputError(
                    f"{table.file} lists {image.name}, which is in the {roles[image]} split too; correct it, or "
                    f"ignore it with {folder.ignoring(table.file)}"
                )
    return roles


def marks_one_class(table: Table) -> bool:
    """A list such as cat_train.txt says with 1 or -1 whether each image shows that class."""
    values = set() if table.has_header else {str(value) for column in table.columns.values() for value in column}
    return (
        len(table.columns) == 1 and "-1" in values and values <= {"-1", "0", "1"} and bool(role_in(table.file.stem)[1])
    )


def split_lists(folder: Folder, tables: list[Table], images: Collection[Path]) -> tuple[Roles, list[Table]]:
    """The roles of `images`, and the tables that give them. Of several sets of lists, the one that fits best."""
    families = defaultdict(list)
    for table in tables + _joined(folder, tables):
        if (table.role or split_column(table)) and not marks_one_class(table):
            families[table.file.parent, role_in(table.file.stem)[1]].append(table)

    def rank(key: tuple[Path, tuple[str, ...]]) -> tuple[bool, float, bool, bool]:
        listed = {image for table in families[key] for image in table.images}
        own_folder = key[0].name.lower() == _FOLDER_OF_TARGET.get(folder.options.target or "boxes")
        common = sum(image in images for image in listed)
        by_column = any(map(split_column, families[key]))
        return own_folder, common / (len(listed) + len(images) - common), by_column, not key[1]

    ranks = {key: rank(key) for key in families}
    roles: Roles = {}
    used: list[Table] = []
    for key in (ranked := sorted(families, key=ranks.__getitem__, reverse=True)):
        is_near = key[0] == ranked[0][0]
        is_rival = not is_near and {table.role for table in families[key]} & {table.role for table in used}
        if is_rival and ranks[key] != ranks[ranked[0]]:
            continue
        stated = _roles(folder, families[key])
        if all(roles.get(image, role) == role for image, role in stated.items()):
            roles |= stated
        elif ranks[key] == ranks[ranked[0]]:
            rivals = [table.file for other in ranked[1:] if ranks[other] == ranks[key] for table in families[other]]
            raise InputError(
                f"{used[0].file} and {rivals[0]} split the images differently. To use the first, pass "
                f"{folder.ignoring(*rivals)}"
            )
        elif is_near and any(table.role == "validation" for table in families[key]):
            roles |= {image: role for image, role in stated.items() if roles.get(image, "train").startswith("train")}
        elif not any(map(split_column, used)):
            logger.warning(f"The splits are those of {used[0].file}, not of {families[key][0].file}.")
        used += families[key]
    return roles, used


def _below(folder: Folder, file: Path, base: str, entry: str) -> list[Path]:
    """The paths in data.yaml often start on another machine, or one folder too high."""
    names = [name for name in f"{base}/{entry}".replace("\\", "/").split("/") if name not in ("", ".", "..")]
    for start in range(len(names)):
        for parent in (file.parent, folder.root):
            if os.path.isdir(place := parent.joinpath(*names[start:])):
                return [image for image in folder.images if image.parts[: len(place.parts)] == place.parts]
            if os.path.isfile(place):
                lines = filter(folder.named, map(str.strip, read_text(place).splitlines()))
                return [folder.find(line, place, folder.split_of(place, by_name=True)) for line in lines]
    return []


@once
def yaml_splits(folder: Folder) -> Roles:
    roles: Roles = {}
    for file in folder.with_suffix(".yaml", ".yml"):
        try:
            content = read_yaml(file)
        except InputError:  # some other program's
            continue
        if roles or not isinstance(content, dict) or not {"train", "names"} <= content.keys():
            continue
        for key in sorted(filter(split_name, content), key=lambda key: (key != "train", key == "test")):
            entries = content[key] if isinstance(content[key], list) else [content[key]]
            base = str(content.get("path") or "")
            images = [image for entry in entries if entry for image in _below(folder, file, base, str(entry))]
            if any(image in roles for image in images):
                logger.warning(f"{file} gives images of another split as {key} too; they stay in the first.")
            roles = dict.fromkeys(images, str(split_name(key))) | roles
    return roles
