"""Label Studio's JSON export, full or minimal: rectangles, polygons and choices, in percent of the image."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from ...models.errors import InputError, NotFoundError, as_input_error
from ..evidence.folder import Folder, head_of
from ..evidence.twins import twins_in
from ..files import read_json
from ..labels import tidied
from ..objects import upright_size
from ..shapes import enclosing, rectangle, turned
from .annotations import Annotations, Entry, annotation_layout, drawn
from .layout import warn_of_left_out

_SIGN = re.compile(r'"(rectanglelabels|polygonlabels|brushlabels|choices)"\s*:')


def _shape(value: dict[str, Any], image: Path) -> tuple[str, list[float], Any]:
    if "points" in value:
        polygon = np.array(value["points"], float) / 100
    else:
        left, top = value["x"], value["y"]
        polygon = np.reshape(rectangle(left, top, left + value["width"], top + value["height"]), (-1, 2)) / 100
    if value.get("rotation"):  # in pixels, around the first corner
        size = np.array(upright_size({"path": image, "bytes": None}) or (1, 1))
        polygon = np.reshape(turned(polygon * size, value["rotation"], polygon[0] * size), (-1, 2)) / size
    name = (value.get("rectanglelabels") or value["polygonlabels"])[0]
    return tidied(name), enclosing(polygon), [polygon.ravel().tolist()]


def _results(task: dict[str, Any]) -> list[dict[str, Any]] | None:
    """Those of the task's last annotation. None if it has none."""
    if "data" not in task:
        values = [item for field in task.values() if isinstance(field, list) for item in field]
        return [value | {"value": value} for value in values if isinstance(value, dict)]
    done = [each for each in task.get("annotations") or () if not each.get("was_cancelled")]
    return ([each for each in done if each.get("ground_truth")] or done)[-1]["result"] if done else None


def _entry(folder: Folder, file: Path, task: dict[str, Any], results: list[dict[str, Any]]) -> Entry:
    texts = [value for value in task.get("data", task).values() if isinstance(value, str)]
    if (name := next(filter(folder.named, texts), None)) is None:
        raise NotFoundError(f"{file} is about an image {texts[0]!r} that is not in {folder.root}")
    split, place = folder.split_of(file, by_name=True), f"{file}, image {name}"
    image = folder.find(name, file, split, twins_in(folder).mask_files)
    values = [result["value"] for result in results if "value" in result]
    if any("brushlabels" in value for value in values):
        raise InputError(f"{place}: brush strokes are not read; export them from Label Studio as PNG masks")
    shapes = [_shape(value, image) for value in values if {"rectanglelabels", "polygonlabels"} & value.keys()]
    tags = [
        tidied(choice) for value in values if not {"x", "points"} & value.keys() for choice in value.get("choices", ())
    ]
    return Entry(image, drawn(place, shapes, (0, 0)), split, tags)


def _parse(folder: Folder) -> Annotations:
    entries, skipped = [], []
    for file in folder.with_suffix(".json"):
        if not _SIGN.search(head_of(file)) or not isinstance(tasks := read_json(file), list):
            continue
        with as_input_error(
            f"{file} is not as Label Studio writes it", LookupError, TypeError, ValueError, AttributeError
        ):
            for task in tasks:
                results = _results(task)
                entries += [] if results is None else [_entry(folder, file, task, results)]
                skipped += [file] * (results is None)
    warn_of_left_out("Tasks that nobody has annotated", skipped)
    return Annotations(entries, "relative_xyxy")


LABEL_STUDIO = annotation_layout("label-studio", _parse)
