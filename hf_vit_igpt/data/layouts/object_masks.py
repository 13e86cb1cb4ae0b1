"""A black-and-white mask for each object: any files in `ID/masks/` beside `ID/images/ID.png`, as in the 2018 Data
Science Bowl, or `ID_mask.png` and then `ID_mask_1.png`, as in BUSI.

They give one mask of all the objects or, if detection is asked for, a box for each.
"""

import re
from pathlib import Path

from ...models.errors import InputError
from ..folders.folder import Folder, group_by_folder
from ..folders.paired_files import find_masks
from ..label_maps import LabelMap
from ..masks import read_region
from ..objects import Annotation, Shape
from ..options import BOXES, MASKS
from ..shapes import BACKGROUND, OBJECT, enclose
from .layout import Layout, LayoutMatch


def _find_in_folders(folder: Folder) -> dict[Path, list[Path]]:
    by_folder = group_by_folder(folder.unexcluded)
    images = [image for image in folder.images if image.parts[-3:-1] == (image.stem, "images")]
    masks = {image: by_folder.get(image.parent.with_name("masks"), []) for image in images}
    return {image: files for image, files in masks.items() if files and files[0].stem != image.stem}


def _find_numbered(folder: Folder) -> dict[Path, list[Path]]:
    partners = find_masks(folder).partners
    further = [(first, other) for first, *others in partners.values() for other in others]
    are_numbered = all(re.fullmatch(rf"{re.escape(first.stem)}_\d+", other.stem) for first, other in further)
    return dict(partners) if further and are_numbered else {}


def _find_boxes(files: list[Path]) -> Annotation:
    shapes = []
    for file in files:
        region = read_region(file)
        rows, columns = region.nonzero()
        if len(rows):
            shapes.append(Shape(OBJECT, enclose([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])))
    return Annotation(str(files[0]), shapes, declared_size=(region.shape[1], region.shape[0]))


def read(folder: Folder, target: str) -> LayoutMatch | None:
    masks = _find_in_folders(folder) or _find_numbered(folder)
    if not masks or (target == BOXES and folder.options.target != BOXES):
        return None
    image, files = max(masks.items(), key=lambda item: len(item[1]))
    match = LayoutMatch(f"each object of {folder.relative(image)} has a mask, such as {folder.relative(files[-1])}")
    match.accounted.update(*masks.values())
    if target == MASKS:
        match.label_map = LabelMap(match.why, {"0": BACKGROUND, "1": OBJECT}, is_sure=True)
        for image, files in masks.items():
            match.rows[image] = {"mask": Annotation(str(files[0]), [Shape(OBJECT, (), file) for file in files])}
        return match
    for image, files in masks.items():
        try:
            match.rows[image] = {"objects": _find_boxes(files)}
        except InputError as error:
            match.reject(image, error)
    return match


OBJECT_MASKS = Layout("object-masks", (BOXES, MASKS), read, is_one_dataset=True)
