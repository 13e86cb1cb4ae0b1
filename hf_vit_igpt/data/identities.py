"""Images of individuals: rows that know their camera."""

import re
from dataclasses import dataclass
from typing import Any

from datasets import Dataset

from ..metrics.retrieval import NO_CAMERA
from ..models.errors import InputError
from .labels import natural_order
from .rows import Example, ImageRows, download_if_remote, seed_from

IDENTITY_AND_CAMERA = re.compile(r"(-?\d+)_c(\d+)")
_NUMBERED_CAMERA = re.compile(r"(\d+)_\d+_(\d\d)_")
_ANSWERS = {"true": True, "1": True, "false": False, "0": False}


def camera_in(file_name: str) -> int | None:
    """3, for a name such as 0001_c3s1_000451_03.jpg or 0001_017_03_morning.jpg."""
    match = IDENTITY_AND_CAMERA.match(file_name) or _NUMBERED_CAMERA.match(file_name)
    return int(match[2]) if match else None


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
            download_if_remote(row["image"]),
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
