"""What the formats' writers share."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .kinds import Prelabel


class PrelabelWriter:
    """Fills the empty folder `root`, image by image."""

    def __init__(self, root: Path, files: Sequence[Path], class_names: Sequence[str]) -> None:
        self.root = root
        self.class_names = class_names

    def add(self, file: Path, prelabel: Prelabel) -> list[str]:
        """Write one image's pre-label, and return the paths of its copies below `root`."""
        raise NotImplementedError

    def finish(self) -> None:
        """Write what is known only after the last image."""

    def prepare_path(self, name: str) -> Path:
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def copy(self, file: Path, name: str) -> str:
        shutil.copyfile(file, self.prepare_path(name))
        return name


class JsonList:
    """A JSON list that grows in its file, so that memory stays flat. `before` is the text that leads up to it."""

    def __init__(self, path: Path, before: str = "") -> None:
        self.path = path
        self.length = 0
        path.write_text(f"{before}[")

    def append(self, item: dict[str, Any]) -> None:
        separator = "," if self.length else ""
        self._write(f"{separator}\n{json.dumps(item)}")
        self.length += 1

    def close(self, after: str = "") -> None:
        self._write(f"\n]{after}\n")

    def _write(self, text: str) -> None:
        with self.path.open("a") as file:
            file.write(text)
