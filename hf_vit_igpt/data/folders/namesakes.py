"""Namesakes: files with one id in their names, such as `21.tif` and `21_manual1.gif`.

They may be versions of one image, as a mask or a degraded copy is, or just have the same running number. Finding
them reads no dataset: it stops a reading that would take versions for examples, and suggests templates to the user.
"""

import random
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..options import MASKS
from .folder import Folder, Remedy, group_by_folder
from .names import CLEAN_WORDS, DEGRADED_WORDS, IMAGE_WORDS, MASK_WORDS, has_digit, letter_words, words_of
from .split_names import subset_named
from .templates import strip_fields

_FOLDERS_SAMPLED, _FILES_SAMPLED = 12, 6  # the second is for each folder
_MAX_KINDS = 5  # of versions of one image; an id that more kinds of file have is a running number
_MAX_SUGGESTIONS = 8
_SEPARATORS = "_-. x"  # the x is that of a scale, as in 0001x2
_LEADING_WORDS = re.compile(r"^\D+(?=\d)")
_LAST_WORD = re.compile(r"[_\-. ][^_\-. ]*[^\W\d_][^_\-. ]*$")


@dataclass(frozen=True)
class Namesakes:
    file: Path
    other: Path
    id: str


def strip_leading_words(stem: str) -> str:
    return _LEADING_WORDS.sub("", stem)


class _Search:
    def __init__(self, folder: Folder, images: list[Path]) -> None:
        self.folder = folder
        self.siblings = group_by_folder(images)
        self.images = sorted(images, key=lambda image: strip_leading_words(image.stem))
        self.names = [strip_leading_words(image.stem) for image in self.images]

    def sample(self) -> list[Path]:
        """As many files of a small folder as of a large one, since it may hold the originals of many versions."""
        choose = random.Random(0).sample
        folders = choose(list(self.siblings.values()), min(len(self.siblings), _FOLDERS_SAMPLED))
        return [file for files in folders for file in choose(files, min(len(files), _FILES_SAMPLED))]

    def _with_id(self, image_id: str) -> list[Path]:
        """The files whose names are this id, alone or with an ending."""
        ranges = [(image_id, f"{image_id}\0")]
        ranges += [(image_id + mark, image_id + chr(ord(mark) + 1)) for mark in _SEPARATORS]
        slices = [slice(bisect_left(self.names, start), bisect_left(self.names, end)) for start, end in ranges]
        return [image for each in slices for image in self.images[each]]

    def _kind(self, file: Path) -> str:
        """Files of one kind differ only in their numbers."""
        return re.sub(r"[\W\d_]", "", self.folder.relative(file).lower())

    def _words(self, file: Path) -> set[str]:
        return set(words_of(self.folder.relative(file.with_suffix(""))))

    def _nearest(self, file: Path, candidates: list[Path]) -> list[Path]:
        """Those of another kind, and in no other split, whose paths are most like the file's."""
        kind = self._kind(file)
        splits = (None, self.folder.split_of(file))
        words = self._words(file)
        others = [each for each in candidates if self._kind(each) != kind and self.folder.split_of(each) in splits]
        likeness = {each: len(words & self._words(each)) for each in others}
        greatest = max(likeness.values(), default=None)
        nearest = [each for each in others if likeness[each] == greatest]
        return nearest if len(set(map(self._kind, nearest))) <= _MAX_KINDS else []

    def find(self, file: Path) -> list[Namesakes]:
        name = strip_leading_words(file.stem)
        searches = [(image_id, self._with_id(image_id)) for image_id in (name, _LAST_WORD.sub("", name)) if image_id]
        if not has_digit(name) and len(self._with_id(name)) > 2:  # a folder for each example: 7/photo.jpg
            searches.append((file.parent.name, self.siblings[file.parent]))
        for image_id, candidates in searches:
            if nearest := self._nearest(file, candidates):
                return [Namesakes(file, other, image_id) for other in nearest]
        return []


def sample_namesakes(folder: Folder, images: list[Path]) -> list[list[Namesakes]]:
    """For each of a sample of the images, its namesakes among the others."""
    search = _Search(folder, images)
    return [search.find(file) for file in search.sample()]


def _generalize_folders(folder: Folder, pair: Namesakes, file: Path, varying: set[Path]) -> str:
    """A folder that both files lie in stands for all its siblings. Any other is particular to its kind of file."""
    shared = set(folder.parts(pair.file)) & set(folder.parts(pair.other))
    template = ""
    for path in reversed(file.parents[: len(folder.parts(file)) - 1]):
        name = re.sub(rf"(?<![^\W_]){re.escape(pair.id)}(?![^\W_])", "{id}", path.name)
        split_field = "*" if "{split}" in template else "{split}"
        if subset_named(name) and path.name in shared:
            name = split_field
        elif subset_named(name):
            word = next(filter(subset_named, letter_words(name)), name)
            name = re.sub(f"(?i){re.escape(word)}", split_field, name, count=1)
        elif path.name in shared and path in varying and "{id}" not in name:
            name = "*"
        template += f"{name}/"
    return template


def _generalize_stem(stem: str, image_id: str) -> str:
    start, found, ending = stem.partition(image_id)
    if not found:
        return stem
    # A split's name or a number at the end varies from file to file.
    ending = f"{ending[0]}*" if subset_named(ending) else re.sub(r"(?<=[_\-. ])\d[\d_\-.]*$", "*", ending)
    return f"{start}{{id}}{ending}"


def _to_templates(folder: Folder, pair: Namesakes, varying: set[Path]) -> tuple[str, ...]:
    files = (pair.file, pair.other)
    starts = {file.stem.partition(pair.id)[0] for file in files}
    has_wildcard = any("*" in _generalize_stem(file.stem, pair.id) for file in files)
    if len(starts) == 1 and not has_wildcard:  # the words that both names start with are part of the id
        pair = Namesakes(pair.file, pair.other, starts.pop() + pair.id)
    templates = [
        _generalize_folders(folder, pair, file, varying) + _generalize_stem(file.stem, pair.id) + file.suffix
        for file in files
    ]
    return tuple(sorted(templates))


def _derive_templates(folder: Folder) -> list[tuple[str, ...]]:
    """Pairs of templates that match namesakes among the folder's images, the commonest first."""
    paths = {path for parent in group_by_folder(folder.images) for path in (parent, *parent.parents)}
    num_children = Counter(path.parent for path in paths)
    varying = {path for path in paths if num_children[path.parent] > 1}
    votes: Counter[tuple[str, ...]] = Counter()
    for pairs in sample_namesakes(folder, folder.images):
        votes.update(list(dict.fromkeys(_to_templates(folder, pair, varying) for pair in pairs)))
    return [templates for templates, count in votes.most_common() if 3 * count >= max(votes.values())]


def _partner_likeness(template: str, target: str) -> int:
    """How much a template is named as that of masks or of degraded images, and not as that of their images."""
    words = letter_words(strip_fields(template).rpartition(".")[0])
    if target == MASKS:
        return 2 * bool(words & MASK_WORDS) - bool(words & IMAGE_WORDS)
    return bool(words & DEGRADED_WORDS) - bool(words & CLEAN_WORDS)


def suggest_templates(folder: Folder, target: str) -> Iterator[Remedy]:
    """The images are the files that are least like masks or inputs. Where the names do not tell, either may be."""
    pairs = [ordered for pair in _derive_templates(folder) for ordered in (pair, pair[::-1])]
    likeness = {template: _partner_likeness(template, target) for template, _ in pairs}
    pairs = [(images, partners) for images, partners in pairs if likeness[images] == min(likeness.values())]
    pairs.sort(key=lambda pair: -likeness[pair[1]])
    noun = "masks" if target == MASKS else "degraded inputs"
    for images, partners in pairs[:_MAX_SUGGESTIONS]:
        options = {"target": target, "layout": None, "image_pattern": images, "mask_pattern": partners}
        yield Remedy(f"If {partners} are the {noun} of {images}", options)
