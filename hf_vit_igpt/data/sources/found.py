"""What a source holds."""

from typing import Any, NamedTuple

from ..evidence.folder import Folder
from ..label_maps import LabelMap


class LoadedData(NamedTuple):
    splits: Any  # datasets or streams, by name
    layout: str
    why: str
    label_map: LabelMap | None = None  # of the masks
    folder: Folder | None = None  # if its layout has given the columns their standard names
