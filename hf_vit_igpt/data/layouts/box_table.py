"""A CSV file with a row for each box: its image, its class and its corners."""

from collections import defaultdict

from ...models.errors import InputError
from ..evidence.cells import key_of
from ..evidence.folder import Folder, head_of
from ..evidence.label_columns import usual_column
from ..evidence.tables import SPLIT_OF_ROLE, tables_in
from ..labels import is_blank, tidied
from ..objects import Annotation
from .annotations import Annotations, Entry, annotation_layout

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def _parse(folder: Folder) -> Annotations | None:
    if not any("xmin" in head_of(file, 1 << 10).lower().replace("_", "") for file in folder.with_suffix(".csv")):
        return None
    entries = []
    for table in tables_in(folder):
        columns = {key_of(name).replace("_", ""): values for name, values in table.columns.items()}
        if not (columns.keys() >= set(_CORNERS) and (label := usual_column(table.columns))):
            continue
        table.check_complete(folder.options.skip_bad_images)
        rows = defaultdict(list)
        for row, image in enumerate(table.images):
            if is_blank(table.columns[label][row]):
                raise InputError(f"{table.file}, line {table.lines[row]}: the label is missing")
            rows[image].append(row)
        split = SPLIT_OF_ROLE.get(table.role or "", table.role)
        for image, own in rows.items():
            boxes = [[columns[side][row] for side in _CORNERS] for row in own]
            names = [tidied(str(table.columns[label][row])) for row in own]
            entries.append(
                Entry(image, Annotation(f"{table.file}, image {image.name}", boxes, names, [False] * len(own)), split)
            )
    return Annotations(entries)


BOX_TABLE = annotation_layout("box-table", _parse)
