"""One folder for each predicted class. An image with several labels is copied into each of their folders."""

import logging
from collections.abc import Sequence
from pathlib import Path

from .kinds import Prelabel, Tags
from .names import flatten_paths, make_distinct, make_valid
from .writer import PrelabelWriter

logger = logging.getLogger(__name__)

_NO_LABEL = "no label"


class FoldersWriter(PrelabelWriter):
    def __init__(self, root: Path, files: Sequence[Path], class_names: Sequence[str]) -> None:
        super().__init__(root, files, class_names)
        self.names = flatten_paths(files)
        # A class whose name is valid comes first, so that it keeps that name if another's is changed to it.
        classes = sorted(dict.fromkeys(class_names), key=lambda name: make_valid(name) != name)
        *folders, self.unlabelled_folder = make_distinct([*map(make_valid, classes), _NO_LABEL])
        self.folder_of_class = dict(zip(classes, folders, strict=True))
        self.used_classes: set[str] = set()

    def add(self, file: Path, prelabel: Prelabel) -> list[str]:
        assert isinstance(prelabel, Tags)
        self.used_classes.update(prelabel.scores)
        folders = [self.folder_of_class[name] for name in prelabel.scores] or [self.unlabelled_folder]
        return [self.copy(file, f"{folder}/{self.names[file]}") for folder in folders]

    def finish(self) -> None:
        for name in sorted(self.used_classes):
            if self.folder_of_class[name] != name:
                logger.warning(f"A folder cannot be named {name!r}, so that class is in {self.folder_of_class[name]}/")
