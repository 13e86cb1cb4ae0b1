"""The class is a part of each path: a word before a number as in `cat.0.jpg`, or what the user's pattern finds."""

import re
from collections import Counter
from pathlib import Path

from ...models.errors import InputError, as_input_error
from ..files import normalize_unicode
from ..folders.folder import Folder, once_per_folder
from ..folders.names import has_digit, is_dataset_part, word_set, words_of
from ..folders.paired_files import find_masks
from ..folders.split_names import subset_named
from ..labels import format_list, tidy_name
from ..options import IMAGES, LABELS, PAIRS
from .class_folders import find_class_folders
from .layout import Layout, LayoutMatch

_NAME_AND_NUMBER = re.compile(r"(.*?[^\W\d_])(?:[\s._-]+|(?<=[^\W\d_]{3}))\(?\d+\)?")
_CAMERA_WORDS = word_set(
    "dsc dscn dscf dji pxl gopr sam mvimg pano vid video cam camera copy photo pic picture frame scan screenshot "
    "sample untitled download file page tile sprite"
)


def _find_by_regex(folder: Folder, photos: list[Path], pattern: str) -> dict[Path, str]:
    with as_input_error(f"label_pattern={pattern!r} is no regular expression", re.error):
        compiled = re.compile(pattern)
    group = "label" if "label" in compiled.groupindex else min(1, compiled.groups)
    texts = {file: folder.relative(file) if "/" in pattern else normalize_unicode(file.name) for file in photos}
    labels = {file: match[group] for file, text in texts.items() if (match := compiled.search(text)) and match[group]}
    if not labels:
        raise InputError(f"label_pattern={pattern!r} matches no name, such as {texts[photos[0]]}")
    return labels


def _is_class_name(name: str) -> bool:
    first = words_of(name)[0]
    return not (has_digit(name) or first in _CAMERA_WORDS or is_dataset_part(first) or subset_named(name))


@once_per_folder
def find_named_classes(folder: Folder) -> dict[Path, str]:
    """Without a pattern, every image outside the test split must be named as a class and a number."""
    masks = find_masks(folder).files
    photos = [image for image in folder.images if image not in masks]
    if folder.options.label_pattern:
        return _find_by_regex(folder, photos, folder.options.label_pattern)
    if "{label}" in (folder.options.image_pattern or ""):
        labels = {image: fields["label"] for image, fields in folder.pattern_fields.items()}
        # A mask with another label than its image's is an example of a class such as `mask`.
        for image, own_masks in find_masks(folder).partners.items():
            for mask in own_masks:
                if folder.options.mask_pattern or labels.get(mask) == labels.get(image):
                    labels.pop(mask, None)
        return labels
    matches = {image: _NAME_AND_NUMBER.fullmatch(normalize_unicode(image.stem)) for image in photos}
    labels = {image: match[1] for image, match in matches.items() if match}
    trained = [image for image in photos if folder.split_of(image) != "test"] or photos
    counts = Counter(labels.get(image, "") for image in trained)
    if len(counts) < 2 or "" in counts or not all(map(_is_class_name, counts)) or counts.total() < 2 * len(counts):
        return {}
    return {image: label for image, label in labels.items() if label in counts}


def read(folder: Folder, target: str) -> LayoutMatch | None:
    is_asked = folder.options.layout or folder.options.has_label_pattern
    if not is_asked and (folder.options.target in (IMAGES, PAIRS) or len(set(find_class_folders(folder).values())) > 1):
        return None
    labels = {image: tidy_name(label) for image, label in find_named_classes(folder).items()}
    if not labels:
        return None
    names = sorted(set(labels.values()))
    match = LayoutMatch(f"the paths name the classes {format_list(names)}")
    match.rows = {image: {"label": label} for image, label in labels.items()}
    match.leave_out("Masks and copies", sorted(find_masks(folder).files - labels.keys()))
    return match


FILE_NAMES = Layout("file-names", (LABELS,), read, options=("label_pattern",), states_labels=False)
