"""A zip of images, as a folder."""

import atexit
import os
import shutil
import tempfile
import zipfile
import zlib
from functools import cache
from pathlib import Path

import datasets
import psutil

from ...distributed import local_rank
from ...hardware import writable_folder
from ...models.errors import FileError, InputError


def scratch_folder() -> Path:
    """Lasts as long as this process, since a cache could not tell when its source has changed."""
    folder = tempfile.mkdtemp(prefix="scratch-", dir=writable_folder(datasets.config.HF_DATASETS_CACHE))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def scratch_folder_of_launch() -> Path:
    """One folder for all the processes that a launcher started on this host. The first of them removes it."""
    launcher = psutil.Process(os.getppid())
    folder = writable_folder(datasets.config.HF_DATASETS_CACHE) / f"scratch-{launcher.pid}-{launcher.create_time():.0f}"
    if local_rank() == 0:
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def unzip(path: Path) -> Path:
    """Any path but a zip file comes back as it is."""
    if path.suffix.lower() != ".zip" or not path.is_file():
        return path
    return _extract(path.resolve(), path.stat().st_mtime_ns, path.stat().st_size)


@cache
def _extract(file: Path, *version: int) -> Path:
    folder = scratch_folder() / file.name
    try:
        with zipfile.ZipFile(file, metadata_encoding="utf-8") as archive:
            size = sum(member.file_size for member in archive.infolist())
            if size > shutil.disk_usage(folder.parent).free:
                raise FileError(f"{file} unpacks to {size / 1e9:.1f} GB, which the disk of {folder.parent} cannot hold")
            folder.mkdir()
            archive.extractall(folder)
    except UnicodeDecodeError as error:
        raise InputError(f"the names in {file} are not UTF-8; unpack it, and give the folder") from error
    except (zipfile.BadZipFile, zlib.error, RuntimeError) as error:  # the last is a password, or a rare compression
        raise InputError(f"cannot unpack {file}: {error}") from error
    return folder
