"""The kinds of pre-label. A task's result converts itself to one of them, and the writers know no task."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..data.shapes import BACKGROUND


@dataclass(frozen=True)
class Box:
    label: str
    score: float
    left: float
    top: float
    width: float
    height: float


@dataclass(frozen=True)
class Boxes:
    xyxy: np.ndarray  # (objects, 4), in the upright image's pixels
    labels: Sequence[str]
    scores: np.ndarray

    def __iter__(self) -> Iterator[Box]:
        """Those that have an area. Cutting a box to the image may have left it none."""
        corners = self.xyxy.astype(float).round(2).tolist()
        for (left, top, right, bottom), label, score in zip(corners, self.labels, self.scores.tolist(), strict=True):
            if right > left and bottom > top:
                yield Box(label, score, left, top, width=round(right - left, 2), height=round(bottom - top, 2))


@dataclass(frozen=True)
class Mask:
    class_ids: np.ndarray  # (height, width)

    def regions(self, class_names: Sequence[str]) -> Iterator[tuple[str, np.ndarray]]:
        """Each class that occurs, with its pixels as booleans. In these formats the background is what is not drawn."""
        for class_id in np.unique(self.class_ids).tolist():
            if class_names[class_id] != BACKGROUND:
                yield class_names[class_id], self.class_ids == class_id


@dataclass(frozen=True)
class Tags:
    """The labels of a whole image."""

    scores: Mapping[str, float]  # of each label that it gets
    is_multi_label: bool


Prelabel = Boxes | Mask | Tags
