"""Images that belong to another of the same name: its mask, or its degraded version."""

import glob
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from ..files import composed
from ..splits import split_name
from . import looks
from .folder import Folder, once
from .words import CLEAN, DEGRADED, IMAGE, LOW_RESOLUTION, MASK, PART, has_digit, is_container, words

_CUT = re.compile(r"[_\-. ]+(?=\d?[^\W\d_]{2}|[^\W\d_])|(?<=\d)(?=[^\W\d_]+\d?$)")
_ROLE_WORDS = MASK | DEGRADED | CLEAN | IMAGE
_MAX_JPEG_SERIES = 200  # past this, only a name marks JPEG files as masks


@dataclass(eq=False)
class Series:
    """The files of one folder whose names end alike."""

    folders: tuple[str, ...]
    suffix: str  # such as _mask
    words: frozenset[str]  # of both, less those that every image has
    files: list[Path]

    @cached_property
    def look(self) -> str:
        return looks.look_of(self.files)

    @property
    def quality(self) -> int:
        return -1 if self.words & DEGRADED else int(bool(self.words & CLEAN))


@dataclass(eq=False)
class Kind:
    """Twins that differ from their images in one way, such as the folder masks/ or the suffix _mask."""

    pattern: str  # for --exclude
    words: frozenset[str]
    is_sure: bool  # or else the two folders may be classes
    pairs: list[tuple[Path, Path]] = field(default_factory=list)  # image, twin
    orphans: list[Path] = field(default_factory=list)


@dataclass
class Twins:
    photos: list[Path]  # all but the masks
    masks: list[Kind]
    degraded: list[Kind]
    mirrors: list[tuple[Path, Path]]  # of two folders whose photos have the same names, for no reason that we know
    low_resolution: set[Path]

    @cached_property
    def mask_files(self) -> set[Path]:
        return files_of(self.masks)


def files_of(kinds: Iterable[Kind]) -> set[Path]:
    return {file for kind in kinds for file in (*kind.orphans, *(twin for _, twin in kind.pairs))}


def _suffixes(stem: str) -> list[str]:
    """The shortest first."""
    return [stem[cut.start() :] for cut in _CUT.finditer(stem) if cut.start()][:-4:-1]


def _keys(file: Path, series: Series) -> list[str]:
    """The names under which a file may find its twin, the most exact first."""
    stem = composed(file.stem)
    cuts = [stem.removesuffix(each) for each in _suffixes(stem) if len(each) <= len(series.suffix)]
    if series.words & (MASK | DEGRADED):  # known to be a twin, so its name may have any one addition
        parts = re.split(r"(?=[_\- ])", stem)[:8]
        cuts += ["".join(parts[:end]) for end in range(len(parts) - 1, 0, -1)]
        cuts += ["".join(parts[:at] + parts[at + 1 :]) for at in range(1, len(parts) - 1) if not has_digit(parts[at])]
    first, *rest = re.split(r"(?<=[a-zA-Z])[_\- ]?(?=\d)|[_\- ]", stem, maxsplit=1)
    return [stem, *cuts, *(rest or [f"{file.parent}/"] if first.lower() in _ROLE_WORDS else ())]


def _series(folder: Folder, images: list[Path]) -> list[Series]:
    counts = Counter(suffix for file in images for suffix in _suffixes(file.stem))
    grouped = defaultdict(list)
    for file in images:
        shared = [each for each in _suffixes(file.stem) if counts[each] > 1 or words(each)[0] in _ROLE_WORDS]
        prefix = first if (first := re.split(r"[_\- \d]", file.stem)[0].lower()) in _ROLE_WORDS else ""
        grouped[folder.parts(file)[:-1], prefix, shared[-1] if shared else "", file.suffix.lower()].append(file)
    named = {key: frozenset(words(" ".join((*key[0], key[1], key[2])))) for key in grouped}
    common = frozenset.intersection(*named.values())
    return [Series(key[0], key[2], named[key] - common, files) for key, files in grouped.items()]


class _Matcher:
    def __init__(self, folder: Folder, series: list[Series]) -> None:
        self.folder = folder
        self.index: dict[str, dict[Series, Path]] = defaultdict(dict)
        for each in series:
            for file in each.files:
                for key in _keys(file, each):
                    self.index[key].setdefault(each, file)
        self.splits = {each: folder.split_of(each.files[0]) for each in series}

    def has_namesakes(self, series: Series) -> bool:
        return any(len(self.index[key]) > 1 for file in looks.spread(series.files, 8) for key in _keys(file, series))

    def partner(self, file: Path, own: Series, among: set[Series]) -> tuple[Series, Path] | None:
        """The namesake that lies nearest."""
        best, split = None, self.splits[own]
        for order, key in enumerate(_keys(file, own)):
            for other, found in self.index[key].items():
                if other in among and other is not own and (not split or self.splits[other] in (split, None)):
                    near = (
                        other.folders == own.folders,
                        len({*other.folders} & {*own.folders}),
                        len(other.words & own.words),
                    )
                    if best is None or (*near, -order) > best[0]:
                        best = (*near, -order), other, found
        return best and best[1:]

    def sample(self, own: Series, among: set[Series]) -> tuple[Series, list[tuple[Path, Path]]] | None:
        """The series that holds the namesakes of most of `own`, with a few pairs."""
        files = looks.spread(own.files, 8)
        found = [(match, file) for file in files if (match := self.partner(file, own, among))]
        return (found[0][0][0], [(match[1], file) for match, file in found]) if 2 * len(found) >= len(files) else None

    def kinds(self, twins: dict[Series, tuple[Series, bool]], among: set[Series]) -> list[Kind]:
        kinds: dict[tuple[frozenset[str], str], Kind] = {}
        for own, (other, is_sure) in twins.items():
            marks = frozenset(word for word in own.words - other.words if not split_name(word))
            folders = [glob.escape(name) for name in own.folders if name not in other.folders and not split_name(name)]
            ending = f"*{glob.escape(own.suffix)}{own.files[0].suffix}"
            pattern = ending if own.suffix != other.suffix or not folders else "/".join(folders)
            kind = kinds.setdefault((marks, pattern), Kind(pattern, marks, is_sure))
            for file in own.files:
                match = self.partner(file, own, among)
                kind.pairs += [(match[1], file)] if match else []
                kind.orphans += [] if match else [file]
        return list(kinds.values())


def _masks(matcher: _Matcher, series: list[Series], likely: list[Series]) -> dict[Series, tuple[Series, bool]]:
    target = matcher.folder.options.target
    marks = MASK - CLEAN if target == "pairs" else MASK
    named = {each for each in likely if each.words & marks}
    flat = {
        each
        for each in likely
        if each not in named
        and not each.words & (IMAGE - {"png"} | (CLEAN | DEGRADED if target == "pairs" else set()))
        and (len(likely) <= _MAX_JPEG_SERIES or each.files[0].suffix.lower() not in (".jpg", ".jpeg"))
        and each.look in (looks.MASK, looks.BLANK)
    }
    photos, masks = set(series) - named - flat, {}
    for each in (each for each in likely if each in flat):
        if (found := matcher.sample(each, photos)) and found[0].look in (looks.PHOTO, looks.UNSURE):
            is_sure = each.folders == found[0].folders or bool(found[0].words & IMAGE)
            if is_sure or (found[0].look, each.look) == (looks.PHOTO, looks.MASK):
                masks[each] = found[0], is_sure
    photos |= flat - masks.keys()
    for each in (each for each in likely if each in named):
        if found := matcher.sample(each, photos):
            is_beside_images = found[0].words & IMAGE and (
                target == "masks" or any(map(is_container, found[0].folders))
            )
            is_called_so = is_beside_images and (target == "masks" or each.words & {"mask", "masks"})
            if is_called_so or each.look != looks.PHOTO:
                masks[each] = found[0], True
    return masks


def _plays_a_part(series: Series, other: Series) -> bool:
    """`images` and `low_LR` name a side of a pair, but `cat_images` names a class."""
    own = [name for name in series.folders if name not in other.folders]
    is_generic = any(is_container(name) and set(words(name)) & IMAGE for name in own)
    return bool((series.words - other.words) & PART - IMAGE) or (is_generic and not other.words & IMAGE)


def _twins(folder: Folder, images: list[Path]) -> Twins:
    series = _series(folder, images)
    low_resolution = {file for each in series if each.words & LOW_RESOLUTION for file in each.files}
    matcher = _Matcher(folder, series if series[1:] else [])
    likely = list(filter(matcher.has_namesakes, series)) if series[1:] else []
    masks = _masks(matcher, series, likely)
    photos = set(series) - masks.keys()
    degraded, mirrors = {}, []
    is_restored = folder.options.target == "pairs" and len(series) <= _MAX_JPEG_SERIES
    better = {level: {each for each in photos if each.quality > level} for level in (-1, 0, 1)}
    for each in (each for each in likely if each in photos):
        if found := better[each.quality] and matcher.sample(each, better[each.quality]):
            is_sure = _plays_a_part(each, found[0]) or _plays_a_part(found[0], each) or looks.show_the_same(found[1])
            degraded[each] = found[0], is_sure
        elif (each.words & PART or is_restored) and (found := matcher.sample(each, photos)):
            is_mirror = _plays_a_part(each, found[0]) and each.folders != found[0].folders
            mirrors += [found[1][0]] * (is_mirror or (is_restored and looks.show_the_same(found[1])))
    # Masks or inputs by their folder's name, whose images were not found.
    homes = [each for each in series if each in photos and each.words & (IMAGE | CLEAN) and not each.words & DEGRADED]
    for each in (each for each in series if homes and each in photos and each not in degraded and each not in homes):
        is_input = is_restored and each.words & DEGRADED - LOW_RESOLUTION
        if is_input or (each.words & MASK and each.look == looks.MASK):
            mirrors.append((homes[0].files[0], each.files[0]))
    twins = Twins(
        [], matcher.kinds(masks, photos), matcher.kinds(degraded, photos - degraded.keys()), mirrors, low_resolution
    )
    twins.photos = [file for file in folder.images if file not in twins.mask_files]
    return twins


@once
def twins_in(folder: Folder) -> Twins:
    twins = _twins(folder, folder.images)
    # `include` may choose among the photos alone, or among their masks too.
    is_alone = folder.options.include and not (twins.masks or twins.degraded)
    wider = _twins(folder, folder.unexcluded) if is_alone else twins
    return wider if wider.photos else twins
