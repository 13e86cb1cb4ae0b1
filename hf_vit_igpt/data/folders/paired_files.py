"""Images that belong to another image, as its mask or as its degraded version. Only names and folders tell.

A paired file has the stem of its image, once the words that mark the two roles are taken off both ends: `12_sat.jpg`
goes with `12_mask.png`. It lies in the same split, and in no folder that the image is not in, but for one that is named
after its role.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from ...models.errors import InputError
from ..files import normalize_unicode
from ..options import PAIRS
from .folder import Folder, group_by_folder, once_per_folder
from .names import CLEAN_WORDS, DEGRADED_WORDS, IMAGE_WORDS, MASK_WORDS, letter_words, word_set
from .templates import FIELDS

INSTANCE_WORDS = word_set("instance instances instanceids inst object objects pedmasks")
# Beside the masks of classes, these mark other renderings of the same annotation.
_RENDERING_WORDS = INSTANCE_WORDS | word_set("panoptic color colour vis visualization overlay preview")
_MASK_AFFIXES = MASK_WORDS | _RENDERING_WORDS | word_set("gtfine labelids")
_IMAGE_AFFIXES = IMAGE_WORDS | word_set("sat leftimg8bit")
_FILES_SEEN = 20
_MIN_PAIRED = 0.1  # of a folder's images. Where fewer have an `x_mask.png`, that is an image of a mask.


@dataclass
class Pairing:
    partners: dict[Path, list[Path]] = field(default_factory=lambda: defaultdict(list))  # of each image
    orphans: list[Path] = field(default_factory=list)  # they lie among paired files, and have no image

    @property
    def files(self) -> set[Path]:
        return {*self.orphans, *(file for files in self.partners.values() for file in files)}


def _split_stem(stem: str) -> list[str]:
    """`0001x2` has two parts, as `0001_x2` has."""
    return re.split(r"[_\-. ]+|(?<=\d)(?=x\d$)|^(?i:(image|img|mask))(?=\d)", normalize_unicode(stem))


def _strip_affixes(stem: str, affixes: frozenset[str]) -> tuple[str, set[str]]:
    """The id in a stem, and the affixes that were around it. The `1` of `x_mask_1` goes with its affix."""
    parts = [part for part in _split_stem(stem) if part]
    found = set()
    if len(parts) > 2 and parts[-1].isdecimal() and parts[-2].lower() == "mask" and "mask" in affixes:
        parts.pop()
    for end in (-1, 0):
        while parts and parts[end].lower() in affixes:
            found.add(parts.pop(end).lower())
    return "_".join(parts), found


def role_words(folder: Folder, file: Path) -> set[str]:
    """The words of a file's folders, and the first and last two parts of its stem."""
    parts = [part.lower() for part in _split_stem(file.stem) if part]
    folders = folder.parts(file)[:-1]
    return {*parts[:1], *parts[-2:], *map(str.lower, folders)}.union(*map(letter_words, folders))


class _ImageIndex:
    """The images that may have a paired file, by id."""

    def __init__(self, folder: Folder, ids: dict[Path, str], marks: frozenset[str]) -> None:
        self.folder = folder
        self.marks = marks | _RENDERING_WORDS
        self.images = defaultdict(list)  # by id, and by the name of any folder above them
        for image, image_id in ids.items():
            for name in {"", *folder.parts(image)[:-1]}:
                self.images[image_id, name].append(image)

    def find(self, file: Path, image_id: str, may_leave_folder: bool) -> Path | None:
        folder = self.folder
        names = folder.parts(file)[:-1]
        names = tuple(name for depth, name in enumerate(names, 1) if names[:depth] not in folder.split_folders)
        shared = [name for name in names if self.marks.isdisjoint({name.lower(), *letter_words(name)})]
        shared = shared[:-1] if may_leave_folder else shared
        split = folder.split_of(file)
        found = self.images.get((image_id, shared[-1] if shared else ""), [])
        found = [
            image for image in found if set(shared) <= set(image.parts) and split in (None, folder.split_of(image))
        ]
        if len(found) > 1:
            found = [image for image in found if image.parent == file.parent] or found
            found = [image for image in found if image.stem == file.stem] or found  # 1-2.jpg and 1_2.jpg have one id
        if len(found) > 1:
            found = [image for image in found if image in folder.kept and role_words(folder, image) & IMAGE_WORDS]
        return found[0] if len(found) == 1 else None


def pair_files(folder: Folder, marks: frozenset[str], affixes: frozenset[str]) -> Pairing:
    """Each file that one of `marks` names as a paired file, with the one image that has its id."""
    by_folder = group_by_folder(folder.all_images)
    folder_words = {path: set().union(*map(letter_words, folder.parts(path))) for path in by_folder}
    common = set.intersection(*folder_words.values())  # a wrapper such as "Road Segmentation" marks nothing
    marked_folders = {path for path, words in folder_words.items() if (words - common) & marks}
    marked: dict[Path, str] = {}
    unmarked: dict[Path, str] = {}
    for path, files in by_folder.items():
        for file in files:
            image_id, found = _strip_affixes(file.stem, affixes)
            ids = marked if path in marked_folders or found & marks else unmarked
            ids[file] = image_id
    pairing = Pairing()
    if not marked:
        return pairing

    index = _ImageIndex(folder, unmarked, marks)
    unpaired = []
    for file in filter(marked.__contains__, folder.unexcluded):
        image = index.find(file, marked[file], may_leave_folder=False)
        if image is None and file.parent in marked_folders:  # CamVid's masks end in _L
            image = index.find(file, re.sub(r"_[A-Za-z]$", "", marked[file]), may_leave_folder=False)
        elif image is None and marked.keys() >= set(by_folder[file.parent][:_FILES_SEEN]):  # drawn/mask_1.png
            image = index.find(file, marked[file], may_leave_folder=True)
        if image is None:
            unpaired.append(file)
        else:
            pairing.partners[image].append(file)

    for path, images in group_by_folder(pairing.partners).items():
        if len(images) < _MIN_PAIRED * len(by_folder[path]) and pairing.partners[images[0]][0].parent == path:
            for image in images:
                del pairing.partners[image]
    homes = {file.parent for file in pairing.files}
    pairing.orphans = [file for file in unpaired if file.parent in homes]
    return pairing


def _pair_by_extension(files: Iterable[Path]) -> dict[Path, list[Path]]:
    """In a folder where the JPEG and the PNG files have the same stems, each PNG file is a mask."""
    partners: dict[Path, list[Path]] = {}
    for siblings in group_by_folder(files).values():
        photos = {file.stem: file for file in siblings if file.suffix.lower() in (".jpg", ".jpeg")}
        masks = {file.stem: file for file in siblings if file.suffix.lower() == ".png"}
        shared = photos.keys() & masks.keys()
        if len(shared) >= 0.75 * len(photos.keys() | masks.keys()):
            partners |= {photos[stem]: [masks[stem]] for stem in sorted(shared)}
    return partners


def _pair_by_templates(folder: Folder, mask_pattern: str) -> Pairing:
    """By the fields that both templates have. Without `image_pattern`, an image's stem is its id."""
    masks = folder.match_template("mask_pattern", mask_pattern, folder.unexcluded)
    images = folder.pattern_fields or {image: {"id": normalize_unicode(image.stem)} for image in folder.images}
    shared = [
        name
        for name in FIELDS
        if all(f"{{{name}}}" in each for each in (mask_pattern, folder.options.image_pattern or "{id}"))
    ]
    if "id" not in shared:
        raise InputError("image_pattern and mask_pattern each need the field {id}, which pairs an image with its mask")
    index = defaultdict(list)
    for image, fields in images.items():
        if image not in masks:
            index[tuple(fields[name] for name in shared)].append(image)
    pairing = Pairing()
    for mask, fields in masks.items():
        found = index[tuple(fields[name] for name in shared)]
        found = [image for image in found if folder.split_of(image) == folder.split_of(mask)] or found
        found = [image for image in found if image.parent == mask.parent] or found
        found = [image for image in found if not role_words(folder, image) & MASK_WORDS] or found
        if len(found) > 1:
            raise InputError(
                f"{mask} could be the mask of {found[0]} or of {found[1]}; add a field that tells them apart"
            )
        if found:
            pairing.partners[found[0]].append(mask)
        elif not (folder.options.include or folder.options.exclude):
            pairing.orphans.append(mask)
    if not pairing.partners:
        raise InputError(
            f"no mask has the {{id}} of an image; that of {next(iter(masks))} is {next(iter(masks.values()))['id']!r}"
        )
    return pairing


@once_per_folder
def find_masks(folder: Folder) -> Pairing:
    if folder.options.mask_pattern:
        return _pair_by_templates(folder, folder.options.mask_pattern)
    pairing = pair_files(folder, MASK_WORDS | word_set("gtfine labelids instances"), _MASK_AFFIXES | _IMAGE_AFFIXES)
    taken = pairing.files | pairing.partners.keys()
    pairing.partners |= _pair_by_extension(file for file in folder.unexcluded if file not in taken)
    return pairing


def class_masks(folder: Folder, image: Path, masks: list[Path]) -> list[Path]:
    """Those of an image's masks that are not named as instance masks or as previews."""
    own_words = role_words(folder, image)
    return [mask for mask in masks if not (role_words(folder, mask) - own_words) & _RENDERING_WORDS]


@once_per_folder
def find_degraded(folder: Folder) -> Pairing:
    if folder.options.mask_pattern and folder.options.target == PAIRS:
        return find_masks(folder)  # for restoration, that template names the degraded inputs
    marks = DEGRADED_WORDS | {"dark"} if folder.options.target == PAIRS else DEGRADED_WORDS
    pairing = pair_files(folder, marks, marks | CLEAN_WORDS | IMAGE_WORDS)
    # `input` beside `masks` is a photo beside its mask, and `rain` beside `snow` is a class.
    is_restoration = any(role_words(folder, image) & CLEAN_WORDS for image in pairing.partners)
    return pairing if is_restoration or folder.options.target == PAIRS else Pairing()
