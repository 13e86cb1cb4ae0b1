"""Writing into a folder that may hold an earlier result, and files of the user's."""

import json
import logging
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path

from ..models.errors import ExistsError
from .files import Content, check_writable, explain_write_errors, fill, replacing_file, write
from .ownership import (
    CARD_NAME,
    MANIFEST,
    MODEL,
    RECIPE_NAMES,
    STATE_NAME,
    latest_complete_checkpoint,
    model_files,
    own_files,
    recorded_files,
    written_files,
)

logger = logging.getLogger(__name__)

_STAGING, _READY, _TRASH, _STALE, _NEXT = (f".hf-vit-igpt-{name}" for name in "staging ready trash stale next".split())  # noqa: SIM905
# Readers take these as the sign of a whole model or checkpoint, so they go first and come last.
_SIGNS = ("config.json", STATE_NAME)


def remove(path: Path) -> None:
    """A folder goes at once, so that no part of it is left under its name."""
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    trash = path.with_name(_TRASH)
    shutil.rmtree(trash, ignore_errors=True)
    shutil.rmtree(path.rename(trash))


def is_half_replaced(folder: Path) -> bool:
    return (folder / _READY).is_dir()


def _files_below(folder: Path) -> list[str]:
    return sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*") if not file.is_dir())


def _lines(names: Iterable[str]) -> str:
    return "".join(f"{json.dumps(name)}\n" for name in sorted(names))


class OutputFolder:
    def __init__(self, path: str | os.PathLike) -> None:
        self.path = Path(path).expanduser()
        self.spared: set[str] = set()  # stay, though they are stale
        check_writable(self.path)
        if is_half_replaced(self.path) and os.environ.get("RANK", "0") == "0":
            self._finish()

    @cached_property
    def replaceable(self) -> set[str]:
        """Our files, and any model: whether that may be replaced is for `check_free` to say."""
        names, real = own_files(self.path) | model_files(self.path), self.path.resolve()
        for parent in real.parents:  # an earlier command may have written here as part of a larger folder
            prefix = f"{real.relative_to(parent).as_posix()}/"
            names |= {name.removeprefix(prefix) for name in recorded_files(parent) if name.startswith(prefix)}
        return names

    def holds_model(self) -> bool:
        return bool(model_files(self.path) or latest_complete_checkpoint(self.path))

    def check_free(self, overwrite: bool) -> None:
        if not overwrite and self.holds_model():
            raise ExistsError(
                f"{self.path} already holds a model; choose another folder, or pass --overwrite_output_dir"
            )

    def check_not_source(self, source: str) -> None:
        """A whole model may replace itself, but a part of the folder's model must not go as an input."""
        if (file := Path(source).resolve()).parent == self.path.resolve() and MODEL.fullmatch(file.name):
            raise ExistsError(f"writing to {self.path} would replace the input {source}; choose another folder")

    def is_users(self, name: str) -> bool:
        if not os.path.lexists(self.path / name) or name in self.replaceable:
            return False
        top, _, rest = name.partition("/")
        return top not in self.replaceable and not (rest and rest in own_files(self.path / top))

    def check(self, names: Iterable[str]) -> None:
        """Refuse to write these if one of them is the user's."""
        folders = set()
        for name in names:
            folders.add((self.path / name).parent)
            if self.is_users(name):
                raise ExistsError(
                    f"this would replace {self.path / name}, which hf-vit-igpt did not write; move it, or choose "
                    "another folder"
                )
        for folder in folders:
            check_writable(folder)

    def record(self, *names: str) -> None:
        with explain_write_errors(self.path):
            if not (self.path / MANIFEST).exists():
                write(self.path / MANIFEST, _lines(written_files(self.path)))
            with (self.path / MANIFEST).open("a") as manifest:
                manifest.write("\n" + _lines(names))  # the line before may have been cut short
        self.replaceable.update(names)

    def add(self, files: dict[str, Content]) -> None:
        """Files that need no others of the folder. They are all written before the first is replaced."""
        self.check(files)
        if not self.replaceable >= files.keys() or not (self.path / MANIFEST).exists():
            self.record(*files)
        with ExitStack() as replacements:
            for name, content in files.items():
                fill(replacements.enter_context(replacing_file(self.path / name)), content)

    @contextmanager
    def replacing(self, *stale: re.Pattern) -> Iterator[Path]:
        """An empty folder to fill. Its files then take the place of our files whose names match `stale`."""
        with explain_write_errors(self.path, ". What it held is unchanged"):
            is_new = not self.path.exists()
            remove(self.staging)
            self.staging.mkdir(parents=True)
            try:
                yield self.staging
                self.take(self.staging, *stale)
            finally:
                shutil.rmtree(self.staging, ignore_errors=True)
                if is_new and not any(self.path.iterdir()):
                    self.path.rmdir()

    @property
    def staging(self) -> Path:
        return self.path / _STAGING

    def take(self, new: Path, *stale: re.Pattern) -> None:
        """Move the files of the subfolder `new` up. One rename decides it; what follows needs no room on the disk."""
        vars(self).pop("replaceable", None)
        if (new / CARD_NAME).exists() and self.is_users(CARD_NAME):
            logger.warning(f"{self.path / CARD_NAME} is your own, so no model card replaces it.")
            (new / CARD_NAME).unlink()
        if (new / RECIPE_NAMES[0]).exists() and self.is_users(RECIPE_NAMES[0]):
            (new / RECIPE_NAMES[0]).replace(new / RECIPE_NAMES[1])
        names = {name for name in _files_below(new) if not name.startswith(".")}
        self.check(names)
        removed = {name for name in self.replaceable - self.spared if any(kind.fullmatch(name) for kind in stale)}
        evident = {CARD_NAME, *RECIPE_NAMES, *model_files(new)}
        listed = {name for name in names - evident if not name.startswith("checkpoint-")}
        listed |= written_files(self.path) - removed
        with explain_write_errors(self.path, ". What it held is unchanged"):
            if listed or (self.path / MANIFEST).exists():
                (new / _NEXT).write_text(_lines(listed))
            (new / _STALE).write_text(json.dumps(sorted(removed, key=lambda name: name != _SIGNS[0])))
            new.rename(self.path / _READY)
        self._finish()

    def _finish(self) -> None:
        """Each step may be repeated, so the next command completes what a kill cut short."""
        ready = self.path / _READY
        with explain_write_errors(self.path, ". It is incomplete until the command is run again"):
            if (ready / _STALE).exists():
                for name in json.loads((ready / _STALE).read_bytes()):
                    if (self.path / name).parent.resolve().is_relative_to(self.path.resolve()):
                        remove(self.path / name)
                (ready / _STALE).unlink()
            if (ready / _NEXT).exists():
                (ready / _NEXT).replace(self.path / MANIFEST)
            names = [name for name in _files_below(ready) if not name.startswith(".")]
            for name in sorted(names, key=lambda name: (name == _SIGNS[0], Path(name).name in _SIGNS)):
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(ready / name, self.path / name)
            shutil.rmtree(ready)
        vars(self).pop("replaceable", None)


def save(path: Path, content: Content) -> None:
    """Write a file that the user named. A folder made for it is recorded as ours, so that it never becomes a class."""
    if not path.parent.exists() or (path.parent / MANIFEST).exists():
        OutputFolder(path.parent).record(path.name)
    write(path, content)
