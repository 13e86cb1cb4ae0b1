"""A folder's files, and finding the image that a table or an annotation means."""

import filecmp
import fnmatch
import glob
import logging
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, wraps
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote

from ...models.errors import InputError, NotFoundError
from ..files import UNREADABLE_SUFFIXES, composed, is_image
from ..splits import split_name
from .trees import split_in_path

logger = logging.getLogger(__name__)

Found = TypeVar("Found")


class UnclearError(InputError):
    """The files allow several readings of the labels, or none that explains them all."""


@dataclass(frozen=True)
class Options:
    """The arguments of `load_images` that steer the reading of a folder."""

    target: str | None = None
    layout: str | None = None
    boxes: bool = True
    image_column: str | None = None
    label_column: str | None = None
    mask_column: str | None = None
    label_pattern: str | None = None
    label_separator: str | None = None
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    skip_bad_images: bool = False


def shared_start(first: Iterable[str], second: Iterable[str]) -> int:
    pairs = [one == other or composed(one) == composed(other) for one, other in zip(first, second, strict=False)]
    return [*pairs, False].index(False)


def exclude_flag(*patterns: str) -> str:
    return shlex.join(["--exclude", *dict.fromkeys(patterns)])


class Folder:
    def __init__(self, root: Path, files: list[Path], options: Options) -> None:
        self.root, self.options, self._depth = root, options, len(root.parts)
        self.findings: dict[Callable, Any] = {}
        self._all_images = list(filter(is_image, files))
        excluded = self._matching(options.exclude, files)
        self.others = [file for file in files if not is_image(file) and file not in excluded]
        self.unexcluded = [file for file in self._all_images if file not in excluded]
        included = self._matching(options.include, self.unexcluded)
        self.images = [file for file in self.unexcluded if file in included] if options.include else self.unexcluded
        self._check_images()

    def _matching(self, patterns: Sequence[str], files: list[Path]) -> set[Path]:
        """A pattern may match a file's name, a folder's, or several names in a row."""
        matched: set[Path] = set()
        for pattern in patterns:
            inside = composed(pattern).removeprefix(f"{self.root}/").removeprefix("./").replace("**/", "").rstrip("/")
            whole = re.compile(fnmatch.translate(f"*/{inside}/*"), re.IGNORECASE)
            if not (found := {file for file in files if whole.match(f"/{composed(self.relative(file))}/")}):
                logger.warning(f"No file in {self.root} matches {pattern!r}.")
            matched |= found
        return matched

    def _check_images(self) -> None:
        if unreadable := [file for file in self.images if file.suffix.lower() in UNREADABLE_SUFFIXES]:
            suffix = unreadable[0].suffix
            raise InputError(
                f"cannot read {suffix[1:].upper()} files such as {unreadable[0]}; convert them to JPEG or PNG, or "
                f"leave them out with {exclude_flag(f'*{suffix}')}"
            )
        if not self.images:
            raise InputError(
                f"{self.root} holds no images" + " that include and exclude leave" * bool(self._all_images)
            )
        if garbled := [file for file in self.images if re.search("[\udc80-\udcff]", str(file))]:
            raise InputError(f"the name of {os.fsencode(garbled[0])!r} is not UTF-8; rename it")

    def parts(self, path: Path) -> tuple[str, ...]:
        return path.parts[self._depth :]

    def relative(self, path: Path) -> str:
        return "/".join(self.parts(path))

    def ignoring(self, *paths: Path) -> str:
        """The flag that leaves these out."""
        return exclude_flag(*(glob.escape(self.relative(path)) for path in paths))

    def with_suffix(self, *suffixes: str) -> list[Path]:
        return [file for file in self.others if file.suffix.lower() in suffixes]

    def split_of(self, file: Path, by_name: bool = False) -> str | None:
        *folders, name = self.parts(file)
        exact = [folder for folder in folders if split_name(folder)]  # val/train_station/ holds validation images
        return split_in_path((*folders, *exact, *[name] * by_name))

    @cached_property
    def kept(self) -> set[Path]:
        return set(self.images)

    @cached_property
    def by_name(self) -> dict[str, list[Path]]:
        """Also the images that were excluded, so that a row about one is no error."""
        index = defaultdict(list)
        for file in self._all_images:
            for name in (file.name, file.stem):
                index[composed(name)].append(file)
        return dict(index)

    @cached_property
    def _by_path(self) -> dict[str, Path]:
        return {composed(os.path.normpath(file)): file for file in self._all_images}

    @cached_property
    def _by_loose_name(self) -> dict[str, list[Path]]:
        """Windows ignores case, and spreadsheets drop leading zeros."""
        index: dict[str, list[Path]] = defaultdict(list)
        for name, files in self.by_name.items():
            index[name.lower().lstrip("0")] += files
        return dict(index)

    def named(self, name: str) -> list[Path]:
        """Images are named by stem, by file name, or by a path or URL from some other machine."""
        last = composed(name[max(name.rfind("/"), name.rfind("\\")) + 1 :])
        if not last or last in self.by_name:
            return self.by_name.get(last, [])
        # Label Studio puts eight hexadecimal digits before the name of an upload.
        plain = re.sub(r"^[0-9a-f]{8}-|\?.*", "", unquote(last).rpartition("/")[2].removeprefix("?d="))
        return self._by_loose_name.get(plain.lower().lstrip("0"), []) if plain else []

    def exactly(self, name: str, named_in: Path) -> Path | None:
        return self._by_path.get(composed(os.path.normpath(f"{named_in.parent}/{name}".replace("\\", "/"))))

    def find(self, name: str, named_in: Path, split: str | None = None, masks: Iterable[Path] = ()) -> Path:
        if not (found := self.named(name)):
            raise NotFoundError(f"{named_in} is about an image {name!r} that is not in {self.root}")
        if len(found) == 1:
            return found[0]
        if exact := self.exactly(name, named_in):
            return exact
        given = name.replace("\\", "/").split("/")[-2::-1]

        def fit(file: Path) -> tuple[int, ...]:
            folders, own = file.parts[-2::-1], self.split_of(file)
            return (
                shared_start(folders, given),
                file not in masks,
                own == split,
                (own, split) == ("train", "validation"),  # validation images are often taken from train/
                shared_start(file.parts, named_in.parts),
                shared_start(folders, named_in.parts[-2::-1]),
                "JPEGImages" in folders,  # VOC keeps masks of the same names beside it
                file in self.kept,
            )

        best, second, *_ = sorted(found, key=fit, reverse=True)
        if fit(second) == fit(best) and best in self.kept and not filecmp.cmp(best, second, shallow=False):
            other = second.parent if second.parent != best.parent and self.parts(second.parent) else second
            raise InputError(
                f"{named_in} is about {name!r}, which could be {best} or {second}; give its folder there, or leave "
                f"one out, as with {self.ignoring(other)}"
            )
        return best


def once(look: Callable[[Folder], Found]) -> Callable[[Folder], Found]:
    """Several layouts ask for the same evidence."""

    @wraps(look)
    def remembered(folder: Folder) -> Found:
        if look not in folder.findings:
            folder.findings[look] = look(folder)
        return folder.findings[look]

    return remembered


def head_of(file: Path, size: int = 1 << 23) -> str:
    """The start of a file, enough to tell what it is about, whatever its encoding."""
    try:
        with file.open("rb") as stream:
            return stream.read(size).replace(b"\0", b"").decode(errors="ignore")
    except OSError:
        return ""
