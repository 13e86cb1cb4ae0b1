"""A mask of classes for each image, paired by name as `folders.paired_files` says, or by `mask_pattern`."""

from pathlib import Path

from ..folders.folder import Folder, LayoutError, Remedy
from ..folders.label_map_files import find_label_map, find_label_map_files
from ..folders.paired_files import RENDERING_WORDS, Pairing, find_masks, role_words
from ..masks import count_instances
from ..options import BOXES, MASKS
from .layout import Layout, LayoutMatch


def match_pairs(folder: Folder, pairing: Pairing, partners: dict[Path, list[Path]], column: str) -> LayoutMatch:
    """Each image with its one partner in `column`."""
    noun = "mask" if column == "mask" else "input"
    image, (partner, *_) = next(iter(partners.items()))
    why = f"{folder.relative(partner)} is the {noun} of {folder.relative(image)}"
    match = LayoutMatch(why, accounted=pairing.files)
    for image in filter(partners.__contains__, folder.images):
        first, *others = partners[image]
        if others:
            extras = [file for files in partners.values() for file in files[1:]]
            raise LayoutError(
                f"both {first} and {others[0]} could be the {noun} of {image}",
                folder.ignoring(extras, "To use the first"),
            )
        match.rows[image] = {column: first}
    for orphan in pairing.orphans:
        match.reject(None, f"{orphan} has no image of the same name")
    return match


def _select_class_masks(folder: Folder, pairing: Pairing) -> dict[Path, list[Path]]:
    """Without the masks that are named as instance masks or as previews."""
    partners = {}
    for image, masks in pairing.partners.items():
        renderings = RENDERING_WORDS - role_words(folder, image)
        if class_masks := [mask for mask in masks if renderings.isdisjoint(role_words(folder, mask))]:
            partners[image] = class_masks
    return partners


def _check_beyond_doubt(folder: Folder, match: LayoutMatch) -> None:
    masks = [row["mask"] for row in match.rows.values()]
    same_named = [mask for image, mask in zip(match.rows, masks, strict=True) if mask == image.with_suffix(mask.suffix)]
    if same_named and folder.options.target is None and not folder.options.mask_pattern:
        raise LayoutError(
            f"files such as {folder.show(same_named)} may be the masks of the JPEG files of their names, "
            "or copies of those",
            Remedy("If they are masks", {"target": MASKS}),
            folder.ignoring(same_named, "To leave them out"),
        )
    if match.label_map is None and len(count_instances(masks)) > 2:
        raise LayoutError(
            f"masks such as {masks[0]} count from 1 without a gap, as the ids of objects do, and no file names classes",
            Remedy("To find each object's box", {"target": BOXES}),
            Remedy("To tell the objects from the background", {"target": MASKS, "layout": "instance-masks"}),
            Remedy("If each number is a class", {"target": MASKS, "layout": "masks"}),
        )


def read(folder: Folder, target: str) -> LayoutMatch | None:
    options = folder.options
    pairing = find_masks(folder)
    partners = {} if options.mask_pattern else _select_class_masks(folder, pairing)
    if options.mask_pattern or options.layout:
        partners = partners or pairing.partners
    are_for_scoring = {folder.split_of(image) for image in partners} == {"test"}  # as in MVTec AD
    if not partners or (are_for_scoring and "train" in folder.split_folders.values() and options.target is None):
        return None
    match = match_pairs(folder, pairing, partners, "mask")
    match.label_map = find_label_map(folder)
    if match.label_map is None:
        match.leave_out("Files that are named as lists of classes, but are none,", find_label_map_files(folder))
    if options.layout is None:
        _check_beyond_doubt(folder, match)
    return match


MASK_FILES = Layout("masks", (MASKS,), read)
