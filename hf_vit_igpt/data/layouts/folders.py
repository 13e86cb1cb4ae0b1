"""One folder for each class."""

import logging
from pathlib import Path

from ..evidence.folder import Folder, once
from ..evidence.trees import find_splits
from ..evidence.twins import twins_in
from ..evidence.words import is_container
from ..files import composed, is_image, is_visible, visible_files
from ..labels import format_list
from .layout import LABELS, Fit, Layout, Reading, by_split

logger = logging.getLogger(__name__)

_UNSORTED = ("unknown", "unsorted", "none")


def _classes(folder: Folder, images: list[Path], strict: bool) -> dict[Path, str | None]:
    classes: dict[Path, str | None] = {}
    for split, tree in find_splits({folder.parts(file): file for file in images}, strict).items():
        names = {path[0] for path in tree if path[1:]}
        is_unsorted = split == "test" and len(names) == 1 and min(names).lower() in _UNSORTED
        are_classes = not (all(map(is_container, names)) or (is_unsorted and min(names) not in classes.values()))
        classes |= {file: composed(path[0]) if are_classes and path[1:] else None for path, file in tree.items()}
    return classes


@once
def folder_classes(folder: Folder) -> dict[Path, str | None]:
    """Each photo's class, going by its folder alone."""
    return _classes(folder, twins_in(folder).photos, strict=False)


def class_names_in(folder: Folder) -> list[str]:
    return sorted({name for name in folder_classes(folder).values() if name})


def _images(folder: Folder) -> list[Path]:
    """Who asks for this layout gets a folder of masks as a class, but never the masks inside a class."""
    twins = twins_in(folder)
    if folder.options.layout is None:
        return twins.photos
    classes = _classes(folder, folder.images, strict=False)
    inside = {mask for kind in twins.masks for image, mask in kind.pairs if classes.get(image) == classes.get(mask)}
    return [file for file in folder.images if file not in inside]


def fit(folder: Folder) -> Fit | None:
    names = class_names_in(folder)
    if folder.options.layout is not None:
        names = sorted(set(filter(None, _classes(folder, _images(folder), strict=False).values())))
    return Fit(f"the images lie in the folders {format_list(names)}", (LABELS,)) if names else None


def _warn_of_empty_folders(classes: dict[Path, str | None], folder: Folder) -> None:
    firsts = {(file.parent, name) for file, name in classes.items() if name}
    homes = {next((up for up in (parent, *parent.parents) if up.name == name), parent) for parent, name in firsts}
    for parent in sorted({home.parent for home in homes if home.parent.is_relative_to(folder.root)}):
        for entry in sorted(set(parent.iterdir()) - homes):
            if entry.is_dir() and is_visible(entry) and not any(map(is_image, visible_files(entry))):
                logger.warning(f"{entry} holds no images, so it is no class.")


def read(folder: Folder, target: str) -> Reading:
    images = _images(folder)
    classes = _classes(folder, images, strict=True)
    _warn_of_empty_folders(classes, folder)
    return Reading(by_split(folder, {file: {"label": classes[file]} for file in images}))


FOLDERS = Layout("folders", fit, read)
