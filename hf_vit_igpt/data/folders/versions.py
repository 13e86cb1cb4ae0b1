"""Stopping a reading whose examples are versions of one another: masks, degraded images or copies."""

import glob
import re
from collections import Counter
from pathlib import Path

from ..options import LABELS, PAIRS
from .folder import Folder, LayoutError, Remedy, group_by_folder
from .names import CLEAN_WORDS, DEGRADED_WORDS, MASK_WORDS, PLAIN_MASK_WORDS, letter_words, word_set
from .namesakes import Namesakes, sample_namesakes, strip_leading_words, suggest_templates
from .paired_files import find_degraded, find_masks, role_words

_MAX_WITH_VERSIONS = 1 / 3  # of the sampled images
_MIN_COUNTED_PAIRS = 20
_MAX_UNASKED = 6  # ways to pair the files for restoration; among more, none is likely
_FILES_SEEN = 500  # of a folder
_VIEWS = word_set("left right front back top bottom side")  # these name other images of the same thing
_LETTERS = word_set("a b c x y")
_SHOTS = word_set("a b c d e f")  # in a class folder, these count the photos of one thing


def _are_running_numbers(files: list[Path]) -> bool:
    """Whether a folder's files are counted, as those of any two classes may be."""
    starts = [re.match(r"\d+", strip_leading_words(file.stem)) for file in files[:_FILES_SEEN]]
    numbers = [int(start[0]) for start in starts if start]
    return bool(numbers) and min(min(numbers), max(numbers) - min(numbers)) <= 10 * len(files)


def _find_differing_words(folder: Folder, pair: Namesakes) -> set[str]:
    first, second = (letter_words(folder.relative(file.with_suffix(""))) for file in (pair.file, pair.other))
    return first ^ second


def _suggest_roles(words: set[str], target: str | None) -> bool:
    """`clean` and `noisy` are classes if a classifier is asked for."""
    if target == PAIRS:
        return bool(words & (MASK_WORDS | DEGRADED_WORDS | CLEAN_WORDS | _LETTERS))
    if target is None:
        is_mask = words & MASK_WORDS - {"mask", "label"} or (words & MASK_WORDS and words & _LETTERS)
        return bool(is_mask or (words & DEGRADED_WORDS and words & CLEAN_WORDS))
    return bool(words & PLAIN_MASK_WORDS)


def _are_versions(folder: Folder, pair: Namesakes, siblings: dict[Path, list[Path]]) -> bool:
    file, other = pair.file, pair.other
    words = _find_differing_words(folder, pair)
    if _suggest_roles(words, folder.options.target):
        return True
    if file.stem.partition(pair.id)[0] != other.stem.partition(pair.id)[0] and pair.id != file.parent.name:
        return False  # cat.1.jpg and dog.1.jpg
    if file.parent == other.parent:
        views = _VIEWS | _SHOTS if folder.options.target == LABELS else _VIEWS
        return not (words and words <= views)
    if all(folder.parts(each.parent) in folder.split_folders for each in (file, other)):
        return file.parent.parent == other.parent.parent  # train_img/ and train_lab/
    formats = {each.suffix.lower() for each in siblings[file.parent][:_FILES_SEEN]}
    other_formats = {each.suffix.lower() for each in siblings[other.parent][:_FILES_SEEN]}
    is_counted = not letter_words(pair.id) and _are_running_numbers(siblings[file.parent])
    # Classes and pairs may be counted alike. Those who ask for restoration more often have pairs.
    may_be_pairs = folder.options.target == PAIRS and len(siblings[file.parent]) >= _MIN_COUNTED_PAIRS
    return formats.isdisjoint(other_formats) or not is_counted or may_be_pairs


def _suggest_exclusions(folder: Folder, pairs: list[Namesakes], defies_names: bool) -> list[Remedy]:
    """By the folders or the endings that set most of the files apart from their namesakes."""
    counts: Counter[str] = Counter()
    for pair in pairs:
        if pair.file.parent == pair.other.parent:
            endings = [file.name.rpartition(pair.id)[2] for file in (pair.file, pair.other)]
            counts[f"*{glob.escape(max(endings, key=len))}"] += 1
        else:
            names = set(folder.parts(pair.file)[:-1]) ^ set(folder.parts(pair.other)[:-1])
            counts.update(sorted(map(glob.escape, names)))
    patterns = [pattern for pattern, count in counts.most_common(2) if 2 * count > len(pairs)]
    return [Remedy(f"To leave out {pattern}", {"exclude": [pattern]}, defies_names) for pattern in patterns]


def check_no_versions(folder: Folder, images: list[Path], layout_name: str) -> None:
    if folder.options.target == PAIRS:  # masks will be left out, but `gt/` may hold the clean images
        paired = {file for file in find_masks(folder).files if not role_words(folder, file) & CLEAN_WORDS}
    else:  # whether `sharp/` and `blurred/` are pairs or classes is left to the choice between those readings
        paired = find_degraded(folder).files
    images = [image for image in images if image not in paired]
    siblings = group_by_folder(images)
    sample = sample_namesakes(folder, images)
    versions = [next((pair for pair in pairs if _are_versions(folder, pair, siblings)), None) for pairs in sample]
    found = [pair for pair in versions if pair is not None]
    if len(found) < max(2, _MAX_WITH_VERSIONS * len(sample)):
        return

    target = folder.options.target
    has_roles = _suggest_roles(_find_differing_words(folder, found[0]), None)
    remedies = [Remedy("If each is an example of its own", {"layout": layout_name}, has_roles)]
    if target != PAIRS:
        remedies += _suggest_exclusions(folder, found, has_roles)
    if target is None:
        as_pairs = list(suggest_templates(folder, PAIRS))
        remedies += as_pairs if len(as_pairs) <= _MAX_UNASKED else []
    first, second = map(folder.relative, (found[0].file, found[0].other))
    raise LayoutError(
        f"{first} and {second} have one name, so such files may be masks or versions of others", *remedies
    )
