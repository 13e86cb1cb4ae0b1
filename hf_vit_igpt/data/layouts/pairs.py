"""Clean images with their degraded versions, as in `input/` and `target/`, `LR/` and `HR/`, or `blur/` and `sharp/`.

Any other names pair by templates: `image_pattern` for the clean images, and `mask_pattern` for the degraded ones. With
those, a clean image may have several inputs.
"""

from ..folders.folder import Folder, LayoutError
from ..folders.names import DEGRADED_WORDS, LOW_RESOLUTION_WORDS
from ..folders.paired_files import find_degraded, role_words
from ..folders.versions import check_no_versions
from ..options import PAIRS
from ..splits import GROUP
from .layout import Layout, LayoutMatch
from .masks import match_pairs


def _read_without_inputs(folder: Folder) -> LayoutMatch | None:
    """Inputs will be made from the images, so each must be a clean one."""
    small = [image for image in folder.images if role_words(folder, image) & LOW_RESOLUTION_WORDS]
    if len(small) == len(folder.images):
        raise LayoutError(f"{folder.root} holds only low-resolution images, and training needs the clean ones")
    if small:
        match = LayoutMatch(f"{folder.relative(small[0])} has a low resolution, by its name")
        match.leave_out("Low-resolution images", small)
        match.rows = {image: {} for image in folder.images if image not in match.accounted}
        return match
    unpaired = [image for image in folder.images if image.parent.name.lower() in DEGRADED_WORDS]
    if 0 < len(unpaired) < len(folder.images):
        raise LayoutError(
            f"files such as {unpaired[0]} are degraded, by their folder's name, but none has a clean image's name",
            folder.ignoring(unpaired, "To make the inputs from the other images"),
        )
    check_no_versions(folder, folder.images, "unlabelled")
    return None


def read(folder: Folder, target: str) -> LayoutMatch | None:
    pairing = find_degraded(folder)
    partners = pairing.partners
    if not partners:
        return _read_without_inputs(folder) if folder.options.target == PAIRS else None
    has_several = any(len(files) > 1 for files in partners.values())
    if has_several and folder.options.mask_pattern:
        match = match_pairs(folder, pairing, {image: files[:1] for image, files in partners.items()}, "degraded")
        match.rows = {image: {GROUP: folder.relative(image), "degraded": partners[image]} for image in match.rows}
        return match
    if has_several and all(role_words(folder, file) & LOW_RESOLUTION_WORDS for file in pairing.files):
        return _read_without_inputs(folder)  # there are several sizes, so no one file is an image's input
    return match_pairs(folder, pairing, partners, "degraded")


PAIRED_FILES = Layout("pairs", (PAIRS,), read)
