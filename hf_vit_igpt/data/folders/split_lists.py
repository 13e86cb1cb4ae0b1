"""The splits that files state: lists such as train.txt, a table's split column, or VOC's ImageSets."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from ..files import read_text
from ..options import MASKS
from ..splits import SPLIT_COLUMNS, split_name
from .folder import Folder, LayoutError
from .names import column_key, letter_words, parse_split_name, subset_named
from .paired_files import find_masks
from .tables import Table, TableRow, find_tables

# For a column of true and false, the split of each.
_SPLITS_OF_FLAG = {
    "is_train": ("train", "test"),
    "is_training": ("train", "test"),
    "is_valid": ("validation", "train"),
    "is_val": ("validation", "train"),
    "is_validation": ("validation", "train"),
    "is_test": ("test", "train"),
}
_SPLIT_OF_NUMBER = {"0": "train", "1": "validation", "2": "test"}
_VOC_LISTS = ("train.txt", "val.txt", "trainval.txt", "test.txt")


@dataclass
class ListedSplits:
    subsets: dict[Path, str] = field(default_factory=dict)  # of each image: a split, or trainval, query or gallery
    tables: list[Table] = field(default_factory=list)


def find_split_column(table: Table) -> str | None:
    for heading in table.headings:
        key = column_key(heading)
        is_named = key in ("split", "partition", *_SPLITS_OF_FLAG)
        if not table.has_header and not table.subset:
            is_named = bool(letter_words(table.file.stem) & {"split", "splits", "partition"})
        are_splits = [split_name(str(value)) for value in set(map(str, table.column(heading)))]
        holds_splits = any(are_splits) and (key in SPLIT_COLUMNS or all(are_splits)) and key not in ("label", "class")
        if is_named or holds_splits:
            return heading
    return None


def is_split_list(table: Table) -> bool:
    return not (table.is_result or table.is_submission) and bool(table.subset or find_split_column(table))


def _read_subsets(folder: Folder, table: Table) -> dict[Path, str]:
    heading = find_split_column(table)
    if heading is None:
        return {row.image: str(table.subset) for row in table.rows}
    are_numbers = set(map(str, table.column(heading))) == _SPLIT_OF_NUMBER.keys()
    subsets = {}
    for row in table.rows:
        value = str(row.cells[heading])
        if column_key(heading) in _SPLITS_OF_FLAG:
            if_true, if_false = _SPLITS_OF_FLAG[column_key(heading)]
            subset: str | None = if_true if value.lower() in ("1", "1.0", "true", "yes") else if_false
        else:
            subset = _SPLIT_OF_NUMBER[value] if are_numbers else subset_named(value) or folder.split_of(row.image)
        if subset is None:
            raise LayoutError(
                f"{table.file}, line {row.line}: the column {heading!r} holds {value!r}, not train, validation or test",
                folder.ignoring([table.file], "To ignore that table"),
            )
        if subset == "train" and table.is_metadata:  # `datasets` goes by the folder, whatever the column says
            subset = folder.split_of(row.image) or subset
        subsets[row.image] = subset
    return subsets


def _read_voc_lists(folder: Folder, target: str) -> list[Table]:
    """VOC keeps each task's lists in a folder of its own. Where a task has none, the others' apply."""
    files = [file for file in folder.others if "ImageSets" in folder.parts(file) and file.name.lower() in _VOC_LISTS]
    own = [file for file in files if file.parent.name == ("Segmentation" if target == MASKS else "Main")]
    masks = find_masks(folder).files
    tables = []
    for file in own or files:
        table = Table(file=file, has_header=False, headings=[])
        for line, name in enumerate(map(str.strip, read_text(file).splitlines()), start=1):
            if image := folder.find_image(name, file, masks):
                table.rows.append(TableRow(line, image, {}))
            elif name:
                table.missing.append(f"{file}, line {line}: there is no image {name!r}")
        tables.append(table)
    return tables


def _conflict(folder: Folder, tables: list[Table], message: str) -> LayoutError:
    """Lists that differ only in the split's name are a set, as each of several folds is. Any one set can be used."""
    sets = defaultdict(list)
    for table in tables:
        sets[table.file.parent, parse_split_name(table.file.stem)[1]].append(table.file)
    files = [table.file for table in tables]
    if len(sets) == 1:
        return LayoutError(message, *(folder.ignoring([file], f"To ignore {file.name}") for file in reversed(files)))
    remedies = [
        folder.ignoring(set(files) - set(own), f"To split as {folder.relative(own[0])} does") for own in sets.values()
    ]
    return LayoutError(message, *remedies[:3])


def read_split_lists(folder: Folder, target: str) -> ListedSplits:
    tables = [*_read_voc_lists(folder, target), *filter(is_split_list, find_tables(folder).tables)]
    listed = ListedSplits(tables=tables)
    sources: dict[Path, Path] = {}
    for table in sorted(tables, key=lambda table: table.subset == "trainval"):
        for image, subset in _read_subsets(folder, table).items():
            earlier = listed.subsets.setdefault(image, subset)
            source = sources.setdefault(image, table.file)
            if {earlier, subset} == {"query", "gallery"}:  # a query is never matched with itself
                listed.subsets[image] = "query"
            elif earlier != subset and not (subset == "trainval" and earlier in ("train", "validation")):
                message = f"{table.file} lists {image.name}, which {source} puts in the {earlier} split too"
                raise _conflict(folder, tables, message)
    for table in find_tables(folder).tables:
        if table.is_submission:
            unplaced = [row.image for row in table.rows if folder.split_of(row.image) is None]
            listed.subsets = dict.fromkeys(unplaced, "test") | listed.subsets
    return listed
