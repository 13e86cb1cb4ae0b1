"""What a source holds."""

from typing import Any, NamedTuple

from ..evidence.folder import Folder
from ..legends import Legend


class Found(NamedTuple):
    splits: Any  # datasets or streams, by name
    layout: str
    why: str
    legend: Legend | None = None  # of the masks
    folder: Folder | None = None  # if its layout has given the columns their standard names
