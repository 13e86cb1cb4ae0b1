"""Images that belong to another image, as its mask or as its degraded version. Only names and folders tell.

A paired file has exactly the stem of its image, once the words that mark the two roles are taken off both ends:
`12_sat.jpg` goes with `12_mask.png`. It lies in the same split, and in no folder that the image is not in, but for
those that are named after its role.
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path

from ...models.errors import InputError
from ..files import normalize_unicode
from ..options import PAIRS
from .folder import Folder, group_by_folder, once_per_folder
from .names import CLEAN_WORDS, CONTAINER_WORDS, DEGRADED_WORDS, IMAGE_WORDS, MASK_WORDS, letter_words, word_set
from .templates import FIELDS, strip_fields

INSTANCE_WORDS = word_set("instance instances instanceids inst segmentationobject pedmasks")
# Beside the masks of classes, these mark other renderings of the same annotation.
RENDERING_WORDS = INSTANCE_WORDS | word_set("panoptic color colour colormaps vis viz visualization overlay preview")
_MASK_AFFIXES = MASK_WORDS | RENDERING_WORDS | IMAGE_WORDS | word_set("sat leftimg8bit")
_MIN_PAIRED = 0.1  # of a folder's images. Where fewer have an `x_mask.png`, that is an image of a mask.


@dataclass
class Pairing:
    partners: dict[Path, list[Path]] = field(default_factory=lambda: defaultdict(list))  # of each image
    orphans: list[Path] = field(default_factory=list)  # they lie among paired files, and have no image

    @property
    def files(self) -> set[Path]:
        return {*self.orphans, *(file for files in self.partners.values() for file in files)}


@cache
def _affix_pattern(affixes: frozenset[str]) -> re.Pattern[str]:
    """A word may touch a number, as in `mask7` and `0001x2`. The `1` of `x_mask_1` goes with its word."""
    word = "|".join(sorted(affixes, key=len, reverse=True))
    start = rf"(?:(?:{word})(?:[_\-. ]+|(?=\d)|$))*"
    end = rf"(?:(?:[_\-. ]+|(?<=\d))(?:{word}))*(?:(?<=_mask)_\d+)?"
    return re.compile(f"({start})(.*?)({end})", re.IGNORECASE | re.DOTALL)


def _strip_affixes(stem: str, affixes: frozenset[str]) -> tuple[str, set[str]]:
    """The id in a stem, and the words that were around it."""
    match = _affix_pattern(affixes).fullmatch(normalize_unicode(stem))
    assert match is not None
    return match[2], set(re.split(r"[_\-. ]+", f"{match[1]} {match[3]}".lower()))


def role_words(folder: Folder, file: Path) -> set[str]:
    """The names and words of a file's folders, and the words at the ends of its stem that mark a role."""
    folders = folder.parts(file)[:-1]
    _, affixes = _strip_affixes(file.stem, _MASK_AFFIXES | DEGRADED_WORDS | CLEAN_WORDS)
    return affixes.union(map(str.lower, folders), *map(letter_words, folders))


class _ImageIndex:
    """The images that may have a paired file, by id."""

    def __init__(self, folder: Folder, ids: Mapping[Path, Hashable]) -> None:
        self.folder = folder
        self.images = defaultdict(list)  # also by the name of any folder above them, since every video has a frame 1
        for image, image_id in ids.items():
            for name in {"", *folder.parts(image)[:-1]}:
                self.images[image_id, name].append(image)

    def find_nearest(self, file: Path, image_id: Hashable) -> list[Path]:
        """Those in the file's split that have the most folders in common with it."""
        folder = self.folder
        names = set(folder.parts(file)[:-1])
        lists = [self.images[image_id, name] for name in ("", *sorted(names)) if (image_id, name) in self.images]
        split = folder.split_of(file)
        found = [image for image in min(lists, key=len, default=[]) if split in (None, folder.split_of(image))]
        found = [image for image in found if image.parent == file.parent] or found
        num_shared = [len(names.intersection(folder.parts(image)[:-1])) for image in found]
        most = max(num_shared, default=0)
        return [image for image, count in zip(found, num_shared, strict=True) if count == most]


def _find_image(index: _ImageIndex, file: Path, image_id: str, marks: frozenset[str]) -> Path | None:
    """The one image that has the id, and lies in each of the file's folders that is not named after a role."""
    folder = index.folder
    names = folder.parts(file)[:-1]
    needed = {
        name
        for depth, name in enumerate(names, start=1)
        if names[:depth] not in folder.split_folders and not _names_role(name, marks)
    }
    found = [image for image in index.find_nearest(file, image_id) if needed <= set(image.parts)]
    if len(found) > 1:
        found = [image for image in found if image in folder.kept and role_words(folder, image) & IMAGE_WORDS]
    return found[0] if len(found) == 1 else None


@lru_cache(4096)
def _names_role(name: str, marks: frozenset[str]) -> bool:
    words = {name.lower(), *letter_words(name)}
    return name.lower() in CONTAINER_WORDS or not words.isdisjoint(marks | RENDERING_WORDS)


def _pair_by_words(folder: Folder, marks: frozenset[str], affixes: frozenset[str]) -> Pairing:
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

    index = _ImageIndex(folder, unmarked)
    unpaired = []
    for file in filter(marked.__contains__, folder.unexcluded):
        image = _find_image(index, file, marked[file], marks)
        image = image or _find_image(index, file, marked[file].removesuffix("_L"), marks)  # as CamVid's masks end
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


def _pair_by_extension(files: list[Path]) -> dict[Path, list[Path]]:
    """Where a folder's JPEG and PNG files have the same stems, each PNG file is a mask or a copy, and no example."""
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
    image_pattern = folder.options.image_pattern or "{id}"
    shared = [name for name in FIELDS if f"{{{name}}}" in image_pattern and f"{{{name}}}" in mask_pattern]
    if "id" not in shared:
        raise InputError("image_pattern and mask_pattern each need the field {id}, which pairs an image with its mask")
    masks = folder.match_template("mask_pattern", mask_pattern, folder.unexcluded)
    images = folder.pattern_fields or {image: {"id": normalize_unicode(image.stem)} for image in folder.images}
    # A file that fits both templates belongs to the more particular one.
    if len(strip_fields(image_pattern)) > len(strip_fields(mask_pattern)) and not masks.keys() <= images.keys():
        masks = {mask: fields for mask, fields in masks.items() if mask not in images}
    ids = {file: tuple(fields[name] for name in shared) for file, fields in (images | masks).items()}
    index = _ImageIndex(folder, {image: ids[image] for image in images if image not in masks})

    pairing = Pairing()
    for mask in masks:
        found = index.find_nearest(mask, ids[mask])
        if len(found) > 1:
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
        mask, fields = next(iter(masks.items()))
        raise InputError(f"no mask has the {{id}} of an image; that of {mask} is {fields['id']!r}")
    return pairing


@once_per_folder
def find_masks(folder: Folder) -> Pairing:
    if folder.options.mask_pattern:
        return _pair_by_templates(folder, folder.options.mask_pattern)
    pairing = _pair_by_words(folder, MASK_WORDS | {"instances"}, _MASK_AFFIXES)
    taken = pairing.files | pairing.partners.keys()
    pairing.partners |= _pair_by_extension([file for file in folder.unexcluded if file not in taken])
    return pairing


@once_per_folder
def find_degraded(folder: Folder) -> Pairing:
    is_asked = folder.options.target == PAIRS
    if is_asked and folder.options.mask_pattern:
        return find_masks(folder)  # for restoration, that template names the degraded inputs
    marks = DEGRADED_WORDS | {"dark"} if is_asked else DEGRADED_WORDS
    pairing = _pair_by_words(folder, marks, marks | CLEAN_WORDS | IMAGE_WORDS)
    # `input` beside `masks` is a photo beside its mask, and `rain` beside `snow` is a class.
    is_restoration = any(role_words(folder, image) & CLEAN_WORDS for image in pairing.partners)
    return pairing if is_restoration or is_asked else Pairing()
