"""Which files in a folder are a user's images."""

import logging
import os
import unicodedata
from collections.abc import Iterable
from pathlib import Path

logger = logging.getLogger(__name__)

IMAGE_SUFFIXES = frozenset(
    ".avif .bmp .gif .jfif .jp2 .jpe .jpeg .jpg .pbm .pgm .png .pnm .ppm .tga .tif .tiff .webp".split()  # noqa: SIM905
)
UNREADABLE_SUFFIXES = frozenset(".arw .cr2 .cr3 .dcm .dng .heic .heif .jxl .nef .svg".split())  # noqa: SIM905
_PICTURE_SUFFIXES = IMAGE_SUFFIXES | UNREADABLE_SUFFIXES
_LITTER = ("__macosx", "thumbs.db", "desktop.ini", "icon\r")
_MARKS_OF_A_RUN = ("preprocessor_config.json", "recipe.yaml")


def composed(text: str) -> str:
    """macOS stores é as e and an accent, and other systems as one character."""
    return unicodedata.normalize("NFC", text)


def read_text(file: Path) -> str:
    try:
        return composed(file.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 text; save it as UTF-8") from error


def is_visible(entry: Path) -> bool:
    """Not hidden, not system litter, and not the folder of a run or a model, whose plots are no data."""
    if entry.name.startswith(".") or entry.name.lower() in _LITTER:
        return False
    return is_picture(entry) or not any((entry / name).is_file() for name in _MARKS_OF_A_RUN)


def visible_files(folder: Path, ancestors: frozenset[Path] = frozenset()) -> list[Path]:
    """Every file below `folder` in a fixed order, through symbolic links, without hidden files and system litter."""
    if (real := folder.resolve()) in ancestors:
        return []
    files = []
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if is_visible(Path(entry)):
            files += visible_files(Path(entry), ancestors | {real}) if entry.is_dir() else [Path(entry)]
    return files


def is_picture(file: Path) -> bool:
    """True also for formats that cannot be read, so that they are reported and not passed over."""
    return file.suffix.lower() in _PICTURE_SUFFIXES


def warn_of_others(files: list[Path]) -> None:
    if files:
        logger.warning(f"Files without a picture's extension were left out: {len(files)}, such as {files[0]}")


def expand_paths(paths: Iterable[str | os.PathLike]) -> list[Path]:
    """Files as given, and the pictures below each folder."""
    files = []
    for path in map(Path, paths):
        if not path.exists():
            raise FileNotFoundError(f"{path} does not exist")
        if not path.is_dir():
            files.append(path)
            continue
        found = visible_files(path)
        if not any(map(is_picture, found)):
            raise FileNotFoundError(f"{path} holds no images")
        warn_of_others([file for file in found if not is_picture(file)])
        files += filter(is_picture, found)
    return files
