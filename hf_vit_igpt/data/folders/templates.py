"""Path templates such as `{split}/images/{id}_*.tif`: matching one, and deriving a pair of them from file names."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import permutations
from pathlib import PurePosixPath

import parse

from ...models.errors import InputError
from ..files import normalize_unicode
from .names import CLEAN_WORDS, DEGRADED_WORDS, IMAGE_WORDS, MASK_WORDS, has_digit, letter_words, subset_named

FIELDS = ("split", "label", "group", "id")

_PATTERN_OF_TYPE = {
    "Name": r"[^/]+?",
    # A class takes all the words that it can, so `{label}_{id}` finds `great_dane` in `great_dane_12`.
    "Label": r"[^/]+?(?:[_ -][^\W\d_]+)*",
    "Any": r"[^/]*?",
    "Folders": r"(?:[^/]+/)*",
}
_TYPES = {name: parse.with_pattern(pattern)(lambda text: text) for name, pattern in _PATTERN_OF_TYPE.items()}
ENDING = re.compile(r"[_\-. ][^_\-. ]*[^\W\d_][^_\-. ]*$")  # the last word of a stem, such as `_1stHO`
_MAX_KINDS = 6  # of files that one example may have
_MAX_SERIES = 40


class Template:
    def __init__(self, option: str, text: str) -> None:
        self.fields = set(re.findall(r"\{([^{}]*)\}", text))
        if not self.fields <= set(FIELDS) or re.search("[{}]", re.sub(r"\{\w+\}", "", text)):
            raise InputError(f"{option}={text!r} may hold only the fields {{split}}, {{label}}, {{group}} and {{id}}")
        typed = re.sub(r"\{(split|group|id)\}", r"{\1:Name}", normalize_unicode(text).removeprefix("./"))
        typed = typed.replace("{label}", "{label:Label}").replace("**/", "{:Folders}").replace("*", "{:Any}")
        self._parser = parse.compile(typed, _TYPES)

    def match(self, path: str) -> dict[str, str] | None:
        """The path's fields, with `split` under its standard name. None if it does not fit, or names no split."""
        result = self._parser.parse(path)
        if result is None:
            return None
        fields = dict(result.named)
        if "split" in fields:
            fields["split"] = subset_named(fields["split"])
        return fields if all(fields.values()) else None


@dataclass(frozen=True)
class _Series:
    """Files whose paths differ only in their fields."""

    template: str
    ids: frozenset[str]


def _fixed_words(template: str) -> set[str]:
    return letter_words(re.sub(r"\{\w+\}|\.\w+$", "", template))


def mask_likeness(template: str) -> tuple[bool, ...]:
    words = _fixed_words(template)
    return bool(words & MASK_WORDS), not words & IMAGE_WORDS, not template.lower().endswith(("jpg", "jpeg"))


def input_likeness(template: str) -> tuple[bool, ...]:
    """How much the files are named as the degraded inputs of restoration."""
    words = _fixed_words(template)
    return bool(words & DEGRADED_WORDS), not words & CLEAN_WORDS


def _generalize_folders(folders: set[tuple[str, ...]]) -> dict[tuple[str, ...], tuple[str, str | None]]:
    """Each folder's template and group: `{split}` is a split's name, and `{group}` one of many numbered siblings."""
    numbered = defaultdict(set)
    for names in folders:
        for depth, name in enumerate(names):
            if has_digit(name):
                numbered[names[:depth]].add(name)
    templates = {}
    for names in folders:
        template = ""
        group = None
        for depth, name in enumerate(names):
            if subset_named(name) and "{split}" not in template:
                name = re.sub(r"[^\W\d_]+", lambda word: "{split}" if subset_named(word[0]) else word[0], name)
            elif group:
                name = name.replace(group, "{group}")
            elif name in numbered[names[:depth]] and len(numbered[names[:depth]]) > 3:
                group, name = name, "{group}"
            template += f"{name}/"
        templates[names] = template, group
    return templates


def common_start(stems: list[str]) -> str:
    return os.path.commonprefix(stems)  # noqa: RUF071 (these are names, and no paths)


def common_ending(stems: list[str]) -> str:
    """What all the stems end in, from a separator or else from the end of a number."""
    shared = common_start([stem[::-1] for stem in stems])[::-1]
    match = re.search(r"[_\-. ].*|\D*$", shared)
    return match[0] if match and len(stems) > 1 else ""


def _find_series(paths: list[PurePosixPath]) -> list[_Series]:
    folder_templates = _generalize_folders({path.parts[:-1] for path in paths})
    by_folder = defaultdict(list)
    for path in paths:
        folder, group = folder_templates[path.parts[:-1]]
        by_folder[folder, path.suffix].append(
            path.stem.replace(group, "{group}") if group and len(group) > 1 else path.stem
        )
    series = []
    for (folder, extension), stems in by_folder.items():
        endings = {stem: match[0] if (match := ENDING.search(stem)) else "" for stem in stems}
        counts = Counter(endings[stem] for stem in stems)
        by_ending = defaultdict(list)
        for stem in stems:
            ending = endings[stem] if len(counts) <= _MAX_KINDS and counts[endings[stem]] > 1 else ""
            by_ending[f"{ending[0]}*" if subset_named(ending) else ending].append(stem.removesuffix(ending))
        for ending, starts in by_ending.items():
            if len(set(starts)) == 1 and "{group}" in folder:  # a folder for each example
                template = f"{folder}{starts[0]}{ending}{extension}".replace("{group}", "{id}")
                series.append(_Series(template, frozenset("*")))
                continue
            prefix = re.sub(r"\d.*", "", common_start(starts))
            suffix = common_ending(starts)
            ids = frozenset(start.removeprefix(prefix).removesuffix(suffix) for start in starts)
            series.append(_Series(f"{folder}{prefix}{{id}}{suffix}{ending}{extension}", ids))
    return series


def derive_templates(paths: list[str], likeness: Callable[[str], tuple[bool, ...]]) -> list[tuple[str, str]]:
    """Templates of images and of files that may go with them, since their names hold the same ids.

    The images are those that are least like such files. Of just two series that are named alike, either may be.
    """
    series = _find_series([PurePosixPath(path) for path in paths])
    if len(series) > _MAX_SERIES:
        return []
    least = min(likeness(each.template) for each in series)
    return [
        (images.template, partners.template)
        for images, partners in permutations(series, 2)
        if likeness(images.template) == least
        and (likeness(partners.template) > least or len(series) == 2)
        and len(images.ids & partners.ids) > max(len(partners.ids) / 2, len(images.ids) / 3)
    ]
