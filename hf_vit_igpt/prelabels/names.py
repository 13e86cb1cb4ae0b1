"""Names for the copies of images and for class folders, which are valid and distinct on Linux, macOS and Windows."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath

from ..data.files import normalize_unicode

_FORBIDDEN = re.compile(r'[<>:"/\\|?*\x00-\x1f\ud800-\udfff]|^[. ]|[. ]$')  # a leading dot would hide the file
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)
_MAX_BYTES = 200  # of a name; file systems take 255, and an extension and a number may follow


def make_valid(name: str) -> str:
    shortened = name.encode(errors="replace")[:_MAX_BYTES].decode(errors="ignore")
    valid = _FORBIDDEN.sub("_", shortened)
    return f"_{valid}" if not valid or _WINDOWS_DEVICE.fullmatch(valid) else valid


def _comparison_key(name: str) -> str:
    return normalize_unicode(name).casefold()


def make_distinct(names: Iterable[str]) -> list[str]:
    """A name that repeats an earlier one, in any letter case, gets a number."""
    names = list(names)
    taken = set(map(_comparison_key, names))
    last_numbers: Counter[str] = Counter()
    distinct = []
    for name in names:
        key = _comparison_key(name)
        last_numbers[key] += 1
        if last_numbers[key] > 1:
            while f"{key}-{last_numbers[key]}" in taken:
                last_numbers[key] += 1
            name = f"{name}-{last_numbers[key]}"
        distinct.append(name)
    return distinct


def relative_paths(files: Sequence[Path]) -> list[PurePosixPath]:
    """From the innermost folder that holds all the files."""
    absolute_paths = [Path(os.path.abspath(file)) for file in files]  # noqa: PTH100, as resolving follows links
    root = os.path.commonpath([path.parent for path in absolute_paths])
    return [PurePosixPath(path.relative_to(root).as_posix()) for path in absolute_paths]


def _name_copies(files: Sequence[Path], stems: Iterable[str]) -> dict[Path, str]:
    """The stems are distinct too, since `a.jpg` and `a.png` would share a label file."""
    return {file: stem + file.suffix for file, stem in zip(files, make_distinct(stems), strict=True)}


def mirror_paths(files: Sequence[Path], without_folder: str | None = None) -> dict[Path, str]:
    """Each copy lies in the same subfolders as its original."""
    stems = []
    for path in relative_paths(files):
        folders = [name for name in path.parts[:-1] if name != without_folder]
        stems.append("/".join(map(make_valid, [*folders, path.stem])))
    return _name_copies(files, stems)


def flatten_paths(files: Sequence[Path]) -> dict[Path, str]:
    """Each copy keeps its name. Where files of several folders have one name, their folders' names go before it."""
    paths = relative_paths(files)
    counts = Counter(_comparison_key(path.stem) for path in paths)
    stems = []
    for path in paths:
        is_unique = counts[_comparison_key(path.stem)] == 1
        stems.append(make_valid(path.stem if is_unique else "_".join([*path.parts[:-1], path.stem])))
    return _name_copies(files, stems)
