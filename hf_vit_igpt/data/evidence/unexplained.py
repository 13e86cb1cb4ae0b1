"""Evidence that the labels may be other than the folders or the file names say."""

from collections import defaultdict
from pathlib import Path

from ..files import composed
from .folder import Folder, UnclearError, exclude_flag
from .split_lists import marks_one_class, split_column
from .tables import is_aside, is_sidecar, names_in, tables_in
from .twins import twins_in

_MANY = 0.2  # of the images
_ANNOTATIONS = (".json", ".xml", ".txt", ".csv", ".mat", ".npy", ".npz", ".geojson")
_NO_TEXT = (".zip", ".tar", ".gz", ".tgz", ".7z", ".rar", ".md5", ".sha256", ".mp4", ".mov", ".avi", ".log", ".ipynb")


def _are_many(count: int, folder: Folder) -> bool:
    return count >= max(2, min(1000, _MANY * len(twins_in(folder).photos)))


def check_files(folder: Folder, sidecars_too: bool = True) -> None:
    """Every file that is about many of the images must have been understood."""
    tables, photos = {table.file: table for table in tables_in(folder)}, set(twins_in(folder).photos)
    understood = {file.with_suffix("") for file in tables}  # train.json beside train.txt says the same
    sidecars: dict[str, list[Path]] = defaultdict(list)
    for file in folder.others:
        suffix, table = file.suffix.lower(), tables.get(file)
        if table is not None:
            says_more = table.role or table.has_header or table.columns or split_column(table) or marks_one_class(table)
            count = 0 if says_more or photos.issubset(table.images) else len(table.images)
        elif is_sidecar(folder, file) or composed(file.stem) in folder.by_name:
            is_caption = suffix == ".txt" and any(each.parent == file.parent for each in folder.named(file.stem))
            sidecars[suffix] += [file] * (suffix in _ANNOTATIONS and not is_caption)
            continue
        elif suffix in _NO_TEXT or file.with_suffix("") in understood or is_aside(file):
            continue
        else:
            count = len(
                {folder.named(name)[0] for name in names_in(folder, file) if not name.isdecimal() and len(name) > 1}
            )
        if _are_many(count, folder):
            raise UnclearError(
                f"{file} names {count:,} of the images, and is neither a table of labels nor a list of one split. "
                f"Save it as a CSV file with a header, or ignore it with {folder.ignoring(file)}"
            )
    for suffix, files in sidecars.items():
        if sidecars_too and _are_many(len(files), folder):
            raise UnclearError(
                f"{len(files):,} files such as {files[0]} are named after the images, in a format that is not read. "
                f"To ignore them, pass {exclude_flag(f'*{suffix}')}"
            )


def check_mirrors(folder: Folder) -> None:
    """Two folders with the same file names may hold two classes, or two sides of each example."""
    twins = twins_in(folder)
    doubtful = [kind for kind in twins.masks if not kind.is_sure] + [kind for kind in twins.degraded if kind.is_sure]
    if pairs := [kind.pairs[0] for kind in doubtful] + twins.mirrors:
        image, twin = pairs[0]
        flag = exclude_flag(*(kind.pattern for kind in doubtful)) if doubtful else folder.ignoring(twin.parent)
        raise UnclearError(
            f"files such as {twin} seem to belong to others, such as {image}, as their masks or versions. If each "
            f"is an example of its own, pass --layout folders; to leave those files out, pass {flag}"
        )
