"""Masks in which each object has an id of its own, as in Penn-Fudan's `PedMasks` or in a folder named `instances`.

They give a box for each object, or two classes of pixels: background and object.
"""

from ...models.errors import InputError
from ..folders.folder import Folder, LayoutError, Remedy
from ..folders.label_map_files import find_label_map
from ..folders.paired_files import INSTANCE_WORDS, find_masks, role_words
from ..label_maps import LabelMap
from ..masks import count_instances, find_instance_boxes
from ..objects import Annotation, Shape
from ..options import BOXES, MASKS
from ..shapes import BACKGROUND, OBJECT
from .layout import Layout, LayoutMatch
from .masks import match_pairs


def read(folder: Folder, target: str) -> LayoutMatch | None:
    pairing = find_masks(folder)
    partners = dict(pairing.partners)
    if not partners:
        return None
    is_named = all(
        (role_words(folder, mask) - role_words(folder, image)) & INSTANCE_WORDS
        for image, masks in partners.items()
        for mask in masks
    )
    if not is_named and folder.options.layout is None:
        # Masks of any name can give boxes only in this way, so asking for boxes names the layout.
        if folder.options.target != BOXES or target != BOXES or find_label_map(folder):
            return None
        first_masks = [masks[0] for masks in partners.values()]
        if max(count_instances(first_masks), default=0) < 2:
            raise LayoutError(
                f"{folder.root} has no boxes, and masks such as {first_masks[0]} do not number their objects from 1",
                Remedy("If each value, or each white region, is one object", {"layout": "instance-masks"}),
            )
    match = match_pairs(folder, pairing, partners, "mask")
    if target == MASKS:
        match.label_map = LabelMap("the instance masks", {"0": BACKGROUND, "1-65535": OBJECT}, is_sure=True)
        return match
    for image, row in list(match.rows.items()):
        try:
            boxes, size = find_instance_boxes(row["mask"])
            match.rows[image] = {"objects": Annotation(str(row["mask"]), [Shape(OBJECT, box) for box in boxes], size)}
        except InputError as error:
            match.reject(image, error)
    return match


INSTANCE_MASKS = Layout("instance-masks", (BOXES, MASKS), read)
