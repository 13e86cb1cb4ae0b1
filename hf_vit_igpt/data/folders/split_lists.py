"""The splits that files state: lists such as train.txt, a table's split column, or VOC's ImageSets."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from ..files import is_image, read_text
from ..options import MASKS
from ..splits import SPLIT_COLUMNS, SPLITS, split_name
from .folder import Folder, LayoutError, group_by_folder
from .names import IMAGE_WORDS, LABEL_WORDS, column_key, letter_words, word_set
from .paired_files import find_masks
from .split_names import parse_split_name, subset_named
from .tables import Table, TableRow, find_tables

_TRUE = word_set("1 1.0 true yes")
_FALSE = word_set("0 0.0 false no none")
_SPLIT_OF_NUMBER = {"0": "train", "1": "validation", "2": "test"}
_VOC_LISTS = ("train.txt", "val.txt", "trainval.txt", "test.txt")


@dataclass
class ListedSplits:
    subsets: dict[Path, str] = field(default_factory=dict)  # of each image: a split, or trainval, query or gallery
    tables: list[Table] = field(default_factory=list)


def _find_flag_columns(table: Table) -> dict[str, str]:
    """The split of each column of true and false, such as `is_valid` or `is_training_image`."""
    has_labels = any(column_key(heading) in LABEL_WORDS for heading in table.headings)
    flags = {}
    for heading in table.headings:
        subset, others = parse_split_name(heading)
        is_flag = others[:1] == ("is",) and set(others[1:]) <= IMAGE_WORDS | {"set"}
        if has_labels and column_key(heading) in ("train", "test"):  # without labels, it may be the marks of a class
            is_flag = {str(value).lower() for value in table.column(heading)} <= _TRUE | _FALSE
        if is_flag and subset in SPLITS:
            flags[heading] = str(subset)
    return flags


def _read_flags(row: TableRow, flags: dict[str, str]) -> str:
    unflagged = "test" if "train" in flags.values() else "train"
    return next((split for heading, split in flags.items() if str(row.cells[heading]).lower() in _TRUE), unflagged)


def find_split_column(table: Table) -> str | None:
    flags = _find_flag_columns(table)
    for heading in table.headings:
        key = column_key(heading)
        is_named = key in ("split", "partition", *map(column_key, flags))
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
    flags = _find_flag_columns(table)
    subsets = {}
    for row in table.rows:
        value = str(row.cells[heading])
        if heading in flags:
            subset: str | None = _read_flags(row, flags)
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
    """VOC keeps each task's lists in a folder of its own. Where a task has none, the others' apply.

    A line names an image, an image and its mask, or, as in DAVIS, the folder of a video's frames.
    """
    files = [file for file in folder.others if "ImageSets" in folder.parts(file) and file.name.lower() in _VOC_LISTS]
    own = [file for file in files if file.parent.name == ("Segmentation" if target == MASKS else "Main")]
    masks = find_masks(folder).files
    frames: dict[str, list[Path]] = defaultdict(list)
    if files:
        for path, images in group_by_folder(folder.all_images).items():
            frames[path.name] += [image for image in images if image not in masks]
    tables = []
    for file in own or files:
        table = Table(file=file, has_header=False, headings=[])
        for line, text in enumerate(map(str.strip, read_text(file).splitlines()), start=1):
            first_word = text.partition(" ")[0]
            name = first_word if is_image(Path(first_word)) else text
            if image := folder.find_image(name, file, masks):
                table.rows.append(TableRow(line, image, {}))
            elif frames[name]:
                table.rows += [TableRow(line, frame, {}) for frame in frames[name]]
            elif name:
                table.missing.append(f"{file}, line {line}: there is no image {name!r}")
        tables.append(table)
    return tables


def group_into_sets(tables: list[Table]) -> list[list[Path]]:
    """Files that differ only in the split's name are a set, as each of several folds is."""
    sets = defaultdict(list)
    for table in tables:
        sets[table.file.parent, parse_split_name(table.file.stem)[1]].append(table.file)
    return list(sets.values())


def _conflict(folder: Folder, tables: list[Table], message: str) -> LayoutError:
    """Any one set of lists can be used."""
    sets = group_into_sets(tables)
    files = [table.file for table in tables]
    if len(sets) == 1:
        return LayoutError(message, *(folder.ignoring([file], f"To ignore {file.name}") for file in reversed(files)))
    remedies = [folder.ignoring(set(files) - set(own), f"To split as {folder.relative(own[0])} does") for own in sets]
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
