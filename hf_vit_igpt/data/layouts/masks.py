"""A mask of classes for each image, paired by name as `folders.paired_files` says, or by `mask_pattern`."""

from pathlib import Path

from ..folders.folder import Folder, LayoutError, Remedy
from ..folders.label_map_files import find_label_map, find_label_map_files
from ..folders.paired_files import Pairing, class_masks, find_masks
from ..labels import format_list
from ..masks import count_instances
from ..options import BOXES, MASKS
from .layout import Layout, LayoutMatch


def match_pairs(
    folder: Folder, pairing: Pairing, partners: dict[Path, list[Path]], column: str, noun: str
) -> LayoutMatch:
    """Each image with its one partner in `column`."""
    image, (partner, *_) = next(iter(partners.items()))
    match = LayoutMatch(
        f"{folder.relative(partner)} is the {noun} of {folder.relative(image)}", accounted=pairing.files
    )
    for image in filter(partners.__contains__, folder.images):
        first, *others = partners[image]
        if others:
            extras = [file for files in partners.values() for file in files[1:]]
            raise LayoutError(
                f"both {first} and {others[0]} could be the {noun} of {image}",
                folder.ignoring(extras, "To use the first"),
            )
        match.rows[image] = {column: first}
    tops = sorted({folder.parts(image)[0] for image in match.rows if len(folder.parts(image)) > 2})
    if not folder.split_folders and 1 < len(tops) <= 3:
        match.warnings.append(
            f"The folders {format_list(tops)} are all training data. If one is held out, name it test."
        )
    for orphan in pairing.orphans:
        match.reject(None, f"{orphan} has no image of the same name")
    return match


def read(folder: Folder, target: str) -> LayoutMatch | None:
    pairing = find_masks(folder)
    partners = dict(pairing.partners)
    is_asked = folder.options.layout is not None
    if not folder.options.mask_pattern:
        of_classes = {image: class_masks(folder, image, masks) for image, masks in partners.items()}
        if any(of_classes.values()) or not is_asked:
            partners = {image: masks for image, masks in of_classes.items() if masks}
    splits = {folder.split_of(image) for image in partners}
    if not partners or (
        splits == {"test"} and "train" in folder.split_folders.values() and folder.options.target is None
    ):
        return None  # masks of the test images alone are for scoring, as in MVTec AD
    match = match_pairs(folder, pairing, partners, "mask", "mask")
    match.label_map = find_label_map(folder)
    if match.label_map is None:
        match.leave_out("Files that are named as lists of classes, but are none,", find_label_map_files(folder))
    masks = [row["mask"] for row in match.rows.values()]
    if match.label_map is None and not is_asked and len(count_instances(masks)) > 2:
        raise LayoutError(
            f"masks such as {masks[0]} count from 1 without a gap, as the ids of objects do, and no file names classes",
            Remedy("To find each object's box", {"target": BOXES}),
            Remedy("To tell the objects from the background", {"target": MASKS, "layout": "instance-masks"}),
            Remedy("If each number is a class", {"target": MASKS, "layout": "masks"}),
        )
    return match


MASK_FILES = Layout("masks", (MASKS,), read)
