"""Images alone."""

from ..folders.folder import Folder
from ..folders.paired_files import find_masks
from ..options import IMAGES
from . import nnunet
from .layout import Layout, LayoutMatch


def read(folder: Folder, target: str) -> LayoutMatch:
    match = LayoutMatch("no labels are read")
    match.leave_out("Masks", sorted(find_masks(folder).files | nnunet.find_mask_files(folder)))
    match.rows = {image: {} for image in folder.images if image not in match.accounted}
    return match


UNLABELLED = Layout("unlabelled", (IMAGES,), read, states_labels=False)
