"""Images of individuals: Market-1501's folders and file names, and rows that know their camera."""

import logging
import re
from dataclasses import dataclass
from typing import Any

from datasets import Dataset

from ..metrics.retrieval import NO_CAMERA
from ..models.errors import InputError
from .labels import natural_order
from .layouts import Tree, by_folder
from .rows import Example, ImageRows, fetched, seed_from

logger = logging.getLogger(__name__)

_NAME = re.compile(r"(-?\d+)_c(\d+)")
_JUNK = -1
_ANSWERS = {"true": True, "1": True, "false": False, "0": False}
_ROLES = {
    **dict.fromkeys(("bounding_box_train", "image_train", "train"), "train"),
    **dict.fromkeys(("query", "image_query"), "query"),
    **dict.fromkeys(("bounding_box_test", "image_test", "gallery"), "gallery"),
}


def camera_in(file_name: str) -> int | None:
    """3, for a name such as 0001_c3s1_000451_03.jpg."""
    return int(match[2]) if (match := _NAME.match(file_name)) else None


def _rows(tree: Tree, **constants: Any) -> list[dict[str, Any]]:
    rows = []
    for names, file in tree.items():
        if not (match := _NAME.match(names[-1])):
            raise InputError(f"{file} is not named by identity and camera, as 0001_c3s1_000451_03.jpg is")
        if int(match[1]) != _JUNK:
            rows.append({"image": str(file.absolute()), "label": match[1], "camera": int(match[2]), **constants})
    if len(rows) < len(tree):
        logger.info(f"Images of the junk identity {_JUNK} were left out: {len(tree) - len(rows)}")
    return rows


def read_market(tree: Tree) -> dict[str, dict[str, list]] | None:
    """The columns of each split, if these are Market-1501's folders. `test` holds the queries and the gallery."""
    groups = by_folder(tree)
    if len(groups) == 1 and None not in groups and (inner := read_market(next(iter(groups.values())))):
        return inner
    folders = {_ROLES[name.lower()]: name for name in groups if name and name.lower() in _ROLES}
    if not ({"query", "gallery"} <= set(folders) or folders.get("train", "").lower() == "bounding_box_train"):
        return None
    found = ", ".join(folders.values())
    if len(folders.keys() & {"query", "gallery"}) == 1:
        raise InputError(f"a query folder and a gallery folder go together, but there are only {found}")
    if others := [file for name, files in groups.items() if name not in folders.values() for file in files.values()]:
        logger.warning(f"Images outside {found} were left out: {len(others)}, such as {others[0]}")
    trees = {role: groups[name] for role, name in folders.items()}
    splits = {
        "train": _rows(trees.get("train", {})),
        "test": _rows(trees.get("query", {}), is_query=True) + _rows(trees.get("gallery", {}), is_query=False),
    }
    return {name: {key: [row[key] for row in rows] for key in rows[0]} for name, rows in splits.items() if rows}


@dataclass(frozen=True)
class Sighting(Example):
    camera: str | None = None
    camera_number: int = NO_CAMERA  # among the data's cameras, which the model may not know
    view: str | None = None
    is_query: bool | None = None


def place_name(value: Any) -> str | None:
    """A camera or a view by name, whether a table holds it as a number or as text."""
    return None if value in (None, "") else str(value)


def places_in(dataset: Dataset, column: str) -> list[str]:
    values = dataset[column][:] if column in dataset.features else []
    return sorted(filter(None, set(map(place_name, values))), key=natural_order)


class IdentityRows(ImageRows):
    """Labels are in the model's numbering for training. Scored identities are new to it, and keep the data's."""

    def __init__(self, dataset: Dataset) -> None:
        super().__init__(dataset)
        self.camera_numbers = {name: number for number, name in enumerate(places_in(dataset, "camera"))}

    def example(self, row: dict[str, Any], entropy: tuple[int, ...], training: bool, weight: float = 1) -> Sighting:
        label = self._model_label(row["label"]) if training else row["label"]
        camera, view = (place_name(row.get(name)) for name in ("camera", "view"))
        is_query = row.get("is_query")
        if isinstance(is_query, str):
            is_query = _ANSWERS.get(is_query.lower(), is_query)
        if is_query not in (None, True, False):
            raise InputError(f"the column is_query holds {is_query!r}, not true or false")
        return Sighting(
            fetched(row["image"]),
            label,
            None,
            seed_from(*entropy),
            training,
            weight,
            camera=camera,
            camera_number=self.camera_numbers.get(camera or "", NO_CAMERA),
            view=view,
            is_query=is_query,
        )
