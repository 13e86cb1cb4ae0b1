"""What a source holds."""

from dataclasses import dataclass, field
from typing import Any

from ..folders.folder import Folder
from ..label_maps import LabelMap


@dataclass(frozen=True)
class LoadedData:
    splits: Any  # datasets or streams, by name
    layout: str
    why: str
    label_map: LabelMap | None = None  # of the masks
    folder: Folder | None = None  # if its layout has given the columns their standard names
    defects: list[str] = field(default_factory=list)  # each names a file whose image was left out
