"""Kaggle's run-length tables: a row for each region, with `EncodedPixels` as pairs of a start and a length.

Pixels are numbered from 1, down each column. The class is in `ClassId`, or follows the name, as in `7.jpg_Fish`.
"""

from pathlib import Path
from typing import Any

from ...models.errors import InputError, as_input_error
from ..files import read_start
from ..folders.cells import read_cells
from ..folders.folder import Folder, is_submission
from ..folders.names import column_key
from ..labels import is_blank, tidy_name
from ..objects import Annotation, Shape, upright_size
from ..options import MASKS
from .annotations import add_empty_training_images, annotation_layout
from .layout import LayoutMatch

_RUNS = "encodedpixels"
_CLASS_COLUMNS = ("classid", "class", "label")


def _to_coco_runs(text: str, image: Path) -> dict[str, Any]:
    """COCO gives the lengths of the gaps and of the runs, in turn."""
    width, height = upright_size({"path": image, "bytes": None}) or (0, 0)
    numbers = [int(number) for number in text.split()]
    counts = []
    position = 1
    for start, length in sorted(zip(numbers[::2], numbers[1::2], strict=True)):
        counts += [start - position, length]
        position = start + length
    counts.append(height * width + 1 - position)
    if min(counts) < 0:
        raise ValueError(f"they overlap, or pass the end of {image}")
    return {"size": [height, width], "counts": counts}


def _read_file(folder: Folder, file: Path, match: LayoutMatch) -> None:
    cells = read_cells(file, folder.named)
    keys = [column_key(heading) for heading in cells.header or ()]
    for line, row in cells.rows:
        fields = dict(zip(keys, row, strict=False))
        name = str(row[0])
        label = next((fields[key] for key in _CLASS_COLUMNS if fields.get(key)), "foreground")
        if keys[0] in ("image_label", "imageid_classid"):
            name, _, label = name.rpartition("_")
        image = folder.find_image(name, file)
        if image is None:
            match.reject(None, f"{file}, line {line}: there is no image {name!r}")
        elif image not in match.accounted:
            empty = {"objects": Annotation(f"{file}, image {image.name}", [])}
            shapes = match.rows.setdefault(image, empty)["objects"].shapes
            try:
                with as_input_error(f"{file}, line {line}: the runs are damaged", ValueError):
                    if not is_blank(fields.get(_RUNS)):
                        shapes.append(Shape(tidy_name(label), (), _to_coco_runs(fields[_RUNS], image)))
            except InputError as error:
                match.reject(image, error)


def _parse(folder: Folder) -> LayoutMatch | None:
    headers = {file: read_start(file, 200).partition("\n")[0].lower() for file in folder.with_suffix(".csv")}
    files = [file for file, header in headers.items() if _RUNS in header and not is_submission(file)]
    if not files:
        return None
    match = LayoutMatch(f"{folder.relative(files[0])} has run-length masks", accounted=set(files))
    for file in files:
        _read_file(folder, file, match)
    add_empty_training_images(folder, match)
    return match


RUN_LENGTH_TABLE = annotation_layout("run-length-table", (MASKS,), _parse, is_derived=True)
