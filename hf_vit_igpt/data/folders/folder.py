"""A folder's files: which count as data, which split each lies in, and which image a table's name for it means."""

import filecmp
import fnmatch
import glob
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, wraps
from itertools import takewhile
from operator import eq
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote

from ...models.errors import InputError
from ..files import UNREADABLE_SUFFIXES, is_image, normalize_unicode, read_start
from ..options import ReadOptions
from .split_names import SPLIT_OF_SUBSET, find_split_folders, subset_named
from .templates import Template

Result = TypeVar("Result")

_PREVIEW_NAME = re.compile(
    r"(preview|dataset|sample|example|cover|banner|logo|teaser|overview|screenshot)s?([\W_].*|\d*)", re.I
)
_MAX_ILLUSTRATIONS = 12  # in one folder


@dataclass(frozen=True)
class Remedy:
    """A way to read a folder that was refused. Its options replace the user's, but `exclude` adds to theirs."""

    purpose: str
    options: dict[str, Any] = field(default_factory=dict)
    defies_names: bool = False  # it takes for examples what is named as masks or as inputs


class LayoutError(InputError):
    """The folder cannot be read as it was asked for. Those remedies that work are shown to the user as commands."""

    def __init__(self, message: str, *remedies: Remedy) -> None:
        super().__init__(message)
        self.remedies = remedies
        self.other_remedies: list[Remedy] = []  # of the errors that other layouts met


class Folder:
    def __init__(self, root: Path, files: list[Path], options: ReadOptions) -> None:
        self.root = root
        self.files = files
        self.options = options
        self.warnings: list[str] = []
        self.cache: dict[Any, Any] = {}
        self._depth = len(root.parts)

        excluded = self._match_globs(options.exclude)
        self.all_images = [file for file in files if is_image(file)]
        self.others = [file for file in files if not is_image(file) and file not in excluded]
        illustrations = set() if options.include or options.image_pattern else self._find_illustrations()
        if shown := sorted(illustrations - excluded):
            self.warnings.append(describe_left_out("Previews and a README's figures", shown))
        # The images that may be masks, and of those the ones that may be examples.
        self.unexcluded = [file for file in self.all_images if file not in excluded and file not in illustrations]
        self.images = self.unexcluded
        if options.include:
            included = self._match_globs(options.include)
            self.images = [file for file in self.images if file in included]
        self.pattern_fields: dict[Path, dict[str, str]] = {}
        if options.image_pattern:
            self.pattern_fields = self.match_template("image_pattern", options.image_pattern, self.images)
            self.images = list(self.pattern_fields)
        self.kept = set(self.images)
        self._check_images()

    def _match_globs(self, patterns: Sequence[str]) -> set[Path]:
        """A glob may match a file's name, a folder's, or several names in a row. After `./` it starts at the root."""
        matched: set[Path] = set()
        for pattern in patterns:
            start = "" if pattern.startswith("./") else "*"
            inside = normalize_unicode(pattern).removeprefix(f"{self.root}/").removeprefix("./").replace("**/", "")
            # Two folders whose names differ only in case can be told apart after `./`.
            whole = re.compile(fnmatch.translate(f"{start}/{inside.rstrip('/')}/*"), re.I if start else 0)
            found = {file for file in self.files if whole.match(f"/{self.relative(file)}/")}
            if not found:
                self.warnings.append(f"No file in {self.root} matches {pattern!r}.")
            matched |= found
        return matched

    def match_template(self, option: str, text: str, files: list[Path]) -> dict[Path, dict[str, str]]:
        """The fields of each file whose path fits."""
        template = Template(option, text)
        matches = {file: template.match(self.relative(file)) for file in files}
        fitting = {file: fields for file, fields in matches.items() if fields is not None}
        if files and not fitting:
            raise LayoutError(f"{option}={text!r} matches no path in {self.root}, such as {self.relative(files[0])}")
        return fitting

    def _find_illustrations(self) -> set[Path]:
        """The few images that a README shows, or that are named as previews and lie above the other images."""
        readmes = [file for file in self.others if file.stem.lower().startswith("readme")]
        text = unquote("".join(read_start(file) for file in readmes))
        links = re.findall(r"""(?:\]\(|src=["']?|image:: )([^)"'>?\n]+)""", text)
        linked = {link.strip().rpartition("/")[2] for link in links}
        by_folder = group_by_folder(self.all_images)
        above_images = {parent for folder in by_folder for parent in folder.parents}
        found = set()
        for folder, files in by_folder.items():
            if len(files) <= _MAX_ILLUSTRATIONS and all(
                file.name in linked or (folder in above_images and _PREVIEW_NAME.fullmatch(file.stem)) for file in files
            ):
                found.update(files)
        return found if len(found) < len(self.all_images) else set()

    def _check_images(self) -> None:
        if unreadable := [file for file in self.images if file.suffix.lower() in UNREADABLE_SUFFIXES]:
            suffix = unreadable[0].suffix
            raise LayoutError(
                f"cannot read {suffix[1:].upper()} files such as {unreadable[0]}; convert them to JPEG or PNG",
                Remedy("To leave them out", {"exclude": [f"*{suffix}"]}),
            )
        if not self.images:
            raise InputError(f"{self.root} holds no images{' that are not excluded' if self.all_images else ''}")
        if garbled := [file for file in self.images if re.search("[\udc80-\udcff]", str(file))]:
            raise InputError(f"the name of {os.fsencode(garbled[0])!r} is not UTF-8; rename it")

    def parts(self, path: Path) -> tuple[str, ...]:
        return path.parts[self._depth :]

    def relative(self, path: Path) -> str:
        return normalize_unicode("/".join(self.parts(path)))

    def show(self, files: list[Path]) -> str:
        """A few of the files for a message, from different folders where there are several."""
        firsts = [siblings[0] for siblings in group_by_folder(files).values()]
        return ", ".join(map(self.relative, list(dict.fromkeys([*firsts, *files]))[:3]))

    def keeping(self, subfolder: Path, purpose: str) -> Remedy:
        return Remedy(purpose, {"include": [f"./{glob.escape(self.relative(subfolder))}"]})

    def with_suffix(self, *suffixes: str) -> list[Path]:
        return [file for file in self.others if file.suffix.lower() in suffixes]

    def is_sidecar(self, file: Path) -> bool:
        """Whether a file has the name of an image, and so is about that image alone."""
        return normalize_unicode(file.stem) in self._by_name

    def ignoring(self, files: Iterable[Path], purpose: str = "To leave that out") -> Remedy:
        """Excludes these files with few globs: whole folders or whole file types, where nothing else is lost."""
        unwanted = set(files)
        wanted = [file for file in (*self.unexcluded, *self.others) if file not in unwanted]
        needed_folders = {parent for folder in group_by_folder(wanted) for parent in (folder, *folder.parents)}
        needed_folders |= {self.root, *self.root.parents}
        needed_suffixes = {file.suffix.lower() for file in wanted}
        globs = []
        for file in sorted(unwanted):
            top = next(path for path in (*reversed(file.parents), file) if path not in needed_folders)
            if len(unwanted) > 3 and top == file and file.suffix and file.suffix.lower() not in needed_suffixes:
                globs.append(f"*{glob.escape(file.suffix)}")
            else:
                globs.append(f"./{glob.escape(self.relative(top))}")
        return Remedy(purpose, {"exclude": list(dict.fromkeys(globs))})

    @cached_property
    def split_folders(self) -> dict[tuple[str, ...], str]:
        """The split of each split folder, by the names that lead to it."""
        holding_images = {self.parts(folder) for folder in group_by_folder(self.all_images)}
        return find_split_folders(map(self.parts, group_by_folder(self.files)), holding_images)

    def split_of(self, file: Path) -> str | None:
        """That of the innermost split folder that holds the file."""
        names = self.parts(file)
        enclosing = (names[:depth] for depth in range(len(names) - 1, 0, -1))
        return next((self.split_folders[each] for each in enclosing if each in self.split_folders), None)

    def split_of_document(self, file: Path) -> str | None:
        """That which a table or an annotation file is about, by its name or else by its folder."""
        subset = "test" if is_submission(file) else subset_named(file.stem)
        return SPLIT_OF_SUBSET.get(subset, subset) if subset else self.split_of(file)

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        """With the excluded images, so that a row about one of those is no error."""
        index = defaultdict(list)
        for file in self.all_images:
            index[normalize_unicode(file.name)].append(file)
            index[normalize_unicode(file.stem)].append(file)
        for file, fields in self.pattern_fields.items():
            if "id" in fields and file not in index[fields["id"]]:
                index[fields["id"]].append(file)
        return dict(index)

    @cached_property
    def _by_loose_name(self) -> dict[str, list[Path]]:
        """Windows ignores case, and spreadsheets drop leading zeros."""
        index: dict[str, list[Path]] = defaultdict(list)
        for name, files in self._by_name.items():
            index[name.lower().lstrip("0")] += files
        return dict(index)

    @cached_property
    def _by_folder_and_name(self) -> dict[str, list[Path]]:
        index = defaultdict(list)
        for name, files in self._by_name.items():
            for file in files:
                index[normalize_unicode(f"{file.parts[-2:][0]}/{name}")].append(file)
        return dict(index)

    def named(self, name: str) -> list[Path]:
        """The images that a stem, a file name, or a path or URL from another machine may stand for."""
        last = normalize_unicode(name.replace("\\", "/").rpartition("/")[2])
        if last in self._by_name:
            return self._by_name[last]
        if self.pattern_fields and is_image(Path(last)):  # by its {id}, whatever extension the table gives it
            return self._by_name.get(last.rpartition(".")[0], [])
        # Label Studio puts eight hexadecimal digits before the name of an upload.
        plain = re.sub(r"^[0-9a-f]{8}-|\?.*", "", unquote(last).rpartition("/")[2].removeprefix("?d="))
        return self._by_loose_name.get(plain.lower().lstrip("0"), []) if plain else []

    def find_image(self, name: str, document: Path, masks: Collection[Path] = ()) -> Path | None:
        """The image that `document` calls `name`. Where several have that name, each test in turn narrows them."""
        found = self.named(name)
        if len(found) < 2:
            return next(iter(found), None)
        given = normalize_unicode(name).replace("\\", "/").split("/")
        found = self._by_folder_and_name.get("/".join(given[-2:]), found)
        split = self.split_of_document(document)
        tests: list[Callable[[Path], int]] = [
            lambda file: file == document.parent / name,
            lambda file: count_shared(file.parts[-2::-1], given[-2::-1]),
            lambda file: file not in masks,
            lambda file: self.split_of(file) == split,
            lambda file: split == "validation" and self.split_of(file) == "train",  # a validation list's usual source
            lambda file: count_shared(file.parts, document.parts),
            lambda file: count_shared(file.parts[-2::-1], document.parts[-2::-1]),
            lambda file: file in self.kept,
        ]
        for test in tests:
            scores = [test(file) for file in found]
            best = max(scores)
            found = [file for file, score in zip(found, scores, strict=True) if score == best]
            if len(found) == 1:
                return found[0]
        first, second = found[:2]
        if first not in self.kept or filecmp.cmp(first, second, shallow=False):
            return first
        rivals = [file for file in self.images if file.parent == second.parent != first.parent] or [second]
        raise LayoutError(
            f"{document} is about {name!r}, which could be {first} or {second}",
            self.ignoring(rivals, "To use the first"),
        )


def once_per_folder(function: Callable[[Folder], Result]) -> Callable[[Folder], Result]:
    """Several layouts need the same tables and masks."""

    @wraps(function)
    def cached(folder: Folder) -> Result:
        if function not in folder.cache:
            folder.cache[function] = function(folder)
        return folder.cache[function]

    return cached


def is_submission(file: Path) -> bool:
    """A competition's sample of predictions names the test images. Its labels are made up."""
    return "submission" in file.name.lower()


def count_shared(first: Sequence[str], second: Sequence[str]) -> int:
    """How many names two paths have in common from their start."""
    return sum(takewhile(bool, map(eq, first, second)))


def group_by_folder(files: Iterable[Path]) -> dict[Path, list[Path]]:
    groups = defaultdict(list)
    for file in files:
        groups[file.parent].append(file)
    return groups


def describe_left_out(what: str, files: Sequence[Path]) -> str:
    return f"{what} were left out: {len(files):,}, such as {files[0]}"
