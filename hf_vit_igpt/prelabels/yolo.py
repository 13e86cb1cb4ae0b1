"""Ultralytics YOLO: `images/train/`, `labels/train/` and `data.yaml`, or for a classifier, `train/CLASS/`."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath

import numpy as np
import yaml

from ..models.errors import InputError
from ..models.images import read_header
from .folders import FoldersWriter
from .kinds import Boxes, Mask, Prelabel, Tags
from .names import mirror_paths
from .polygons import trace_polygons
from .writer import PrelabelWriter

_SPLITS = """train: images/train
val: images/train  # Ultralytics requires one. Name held-out images here before you trust a score.
"""


class YoloWriter(PrelabelWriter):
    def __init__(self, root: Path, files: Sequence[Path], class_names: Sequence[str]) -> None:
        super().__init__(root, files, class_names)
        self.files = files
        # Ultralytics finds a label file by replacing the last `images` in its image's path.
        self.paths = mirror_paths(files, without_folder="images")
        self.class_ids = {name: number for number, name in enumerate(dict.fromkeys(class_names))}

    @cached_property
    def class_folders(self) -> FoldersWriter:
        return FoldersWriter(self.root / "train", self.files, self.class_names)

    def add(self, file: Path, prelabel: Prelabel) -> list[str]:
        if isinstance(prelabel, Tags):
            if prelabel.is_multi_label:
                raise InputError(
                    "the format yolo has no form for several labels per image; use label-studio or folders"
                )
            return [f"train/{name}" for name in self.class_folders.add(file, prelabel)]

        header = read_header(file)
        lines = []
        for name, points in self._find_points(prelabel):
            fractions = (points / (header.width, header.height)).ravel()
            lines.append(f"{self.class_ids[name]} {' '.join(f'{value:.7f}' for value in fractions)}\n")
        label_name = PurePosixPath(self.paths[file]).with_suffix(".txt")
        self.prepare_path(f"labels/train/{label_name}").write_text("".join(lines))
        return [self.copy(file, f"images/train/{self.paths[file]}")]

    def _find_points(self, prelabel: Boxes | Mask) -> Iterator[tuple[str, np.ndarray]]:
        """Each line's class and its pairs of numbers, in pixels: a box's centre and size, or a polygon's corners."""
        if isinstance(prelabel, Boxes):
            for box in prelabel:
                centre = (box.left + box.width / 2, box.top + box.height / 2)
                yield box.label, np.array([centre, (box.width, box.height)])
        else:
            for name, region in prelabel.regions(self.class_names):
                for polygon in trace_polygons(region):
                    yield name, polygon

    def finish(self) -> None:
        if (self.root / "train").exists():
            self.class_folders.finish()
            return
        names = yaml.safe_dump({"names": dict(enumerate(self.class_ids))}, allow_unicode=True)
        self.prepare_path("data.yaml").write_text(_SPLITS + names, encoding="utf-8")
