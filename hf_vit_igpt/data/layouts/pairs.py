"""Clean images, each with a degraded or smaller version of its name, up to a suffix."""

from ...models.errors import InputError
from ..evidence.folder import Folder
from ..evidence.twins import Kind, files_of, twins_in
from .layout import PAIRS, Fit, Layout, Reading, by_split, warn_of_left_out
from .masks import paired


def _kinds(folder: Folder) -> list[Kind]:
    return [kind for kind in twins_in(folder).degraded if kind.is_sure or folder.options.layout]


def fit(folder: Folder) -> Fit | None:
    if kinds := _kinds(folder):
        clean, degraded = map(folder.relative, kinds[0].pairs[0])
        return Fit(f"{degraded} is a degraded version of {clean}", (PAIRS,))
    small = twins_in(folder).low_resolution if folder.options.target == PAIRS else None
    return Fit(f"{folder.relative(min(small))} has a low resolution, by its name", (PAIRS,)) if small else None


def read(folder: Folder, target: str) -> Reading:
    twins, kinds = twins_in(folder), _kinds(folder)
    images = [image for kind in kinds for image, _ in kind.pairs]
    are_scales = len(set(images)) < len(images) and files_of(kinds) <= twins.low_resolution
    if kinds and not are_scales:
        return paired(folder, kinds, "degraded", "input")
    # Of several sizes none is the input, so inputs are made from the clean images.
    if not (clean := [file for file in twins.photos if file not in twins.low_resolution]):
        raise InputError(f"{folder.root} holds only low-resolution images, and training needs the clean ones")
    warn_of_left_out("Low-resolution images", sorted(twins.low_resolution))
    return Reading(by_split(folder, {file: {} for file in clean}))


PAIRED_FILES = Layout("pairs", fit, read)
