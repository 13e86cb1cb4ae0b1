"""Tables that name the images, and give each one number or several to predict."""

from pathlib import Path

from ...models.errors import InputError
from ..files import read_start
from ..folders.cells import DELIMITED
from ..folders.folder import Folder, LayoutError, Remedy
from ..folders.label_columns import read_columns
from ..folders.names import column_key
from ..folders.paired_files import find_masks
from ..folders.tables import Table, find_tables
from ..folders.unexplained import check_undamaged
from ..numbers import AmbiguousNumberError
from ..options import VALUES, ReadOptions
from ..values import (
    VALUES_COLUMN,
    Columns,
    ReadValues,
    SeveralColumnsError,
    choose_value_columns,
    find_numeric_columns,
    is_quantity,
    read_values,
)
from .layout import Layout, LayoutMatch
from .table import JoinedTables, join_tables


def may_hold_values(table: Table, options: ReadOptions) -> bool:
    """The tables of `predict` hold targets only if `label_column` asks for them, and a sample submission never does."""
    if table.is_submission:
        return False
    if options.label_column:
        asked = {column_key(name.strip()) for name in [options.label_column, *options.label_column.split(",")]}
        if not asked.isdisjoint(map(column_key, table.headings)):
            return True
    return not table.is_result and bool(find_numeric_columns(read_columns(table, options), options.group_by))


def select_value_tables(folder: Folder) -> list[Table]:
    """A `metadata.csv` or `metadata.jsonl` with numbers rules out any other table."""
    tables = [table for table in find_tables(folder).tables if may_hold_values(table, folder.options)]
    if folder.options.label_column:
        return tables
    return [table for table in tables if table.is_metadata] or tables


def _choose_columns(columns: Columns, options: ReadOptions, file: Path) -> list[str]:
    try:
        return choose_value_columns(columns, options.label_column, options.group_by, str(file))
    except SeveralColumnsError as error:
        remedies = [Remedy(f"To predict {heading!r}", {"label_column": heading}) for heading in error.headings]
        all_columns = Remedy("To predict them all", {"label_column": ",".join(error.headings)})
        raise LayoutError(str(error), all_columns, *remedies) from None


def _read_values(joined: JoinedTables, headings: list[str], tables: list[Table], options: ReadOptions) -> ReadValues:
    # Spreadsheets write semicolons between the cells where the comma is the decimal mark.
    delimited = [table.file for table in tables if table.file.suffix.lower() in DELIMITED]
    has_semicolons = any(";" in read_start(file).strip().partition("\n")[0] for file in delimited)
    places = [joined.places[image] for image in joined.rows]
    columns = {heading: joined.column(heading) for heading in headings}
    try:
        return read_values(columns, places.__getitem__, options.decimal_mark, None if has_semicolons else ".")
    except AmbiguousNumberError as error:
        raise LayoutError(
            str(error),
            Remedy("If the decimal mark is a point", {"decimal_mark": "."}),
            Remedy("If it is a comma", {"decimal_mark": ","}),
        ) from None


def read(folder: Folder, target: str) -> LayoutMatch | None:
    options = folder.options
    tables = [] if options.has_label_pattern else select_value_tables(folder)
    if not tables:
        if options.target == VALUES and not options.has_label_pattern:
            check_undamaged(folder, LayoutMatch(why=""))  # the numbers may be in a table that cannot be read
        return None
    joined = join_tables(folder, tables)
    headings = dict.fromkeys(heading for row in joined.rows.values() for heading in row)
    columns = {heading: joined.column(heading) for heading in headings}
    if options.target != VALUES:  # nobody asked for regression, so numbers that may be classes do not suggest it
        columns = {heading: cells for heading, cells in columns.items() if is_quantity(cells)}
    chosen = _choose_columns(columns, options, tables[0].file)
    if not chosen:
        return None
    for heading in chosen:
        if heading in joined.conflicts:
            raise joined.conflicts[heading]
    values = _read_values(joined, chosen, tables, options)
    if not values.rows:
        raise InputError(next(iter(values.faults.values())))

    named = ", ".join(folder.relative(table.file) for table in tables[:3])
    match = LayoutMatch(f"{named} gives each image its {' and '.join(chosen)}", accounted=find_masks(folder).files)
    for table in tables:
        match.add_table(table)
    for row, image in enumerate(joined.rows):
        if row in values.rows:
            match.rows[image] = {VALUES_COLUMN: values.rows[row]}
        elif row in values.blank_rows:
            match.gaps[image] = values.faults[row]
        else:
            match.reject(image, values.faults[row])
    return match


VALUE_TABLE = Layout("value-table", (VALUES,), read, options=("label_column",))
