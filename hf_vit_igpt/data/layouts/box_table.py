"""A table with a row for each box: its image, its class, and `xmin`, `ymin`, `xmax` and `ymax`."""

from ..folders.folder import Folder
from ..folders.label_columns import find_usual_column
from ..folders.names import column_key
from ..folders.tables import find_tables
from ..labels import is_blank, tidy_name
from ..objects import Annotation, Shape
from ..options import BOXES
from .annotations import annotation_layout
from .layout import LayoutMatch
from .voc import find_voc_files

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def _parse(folder: Folder) -> LayoutMatch | None:
    if find_voc_files(folder) and folder.options.layout is None:
        return None  # the tables were made from those files, and add only the splits
    match = None
    for table in find_tables(folder).tables:
        headings = {column_key(heading).replace("_", ""): heading for heading in table.headings}
        label = folder.options.label_column or find_usual_column(table.headings)
        if not headings.keys() >= set(_CORNERS) or label not in table.headings or table.is_submission:
            continue
        match = match or LayoutMatch(f"{folder.relative(table.file)} has a row for each box")
        match.add_table(table)
        for row in table.rows:
            if is_blank(row.cells[label]):
                match.reject(row.image, f"{table.file}, line {row.line}: the label is missing")
            elif row.image not in match.accounted:
                empty = {"objects": Annotation(f"{table.file}, image {row.image.name}", [])}
                box = [row.cells[headings[corner]] for corner in _CORNERS]
                match.rows.setdefault(row.image, empty)["objects"].shapes.append(
                    Shape(tidy_name(row.cells[label]), box)
                )
    return match


BOX_TABLE = annotation_layout("box-table", (BOXES,), _parse)
