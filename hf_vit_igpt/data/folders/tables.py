"""The tables and text lists that name a folder's images."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...models.errors import InputError
from ..files import is_image, read_start
from .cells import DELIMITED, FILE_COLUMNS, LISTS, RECORDS, Cells, read_cells
from .folder import Folder, is_submission, once_per_folder
from .names import IMAGE_WORDS, LABEL_WORDS, MASK_WORDS, column_key, letter_words, word_set
from .paired_files import find_masks
from .split_names import subset_named

METADATA_NAMES = ("metadata.csv", "metadata.jsonl")
FILE_WORDS = IMAGE_WORDS | word_set("file filename filepath filepaths path id name photo picture fname url")

_DOCUMENTATION = re.compile(r"readme|licen[cs]e|credits|attribution|copying|changelog|requirements", re.IGNORECASE)
_ANNOTATION_KEYS = re.compile(r'"(annotations|annotation_id|categories|shapes|regions)"\s*:')
_RESULT_COLUMNS = {"top_k", "embedding", "nats_per_pixel", "matches", "interval"}
_ROWS_SEEN = 5000  # to find the column of the images


@dataclass
class TableRow:
    line: int
    image: Path
    cells: dict[str, Any]  # by heading, without the image's own


@dataclass(eq=False)
class Table:
    file: Path
    has_header: bool
    headings: list[str]  # without that of the images
    image_heading: str = ""
    rows: list[TableRow] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)  # a message for each row whose image is not there

    @property
    def is_metadata(self) -> bool:
        return self.file.name.lower() in METADATA_NAMES

    @property
    def is_submission(self) -> bool:
        return is_submission(self.file)

    @property
    def is_result(self) -> bool:
        """Whether `predict` or `embed` wrote it."""
        return bool(_RESULT_COLUMNS.intersection(self.headings))

    @property
    def has_run_lengths(self) -> bool:
        """Whether its rows are the regions of masks, so that no column labels a whole image."""
        return any(letter_words(heading) & {"rle", "encodedpixels", "pixels"} for heading in self.headings)

    @property
    def subset(self) -> str | None:
        return "test" if self.is_submission else subset_named(self.file.stem)

    def column(self, heading: str) -> list[Any]:
        return [row.cells[heading] for row in self.rows]


@dataclass
class Tables:
    tables: list[Table] = field(default_factory=list)
    damaged: dict[Path, str] = field(default_factory=dict)  # why each could not be read


def is_documentation(file: Path) -> bool:
    return bool(_DOCUMENTATION.match(file.name)) or file.suffix.lower() in (".md", ".rst", ".html", ".pdf")


def mentioned_images(folder: Folder, file: Path, numbers_too: bool = False) -> set[str]:
    """The names of images near the start of any file. Any file has bare numbers, so those count only if asked."""
    cells = re.findall(r"""[^\n\t,;"'<>|=\[\]]+""", read_start(file))
    tokens = {
        token for cell in cells for token in (cell.strip(), *cell.split(), re.sub(r"( -?\d+){1,50}$", "", cell.strip()))
    }
    return {token for token in tokens if folder.named(token) and (numbers_too or (token[1:] and not token.isdecimal()))}


def _names_images(folder: Folder, file: Path, heading: str | None, is_key: bool, values: set[str]) -> bool:
    hits = [value for value in values if folder.named(value)]
    if not hits:
        return False
    if not all(hit.isdecimal() for hit in hits):
        return 2 * len(hits) >= min(len(values), len(folder.images)) or is_image(Path(hits[0]))
    # Any column of numbers names 1.jpg and 2.jpg, so its heading, or the name of its list, must say that it does.
    covers_images = bool(subset_named(file.stem)) or 2 * len(hits) > min(len(folder.images), _ROWS_SEEN)
    is_class_list = bool(letter_words(file.stem) & {"classes", "names", "map"})
    words = letter_words(heading or "")
    return covers_images and not is_class_list and (is_key or bool(words & FILE_WORDS)) and not words & LABEL_WORDS


def _find_image_column(folder: Folder, file: Path, cells: Cells) -> int | None:
    keys = [column_key(name) for name in cells.header or ()]
    if folder.options.image_column and column_key(folder.options.image_column) in keys:
        return keys.index(column_key(folder.options.image_column))
    usual = [keys.index(name) for name in FILE_COLUMNS if name in keys]
    if file.name.lower() in METADATA_NAMES and "file_name" in keys:
        return usual[0]
    sample = cells.rows[:: 1 + len(cells.rows) // _ROWS_SEEN]
    candidates = {}
    for column in (*usual, *range(len(keys) or 2)):
        heading = cells.header[column] if cells.header else None
        values = {row[column] for _, row in sample if column < len(row) and isinstance(row[column], str)}
        is_mask = bool(letter_words(heading or "") & MASK_WORDS)
        is_key = column == 0 and (
            heading is None or (heading != "" and len(values) == len(sample) and all(map(folder.named, values)))
        )
        if not is_mask and _names_images(folder, file, heading, is_key, values):
            candidates[column] = any(is_image(Path(value)) for value in values)
    # A column of file names comes before one of bare ids.
    return max(candidates, key=candidates.__getitem__, default=None)


def _read_table(folder: Folder, file: Path) -> Table | None:
    cells = read_cells(file, folder.named)
    if not cells.rows and file.suffix.lower() in DELIMITED:
        raise InputError(f"{file} has no rows")
    image_column = _find_image_column(folder, file, cells)
    if image_column is None:
        return None
    header = cells.header or [f"column {index + 1}" for index in range(max(len(row) for _, row in cells.rows))]
    # pandas writes its index as a column without a heading.
    kept = {
        index: name for index, name in enumerate(header) if index != image_column and not re.match("$|Unnamed: ", name)
    }
    has_header = cells.header is not None
    table = Table(file=file, has_header=has_header, image_heading=header[image_column], headings=list(kept.values()))
    masks = find_masks(folder).files
    for line, row in cells.rows:
        row += [None] * (len(header) - len(row))
        name = row[image_column]
        if name is None:
            raise InputError(f"{file}, line {line}: the image's file name is empty")
        name = str(name)
        if "/" not in name and len(folder.named(name)) > 1:  # another cell may say which folder's 1.jpg is meant
            name = next((f"{each.parent.name}/{name}" for each in folder.named(name) if each.parent.name in row), name)
        image = folder.find_image(name, file, masks)
        if image is None:
            table.missing.append(f"{file}, line {line}: there is no image {name!r}")
        else:
            table.rows.append(TableRow(line, image, {heading: row[index] for index, heading in kept.items()}))
    if not table.rows:
        raise InputError(next(iter(table.missing), f"{file} has no rows"))
    return table


@once_per_folder
def find_tables(folder: Folder) -> Tables:
    found = Tables()
    for file in folder.with_suffix(*DELIMITED, *RECORDS, *LISTS):
        suffix = file.suffix.lower()
        is_about_one_image = folder.is_sidecar(file) and file.name.lower() not in METADATA_NAMES
        is_voc_list = "ImageSets" in folder.parts(file)  # `split_lists` reads the few of these that are splits
        if is_documentation(file) or is_about_one_image or is_voc_list:
            continue
        if suffix == ".json" and _ANNOTATION_KEYS.search(read_start(file)):
            continue
        if letter_words(file.stem) & LABEL_WORDS and file.stat().st_size == 0:
            found.damaged[file] = f"{file} is empty"
            continue
        if suffix in LISTS and not subset_named(file.stem) and not mentioned_images(folder, file, numbers_too=True):
            continue
        try:
            table = _read_table(folder, file)
        except InputError as error:
            # A text file may be any prose. It is a list if its name or its words say so.
            if suffix not in LISTS or subset_named(file.stem) or len(mentioned_images(folder, file)) > 2:
                found.damaged[file] = str(error)
            continue
        is_prose = table and suffix in LISTS and not table.subset and len(table.missing) > len(table.rows)
        if table and not is_prose:
            found.tables.append(table)
    return found
