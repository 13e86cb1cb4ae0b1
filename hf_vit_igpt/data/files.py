"""Which files in a folder are a user's images."""

import os
from collections.abc import Iterable
from pathlib import Path

IMAGE_SUFFIXES = frozenset(
    ".avif .bmp .gif .jfif .jp2 .jpe .jpeg .jpg .pbm .pgm .png .pnm .ppm .tga .tif .tiff .webp".split()  # noqa: SIM905
)
UNREADABLE_SUFFIXES = frozenset(".arw .cr2 .cr3 .dcm .dng .heic .heif .jxl .nef .svg".split())  # noqa: SIM905
_LITTER = ("__macosx", "thumbs.db", "desktop.ini")


def visible_files(folder: Path, ancestors: frozenset[Path] = frozenset()) -> list[Path]:
    """Every file below `folder` in a fixed order, through symbolic links, without hidden files and system litter."""
    if (real := folder.resolve()) in ancestors:
        return []
    files = []
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if not entry.name.startswith(".") and entry.name.lower() not in _LITTER:
            files += visible_files(Path(entry), ancestors | {real}) if entry.is_dir() else [Path(entry)]
    return files


def is_picture(file: Path) -> bool:
    """True also for formats that cannot be read, so that they are reported and not passed over."""
    return file.suffix.lower() in IMAGE_SUFFIXES | UNREADABLE_SUFFIXES


def expand_paths(paths: Iterable[str | os.PathLike]) -> list[Path]:
    """Files as given, and the pictures below each folder."""
    files = []
    for path in map(Path, paths):
        if not path.exists():
            raise FileNotFoundError(f"{path} does not exist")
        found = list(filter(is_picture, visible_files(path))) if path.is_dir() else [path]
        if not found:
            raise FileNotFoundError(f"{path} holds no images")
        files += found
    return files
