"""A lock on an output folder, so that two commands never write to it at once."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ..distributed import is_main_process
from ..models.errors import FileError
from .files import explain_write_errors

LOCK_NAME = ".hf-vit-igpt-lock"


class FolderInUseError(FileError):
    pass


@contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Hold the folder's lock, or refuse at once if another process or thread holds it.

    The operating system releases the lock when its process ends, so a killed command leaves no stale lock.
    The thread that holds the lock may take it again. Of a distributed run, the main process holds it for all.
    """
    if not is_main_process():
        yield
        return
    real_folder = folder.resolve()
    new_folders = [path for path in (real_folder, *real_folder.parents) if not os.path.exists(path)]
    lock = FileLock(real_folder / LOCK_NAME, blocking=False, is_singleton=True)
    with explain_write_errors(folder):
        try:
            lock.acquire()
        except Timeout:
            raise FolderInUseError(
                f"another command is writing to {folder}; wait until it ends, or choose another folder"
            ) from None
    try:
        yield
    finally:
        if lock.lock_counter == 1:
            # This is safe while the lock is held: filelock tries again if the file that it locked has been deleted.
            with suppress(OSError):
                Path(lock.lock_file).unlink()
        lock.release()
        _remove_if_empty(new_folders)


def _remove_if_empty(folders: list[Path]) -> None:
    """A command that wrote nothing leaves no folder behind. `folders` has the deepest first."""
    with suppress(OSError):
        for folder in folders:
            folder.rmdir()
