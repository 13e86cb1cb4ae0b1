"""The tables and text lists that name a folder's images."""

import logging
import re
import zipfile
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...models.errors import InputError, NotFoundError
from ..files import is_image
from .cells import DELIMITED, FILE_COLUMNS, LISTS, RECORDS, Cells, key_of, read_cells
from .folder import Folder, head_of, once
from .twins import twins_in
from .words import FILE, LABEL, MASK, words

logger = logging.getLogger(__name__)

METADATA_NAMES = ("metadata.csv", "metadata.jsonl")
SPLIT_OF_ROLE = {"trainval": "train", "query": "test", "gallery": "test"}

_ROLE = re.compile(
    r"(train(?:ing)?(?:val|test)?|val(?:id|idation)?|dev|test(?:ing)?|query|gallery)(?:list|set|images|files|labels)?"
)
_ROLES = {"tra": "train", "val": "validation", "dev": "validation", "tes": "test", "que": "query", "gal": "gallery"}
_ANNOTATION_KEYS = ('"annotations"', '"categories"', '"shapes"', '"rectanglelabels"', '"polygonlabels"')
_NO_DATA = re.compile(r"submission|^(readme|licen[cs]e|credits|attribution|copying)")
_ROWS_SEEN = 5000


def role_in(name: str) -> tuple[str | None, tuple[str, ...]]:
    """What a list's name says of its images, such as `validation` or `trainval`, and its other words."""
    matches = {word: match[1] for word in words(name) if (match := _ROLE.fullmatch(word))}
    roles = {_ROLES[role[:3]] for role in matches.values()}
    roles |= {_ROLES[end] for role in matches.values() for end in ("val", "tes") if end in role[3:]}
    role = "trainval" if roles == {"train", "validation"} else roles.pop() if len(roles) == 1 else None
    return role, tuple(word for word in words(name) if word not in matches)


@dataclass(eq=False)
class Table:
    file: Path
    has_header: bool
    lines: list[int] = field(default_factory=list)
    images: list[Path] = field(default_factory=list)
    columns: dict[str, list[Any]] = field(default_factory=dict)  # but for the one that names the images
    masks: list[Path | None] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)  # a message for each row whose image is not there

    @property
    def is_metadata(self) -> bool:
        return self.file.name.lower() in METADATA_NAMES

    @property
    def role(self) -> str | None:
        return role_in(self.file.stem)[0]

    def check_complete(self, skip: bool) -> None:
        """A few missing images are damage. Many mean that only a part of the dataset was downloaded."""
        is_part = not self.is_metadata and len(self.missing) > max(3, len(self.images) / 3)
        if self.missing and not (skip or is_part):
            raise NotFoundError(f"{self.missing[0]}. To go on without such rows, pass --skip_bad_images")
        if self.missing:
            logger.warning(f"Rows whose image is not there were left out: {len(self.missing):,}, as {self.missing[0]}")


def is_sidecar(folder: Folder, file: Path) -> bool:
    """A file about the one image whose name it has."""
    return file.stem in folder.by_name and file.suffix.lower() not in (*DELIMITED, ".jsonl", ".parquet")


def is_aside(file: Path) -> bool:
    """Credits, a competition's sample of predictions, or what `predict` or `embed` wrote."""
    start = head_of(file, 1 << 12).split("\n")[0] if file.suffix.lower() in (".csv", ".jsonl") else ""
    return bool(_NO_DATA.search(file.name.lower())) or _are_result_columns(re.findall(r"\w+", start))


def _are_result_columns(names: Collection[str]) -> bool:
    return "path" in names and any(name in names for name in ("top_k", "embedding", "nats_per_pixel", "matches"))


def names_in(folder: Folder, file: Path) -> set[str]:
    """The images' names and stems that occur near the start of any file."""
    text = head_of(file)
    if file.suffix.lower() in (".xlsx", ".ods") and zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as sheets:
            parts = [name for name in sheets.namelist() if re.search(r"sharedStrings|sheet1\.xml$|content\.xml", name)]
            text = "".join(sheets.open(name).read(1 << 23).decode(errors="ignore") for name in parts)
    cells = set(re.split(r"""[,;\t"'<>|\r\n]+""", text))
    tokens = {
        each
        for cell in cells
        for each in (cell.strip(), *cell.split(), cell.rpartition(" ")[0], re.sub(r"( -?\d+){1,8}$", "", cell))
    }
    return {token for token in tokens if folder.named(token)}


def _image_column(folder: Folder, file: Path, cells: Cells) -> int | None:
    keys, given = list(map(key_of, cells.header or ())), folder.options.image_column
    if given and key_of(given) in keys:
        return keys.index(key_of(given))
    is_metadata = file.name.lower() in METADATA_NAMES
    usual = next((keys.index(name) for name in FILE_COLUMNS if name in keys), None)
    if is_metadata and usual is not None:
        return usual
    rows, ranks = cells.rows[:: 1 + len(cells.rows) // _ROWS_SEEN], {}
    has_labels = folder.options.label_column or set(words(" ".join(keys))) & LABEL
    for column in range(len(keys) or min(3, max((len(row) for _, row in rows), default=0))):
        values = {value for _, row in rows for value in row[column : column + 1] if isinstance(value, str)}
        hits, heading = list(filter(folder.named, values)), set(words(cells.header[column]) if cells.header else ())
        if hits and all(map(str.isdecimal, hits)):  # any column of numbers names 1.jpg and 2.jpg
            covers = role_in(file.stem)[0] or 2 * len(hits) > min(len(twins_in(folder).photos), _ROWS_SEEN)
            is_unique = has_labels and len(values) == len(rows)
            is_id = (heading & FILE or is_unique) and not heading & LABEL if keys else column == 0
            hits = hits if covers and is_id and "classes" not in words(file.stem) else []
        if len(hits) > 1 or (hits and len(values) <= 3 and (keys or is_image(Path(hits[0])) or role_in(file.stem)[0])):
            is_file = is_image(Path(hits[0]))
            ranks[column] = (
                not heading & MASK,
                is_file,
                not hits[0].isdecimal() or bool(heading & FILE),
                len(hits),
                column == usual,
                bool(heading & FILE),
                -column,
            )
    if not ranks and is_metadata:
        raise InputError(
            f"{file} needs a file_name column; it has {', '.join(cells.header or ['no header'])}. To ignore that "
            f"file, pass {folder.ignoring(file)}"
        )
    return max(ranks, key=ranks.__getitem__, default=None)


def _mask_column(folder: Folder, header: list[str], columns: dict[str, list]) -> str | None:
    given = key_of(folder.options.mask_column or "mask_file_name")
    likely = [name for name in columns if key_of(name) == given] or [
        name
        for name, values in columns.items()
        if name in header and MASK & set(words(name)) and is_image(Path(str(next(filter(None, values), ""))))
    ]
    return next(iter(likely), None)


def _read_table(folder: Folder, file: Path) -> Table | None:
    cells = read_cells(file, folder.named)
    table = Table(file, cells.header is not None)
    if table.is_metadata and not cells.rows:
        raise InputError(f"{file} has no rows; fill it in, or remove it")
    if (at := _image_column(folder, file, cells)) is None or _are_result_columns(cells.header or ()):
        return None
    header = cells.header or [f"column {index + 1}" for index in range(max(len(row) for _, row in cells.rows))]
    split = SPLIT_OF_ROLE.get(table.role or "", table.role) or folder.split_of(file)
    masks, kept = twins_in(folder).mask_files, []
    for line, row in cells.rows:
        row += [None] * (len(header) - len(row))
        if (name := row[at]) is None:
            raise InputError(f"{file}, line {line}: the image's file name is empty")
        # In metadata.csv, a name with an extension is a path from that file, and means no other.
        is_exact = table.is_metadata and is_image(Path(str(name))) and len(folder.named(str(name))) > 1
        if not (folder.exactly if is_exact else lambda name, _: folder.named(name))(str(name), file):
            table.missing.append(f"{file}, line {line}: there is no image {name!r}")
            continue
        table.lines.append(line)
        table.images.append(folder.find(_with_its_folder(folder, str(name), row), file, split, masks))
        kept.append(row)
    named = [(index, name) for index, name in enumerate(header) if index != at and not re.match("$|Unnamed: ", name)]
    table.columns = {name: [row[index] for row in kept] for index, name in named if table.has_header or index > at}
    if column := _mask_column(folder, cells.header or [], table.columns):
        for line, name, image in zip(table.lines, table.columns.pop(column), table.images, strict=True):
            if name is not None and not folder.named(name):
                raise NotFoundError(f"{file}, line {line}: there is no image {name!r}")
            table.masks.append(name and folder.find(name, file, split, {image}))
    if not table.has_header and at:
        table.columns["row id"] = [row[0] for row in kept]
    return table


def _with_its_folder(folder: Folder, name: str, row: list[Any]) -> str:
    """Where several folders hold 1.jpg, another cell of the row may say which is meant."""
    found = folder.named(name)
    parents = [] if len(found) == 1 or "/" in name else [file.parent.name for file in found if file.parent.name in row]
    return f"{parents[0]}/{name}" if len(parents) == 1 else name


def _tables(folder: Folder, suffixes: tuple[str, ...]) -> list[Table]:
    tables = []
    for file in folder.with_suffix(*suffixes):
        suffix, is_metadata = file.suffix.lower(), file.name.lower() in METADATA_NAMES
        if is_sidecar(folder, file) or (is_aside(file) and not is_metadata):
            continue
        if suffix == ".json" and any(key in head_of(file) for key in _ANNOTATION_KEYS):
            continue
        names = set() if is_metadata or suffix == ".parquet" else names_in(folder, file)
        try:
            table = _read_table(folder, file) if names or is_metadata or suffix == ".parquet" else None
        except InputError as error:
            if is_metadata:
                raise
            is_chance = all(map(str.isdecimal, names)) and len(names) <= 2
            is_prose = suffix in LISTS and not role_in(file.stem)[0] and (len(names) <= 2 or "UTF-8" not in str(error))
            if suffix == ".json" or is_prose or is_chance:
                continue  # perhaps no table at all; if it is about many images, it is left unexplained
            raise type(error)(f"{error}. To ignore that file, pass {folder.ignoring(file)}") from error
        if table and (suffix not in LISTS or table.role or len(table.missing) <= len(table.images)):
            tables.append(table)
    return tables


@once
def lists_in(folder: Folder) -> list[Table]:
    return _tables(folder, LISTS)


@once
def tables_in(folder: Folder) -> list[Table]:
    """With the text lists."""
    return _tables(folder, (*DELIMITED, *RECORDS)) + lists_in(folder)


def has_metadata(folder: Folder) -> bool:
    return any(file.name.lower() in METADATA_NAMES for file in folder.others)
