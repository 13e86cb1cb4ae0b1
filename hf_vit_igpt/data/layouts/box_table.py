"""A table with a row for each box: its image, its class if there are several, and its place.

The place is in `xmin`, `ymin`, `xmax` and `ymax`, or in `x1` to `y2`, or with no header in the four columns before the
class. For `x`, `y`, `w` and `h`, or for one column `bbox`, the option `box_format` must say what the numbers mean.
"""

from ..folders.folder import Folder, LayoutError
from ..folders.label_columns import NUMBER, find_usual_column
from ..folders.names import LABEL_WORDS, column_key, letter_words
from ..folders.paired_files import find_masks
from ..folders.tables import Table, find_tables
from ..labels import is_blank, tidy_name
from ..objects import Annotation, Shape
from ..options import BOXES
from ..shapes import OBJECT
from .annotations import add_empty_training_images
from .layout import Layout, LayoutMatch

_CORNERS = (("xmin", "ymin", "xmax", "ymax"), ("x1", "y1", "x2", "y2"))
_OTHER_COLUMNS = (("x", "y", "w", "h"), ("x", "y", "width", "height"), ("bbox",))


def _find_box_columns(table: Table) -> tuple[list[str], bool]:
    """Their headings, and whether they are known to be the corners."""
    first_row = table.rows[0].cells
    if not table.has_header:
        are_numbers = [bool(NUMBER.fullmatch(str(cell))) for cell in first_row.values()]
        return (table.headings[:4] if are_numbers[:5] == [True, True, True, True, False] else []), True
    headings = {column_key(heading).replace("_", ""): heading for heading in table.headings}
    for keys in (*_CORNERS, *_OTHER_COLUMNS):
        if headings.keys() >= set(keys) and (len(keys) == 4 or _is_box(first_row[headings["bbox"]])):
            return [headings[key] for key in keys], keys in _CORNERS
    return [], False


def _is_box(cell: object) -> bool:
    return isinstance(cell, list) and all(NUMBER.fullmatch(str(side)) for side in cell)


def _find_class_column(folder: Folder, table: Table) -> str | None:
    if asked := folder.options.label_column:
        if asked not in table.headings:
            raise LayoutError(f"label_column={asked!r} is not among the columns of {table.file}")
        return asked
    if not table.has_header:
        return table.headings[4]
    named = [heading for heading in table.headings if letter_words(heading) & (LABEL_WORDS | {"name", "type"})]
    return find_usual_column(table.headings) or next(iter(named), None)


def _add_boxes(table: Table, class_column: str | None, match: LayoutMatch) -> None:
    columns, _ = _find_box_columns(table)
    match.add_table(table)
    for row in table.rows:
        cells = [row.cells[heading] for heading in columns]
        label = row.cells[class_column] if class_column else OBJECT
        if row.image in match.accounted:
            continue
        empty = {"objects": Annotation(f"{table.file}, image {row.image.name}", [])}
        shapes = match.rows.setdefault(row.image, empty)["objects"].shapes
        if not any(cells) or all(map(is_blank, cells)):
            continue  # an image without objects
        if is_blank(label):
            match.reject(row.image, f"{table.file}, line {row.line}: the label is missing")
        else:
            shapes.append(Shape(tidy_name(label), cells if len(cells) == 4 else cells[0]))


def _find_box_tables(folder: Folder) -> list[Table]:
    return [table for table in find_tables(folder).tables if _find_box_columns(table)[0] and not table.is_submission]


def read(folder: Folder, target: str) -> LayoutMatch | None:
    tables = _find_box_tables(folder)
    if not tables:
        return None
    why = f"{folder.relative(tables[0].file)} has a row for each box"
    match = LayoutMatch(why, accounted=find_masks(folder).files)
    for table in tables:
        _add_boxes(table, _find_class_column(folder, table), match)
    add_empty_training_images(folder, match)
    shapes = {image: row["objects"].shapes for image, row in match.rows.items()}
    sides = (str(side) for own in shapes.values() for shape in own for side in shape.box)
    if not all(_find_box_columns(table)[1] for table in tables):  # it is read as an `objects` column, by `box_format`
        for image, own in shapes.items():
            match.rows[image] = {
                "objects": {"bbox": [each.box for each in own], "category": [each.name for each in own]}
            }
    elif all(side.startswith("0") or side in ("1", "1.0") for side in sides):
        match.box_format = "relative_xyxy"  # as in Open Images
    return match


BOX_TABLE = Layout("box-table", (BOXES,), read, options=("label_column",), is_derived=True)
