"""Clean images with their degraded versions, as in `input/` and `target/`, `LR/` and `HR/`, or `blur/` and `sharp/`.

Any other names pair by templates: `image_pattern` for the clean images, and `mask_pattern` for the degraded ones.
"""

from ..folders.folder import Folder, LayoutError, Remedy
from ..folders.names import DEGRADED_WORDS, LOW_RESOLUTION_WORDS
from ..folders.paired_files import find_degraded, role_words
from ..folders.templates import derive_templates, input_likeness
from ..options import PAIRS
from .layout import Layout, LayoutMatch
from .masks import match_pairs


def read(folder: Folder, target: str) -> LayoutMatch | None:
    pairing = find_degraded(folder)
    if not pairing.partners and folder.options.target != PAIRS:
        return None
    words = {image: role_words(folder, image) for image in folder.images}
    small = [image for image in folder.images if words[image] & LOW_RESOLUTION_WORDS]
    has_several_sizes = any(len(files) > 1 for files in pairing.partners.values()) and pairing.files <= set(small)
    if pairing.partners and not has_several_sizes:
        return match_pairs(folder, pairing, pairing.partners, "degraded", "input")

    # No one file is an image's input, so inputs are made from the clean images.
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
            f"files such as {unpaired[0]} are degraded, by their folder's name, but none has a clean image's name. "
            "To pair them, give the clean images as --image_pattern and these as --mask_pattern",
            folder.ignoring(unpaired, "To make the inputs from the other images"),
        )
    for clean, inputs in derive_templates([folder.relative(image) for image in folder.images], input_likeness):
        if input_likeness(clean) < input_likeness(inputs):
            raise LayoutError(
                f"the files {inputs} have the ids of {clean}, so they may be degraded versions of those",
                Remedy("If all the images are clean", {"layout": "unlabelled"}),
            )
    return None


PAIRED_FILES = Layout("pairs", (PAIRS,), read)
