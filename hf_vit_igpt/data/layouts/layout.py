"""What a layout is, and what it gives for a folder that follows it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..folders.folder import Folder, describe_left_out
from ..folders.tables import Table
from ..label_maps import LabelMap

Rows = dict[Path, dict[str, Any]]  # the columns of each image


@dataclass
class LayoutMatch:
    """A file that is in neither `rows` nor `accounted` is unexplained, and may stop the reading."""

    why: str
    rows: Rows = field(default_factory=dict)
    subsets: dict[Path, str] = field(default_factory=dict)  # where the layout itself states an image's split
    accounted: set[Path] = field(default_factory=set)  # annotation files, masks, and images that it leaves out
    defects: list[str] = field(default_factory=list)  # each names its file, whose image is in no row
    gaps: dict[Path, str] = field(default_factory=dict)  # what to say of an image that needs an annotation and has none
    warnings: list[str] = field(default_factory=list)
    label_map: LabelMap | None = None  # of the masks
    box_format: str = "xyxy"
    classes: Sequence[str] = ()  # of the shapes, in their declared order
    is_multi_label: bool = False  # the tool was set to allow several tags, or none, for an image

    def leave_out(self, what: str, files: Sequence[Path]) -> None:
        self.accounted.update(files)
        if files:
            self.warnings.append(describe_left_out(what, files))

    def reject(self, image: Path | None, defect: object) -> None:
        self.defects.append(str(defect))
        if image is not None:
            self.rows.pop(image, None)
            self.accounted.add(image)

    def add_table(self, table: Table) -> None:
        """A few missing images are damage. Many mean that only a part of the dataset was downloaded."""
        if table.file in self.accounted:
            return
        self.accounted.add(table.file)
        if len(table.missing) > max(3, len(table.rows) / 3) and not table.is_metadata:
            count = len(table.missing)
            self.warnings.append(f"Rows whose image is not there were left out: {count:,}, as {table.missing[0]}")
        else:
            self.defects += table.missing


@dataclass(frozen=True)
class Layout:
    name: str
    targets: tuple[str, ...]
    read: Callable[[Folder, str], LayoutMatch | None]  # for a target; None if the folder does not follow the layout
    options: tuple[str, ...] = ()  # the `ReadOptions` that it reads and most layouts do not; those refuse them
    is_one_dataset: bool = False  # its file names are so particular that no general layout competes with it
    is_derived: bool = False  # its files are often made from those of another layout, which is then read instead
    states_labels: bool = True  # if it only implies them, any table or annotation file may contradict it
