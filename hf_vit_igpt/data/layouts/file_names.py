"""The class is a part of each file's name, as in cat.0.jpg."""

import re
from collections import Counter
from pathlib import Path

from ...models.errors import InputError, as_input_error
from ..evidence.folder import Folder, once
from ..evidence.twins import twins_in
from ..evidence.words import CONTAINER, has_digit, words
from ..files import composed
from ..labels import format_list
from ..splits import split_name
from .folders import class_names_in
from .layout import LABELS, Fit, Layout, Reading, by_split

_NAME_AND_NUMBER = re.compile(r"(.*?[^\W\d_])[\s._-]+\(?\d+\)?")
# What cameras and programs call their files.
_NO_CLASSES = CONTAINER | {
    *("dsc", "dscn", "dscf", "dji", "pxl", "gopr", "sam", "mvimg", "pano", "vid", "video", "cam", "camera", "copy"),
    *("photo", "pic", "picture", "frame", "scan", "screenshot", "sample", "untitled", "download", "file", "page"),
}


def _by_pattern(folder: Folder, pattern: str) -> dict[Path, str | None]:
    with as_input_error(f"label_pattern={pattern!r} is no regular expression", re.error):
        compiled = re.compile(pattern)
    texts = {file: composed(folder.relative(file) if "/" in pattern else file.name) for file in twins_in(folder).photos}
    group = "label" if "label" in compiled.groupindex else min(1, compiled.groups)
    labels = {file: match[group] if (match := compiled.search(text)) else None for file, text in texts.items()}
    if not any(labels.values()):
        raise InputError(f"label_pattern={pattern!r} matches no name, such as {next(iter(texts.values()))}")
    return labels


@once
def name_classes(folder: Folder) -> dict[Path, str | None]:
    """Without a pattern, every training image must be named as a class and a number. Else there are none."""
    if folder.options.label_pattern:
        return _by_pattern(folder, folder.options.label_pattern)
    matches = {file: _NAME_AND_NUMBER.fullmatch(composed(file.stem)) for file in twins_in(folder).photos}
    labels = {file: match[1] if match else None for file, match in matches.items()}
    tested = {file for file in labels if folder.split_of(file) == "test"}
    counts = Counter(label for file, label in labels.items() if file not in tested) or Counter(labels.values())
    are_names = all(
        name and not has_digit(name) and words(name)[0] not in _NO_CLASSES and not split_name(name) for name in counts
    )
    if len(counts) < 2 or not are_names or counts.total() < 2 * len(counts):
        return {}
    return {file: label if label in counts else None for file, label in labels.items()}


def fit(folder: Folder) -> Fit | None:
    is_asked = folder.options.label_pattern or folder.options.layout
    if not is_asked and (folder.options.target in ("images", "pairs") or len(class_names_in(folder)) > 1):
        return None
    names = sorted(set(filter(None, name_classes(folder).values())))
    return Fit(f"the files are named after {format_list(names)}", (LABELS,)) if names else None


def read(folder: Folder, target: str) -> Reading:
    return Reading(by_split(folder, {file: {"label": label} for file, label in name_classes(folder).items()}))


FILE_NAMES = Layout("file-names", fit, read)
