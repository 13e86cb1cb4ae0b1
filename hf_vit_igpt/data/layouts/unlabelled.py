"""Images alone."""

from ..folders.folder import Folder
from ..folders.names import PLAIN_MASK_WORDS, letter_words
from ..folders.paired_files import find_masks
from ..options import IMAGES, PAIRS
from .layout import Layout, LayoutMatch


def read(folder: Folder, target: str) -> LayoutMatch:
    masks = find_masks(folder).files
    if folder.options.target != PAIRS:  # for restoration, `gt/` holds the clean images
        in_mask_folders = {image for image in folder.images if letter_words(image.parent.name) & PLAIN_MASK_WORDS}
        masks |= in_mask_folders if len(in_mask_folders) < len(folder.images) else set()
    match = LayoutMatch("no labels are read")
    match.leave_out("Masks and copies", sorted(masks))
    match.rows = {image: {} for image in folder.images if image not in match.accounted}
    return match


UNLABELLED = Layout("unlabelled", (IMAGES,), read, states_labels=False)
