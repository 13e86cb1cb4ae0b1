"""Writing into a folder that may hold an earlier result, and files of the user's."""

import json
import logging
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property
from pathlib import Path

from ..distributed import is_main_process
from ..models.errors import ExistsError, FileError
from .files import Content, check_writable, explain_write_errors, fill, replacing_file, write
from .integrity import STATE_NAME, find_model_damage, has_trainer_state
from .locking import lock_folder
from .ownership import (
    CARD_NAME,
    MANIFEST,
    MODEL,
    RECIPE_NAME,
    SPARE_RECIPE_NAME,
    checkpoints_in,
    model_files,
    own_files,
    recorded_files,
    written_files,
)

logger = logging.getLogger(__name__)

# New files are written to the staging folder. Renaming it to the ready folder commits them: from then on, the
# replacement is finished by this command or, if it is killed, by the next one that writes there.
_STAGING_FOLDER = ".hf-vit-igpt-staging"
_READY_FOLDER = ".hf-vit-igpt-ready"
_TRASH_FOLDER = ".hf-vit-igpt-trash"
# In the ready folder: the list of old files to delete, and the manifest to come.
_STALE_LIST = ".hf-vit-igpt-stale"
_NEXT_MANIFEST = ".hf-vit-igpt-next"
_CONFIG_NAME = "config.json"


def remove(path: Path) -> None:
    """Delete a file or a folder. A folder is renamed first, so that no part of it is left under its name."""
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    trash = path.with_name(_TRASH_FOLDER)
    shutil.rmtree(trash, ignore_errors=True)
    shutil.rmtree(path.rename(trash))


def is_half_replaced(folder: Path) -> bool:
    return (folder / _READY_FOLDER).is_dir()


def _visible_files_below(folder: Path) -> list[str]:
    names = [file.relative_to(folder).as_posix() for file in folder.rglob("*") if not file.is_dir()]
    return sorted(name for name in names if not name.startswith("."))


def _manifest_lines(names: Iterable[str]) -> str:
    return "".join(f"{json.dumps(name)}\n" for name in sorted(names))


def _arrival_order(name: str) -> int:
    """Readers take a config or a trainer's state as the sign of a complete result, so those files arrive last."""
    if name == _CONFIG_NAME:
        return 2
    return 1 if Path(name).name in (_CONFIG_NAME, STATE_NAME) else 0


def _flush_to_disk(files: Iterable[Path]) -> None:
    for file in files:
        with file.open("r+b") as content:
            os.fsync(content.fileno())


class OutputFolder:
    """Each method that writes holds the folder's lock. A command holds it from its first check to its last write."""

    def __init__(self, path: str | os.PathLike) -> None:
        self.path = Path(path).expanduser()
        self.spared: set[str] = set()  # these stay, even if they match a pattern of stale files
        check_writable(self.path)
        if is_half_replaced(self.path) and is_main_process():
            with self.locked():
                self._finish_replacement()

    def locked(self) -> AbstractContextManager[None]:
        return lock_folder(self.path)

    @property
    def staging(self) -> Path:
        return self.path / _STAGING_FOLDER

    # What may be replaced

    @cached_property
    def replaceable(self) -> set[str]:
        """Our own files, and those of any model. `check_free` says whether a model may be replaced."""
        names = own_files(self.path) | model_files(self.path)
        real_path = self.path.resolve()
        for parent in real_path.parents:  # an earlier command may have written here as part of a larger folder
            prefix = f"{real_path.relative_to(parent).as_posix()}/"
            names |= {name.removeprefix(prefix) for name in recorded_files(parent) if name.startswith(prefix)}
        return names

    def _forget_replaceable(self) -> None:
        vars(self).pop("replaceable", None)

    def holds_model(self) -> bool:
        return bool(model_files(self.path)) or any(map(has_trainer_state, checkpoints_in(self.path)))

    def check_free(self, overwrite: bool) -> None:
        if not overwrite and self.holds_model():
            raise ExistsError(
                f"{self.path} already holds a model; choose another folder, or pass --overwrite_output_dir"
            )

    def check_not_source(self, source: str) -> None:
        """A whole model may replace itself, but a single file of the folder's model must not be lost as an input."""
        file = Path(source).resolve()
        if file.parent == self.path.resolve() and MODEL.fullmatch(file.name):
            raise ExistsError(f"writing to {self.path} would replace the input {source}; choose another folder")

    def is_users(self, name: str) -> bool:
        """Whether this path below the folder exists, and was not written by this package."""
        if not os.path.lexists(self.path / name) or name in self.replaceable:
            return False
        subfolder, _, rest = name.partition("/")
        if subfolder in self.replaceable:
            return False
        return not rest or rest not in own_files(self.path / subfolder)

    def check(self, names: Iterable[str]) -> None:
        """Refuse to write these files if one of them is the user's."""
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

    # Files that stand alone

    def record(self, *names: str) -> None:
        """Add these names to the manifest."""
        with explain_write_errors(self.path):
            if not (self.path / MANIFEST).exists():
                write(self.path / MANIFEST, _manifest_lines(written_files(self.path)))
            with (self.path / MANIFEST).open("a") as manifest:
                manifest.write("\n" + _manifest_lines(names))  # the line before may have been cut short
        self.replaceable.update(names)

    def add(self, files: Mapping[str, Content]) -> None:
        """Write files that need no others of the folder. All are written before the first is replaced."""
        with self.locked(), ExitStack() as replacements:
            self.check(files)
            if not self.replaceable >= files.keys() or not (self.path / MANIFEST).exists():
                self.record(*files)
            for name, content in files.items():
                fill(replacements.enter_context(replacing_file(self.path / name)), content)

    # Files that are replaced together

    @contextmanager
    def replacing(self, *stale: re.Pattern) -> Iterator[Path]:
        """Yield an empty folder to fill. Its files then take the place of our files whose names match `stale`."""
        with self.locked(), explain_write_errors(self.path, ". What it held is unchanged"):
            remove(self.staging)
            self.staging.mkdir(parents=True)
            try:
                yield self.staging
                self.take(self.staging, *stale)
            finally:
                shutil.rmtree(self.staging, ignore_errors=True)

    def take(self, new: Path, *stale: re.Pattern) -> None:
        """Move the files of the subfolder `new` up, and delete our files whose names match `stale`.

        One rename commits the change. What follows it needs no room on the disk.
        """
        with self.locked(), explain_write_errors(self.path, ". What it held is unchanged"):
            self._forget_replaceable()
            self._give_way_to_users_files(new)
            names = set(_visible_files_below(new))
            self.check(names)
            if MODEL in stale:
                self._check_new_model(new)
            removed = {name for name in self.replaceable - self.spared if any(kind.fullmatch(name) for kind in stale)}

            known_by_content = {CARD_NAME, RECIPE_NAME, SPARE_RECIPE_NAME, *model_files(new)}
            listed = {name for name in names - known_by_content if not name.startswith("checkpoint-")}
            listed |= written_files(self.path) - removed
            if listed or (self.path / MANIFEST).exists():
                (new / _NEXT_MANIFEST).write_text(_manifest_lines(listed))
            (new / _STALE_LIST).write_text(json.dumps(sorted(removed, key=_arrival_order, reverse=True)))
            new.rename(self.path / _READY_FOLDER)
            self._finish_replacement()

    def _give_way_to_users_files(self, new: Path) -> None:
        if (new / CARD_NAME).exists() and self.is_users(CARD_NAME):
            logger.warning(f"{self.path / CARD_NAME} is your own, so no model card replaces it.")
            (new / CARD_NAME).unlink()
        if (new / RECIPE_NAME).exists() and self.is_users(RECIPE_NAME):
            (new / RECIPE_NAME).replace(new / SPARE_RECIPE_NAME)

    def _check_new_model(self, new: Path) -> None:
        """An old model is deleted only once the new one is known to be complete, and would survive a power cut."""
        damage = find_model_damage(new)
        if damage is not None:
            raise FileError(f"the new model was not saved, and {self.path} is unchanged: {damage}")
        if model_files(self.path):
            _flush_to_disk(new / name for name in model_files(new) if not name.endswith(".py"))

    def _finish_replacement(self) -> None:
        """Each step may be repeated, so the next command completes what a killed one left undone."""
        ready = self.path / _READY_FOLDER
        with explain_write_errors(self.path, ". It is incomplete until the command is run again"):
            if (ready / _STALE_LIST).exists():
                for name in json.loads((ready / _STALE_LIST).read_bytes()):
                    if (self.path / name).parent.resolve().is_relative_to(self.path.resolve()):
                        remove(self.path / name)
                (ready / _STALE_LIST).unlink()
            if (ready / _NEXT_MANIFEST).exists():
                (ready / _NEXT_MANIFEST).replace(self.path / MANIFEST)
            for name in sorted(_visible_files_below(ready), key=_arrival_order):
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(ready / name, self.path / name)
            shutil.rmtree(ready)
        self._forget_replaceable()


@contextmanager
def open_output_folder(path: str | os.PathLike | None) -> Iterator[OutputFolder | None]:
    """Yield the folder, locked for the length of a command. Without a path, yield None."""
    if path is None:
        yield None
        return
    folder = OutputFolder(path)
    with folder.locked():
        yield folder


def save(path: Path, content: Content) -> None:
    """Write a file that the user named. A folder made for it is recorded as ours, so that it never becomes a class."""
    if not path.parent.exists() or (path.parent / MANIFEST).exists():
        OutputFolder(path.parent).record(path.name)
    write(path, content)
