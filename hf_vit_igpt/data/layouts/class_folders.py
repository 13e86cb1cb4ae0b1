"""One folder for each class: `cat/1.jpg`, `train/cat/1.jpg` or `cat/train/1.jpg`. Folders below a class belong to it.

Any tree of folders can be read in this way, so the layout refuses those whose folders may well mean something else.
"""

from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from ..files import is_image, is_visible, normalize_unicode, visible_files
from ..folders.folder import Folder, LayoutError, Remedy, group_by_folder, once_per_folder
from ..folders.names import has_digit, is_container, is_dataset_part
from ..folders.paired_files import find_masks
from ..labels import format_list
from ..options import LABELS
from ..splits import split_name
from .layout import Layout, LayoutMatch

_UNSORTED = ("unknown", "unsorted", "none")
_AS_CLASSES = Remedy("If those folders are the classes", {"layout": "folders", "target": LABELS})
_IF_CLASSES_ANYWAY = replace(_AS_CLASSES, defies_names=True)


@dataclass
class _Place:
    """Where a folder of images lies."""

    split: str | None
    above: tuple[str, ...]  # the names that lead to its split folder
    below: tuple[str, ...]  # the names from its class folder down; none if it lies in no class


def _strip_wrappers(places: list[_Place]) -> None:
    """Archives unpack to `name/` or to `train/train/`, and `images/` is no class either."""
    previous = None
    while nested := [place for place in places if place.below]:
        names = {place.below[0] for place in nested}
        holds_classes = not any(all(map(is_container, place.below[1:])) for place in nested)
        is_unsorted = nested[0].split == "test" and min(names).lower() in (*_UNSORTED, previous)
        if not all(map(is_container, names)) and (len(names) > 1 or not (holds_classes or is_unsorted)):
            return
        previous = min(names).lower()
        for place in nested:
            place.below = place.below[1:]


def _locate(folder: Folder, images: list[Path]) -> dict[Path, _Place]:
    places = {}
    by_split_folder = defaultdict(list)
    for path in group_by_folder(images):
        names = folder.parts(path)
        depths = [depth for depth in range(1, len(names) + 1) if names[:depth] in folder.split_folders]
        end = max(depths, default=0)
        above = tuple(name for depth, name in enumerate(names[:end], 1) if depth not in depths)
        below = names[end:]
        if end and below[:1] == names[end - 1 : end]:  # seg_test/seg_test
            below = below[1:]
        places[path] = _Place(split=folder.split_folders.get(names[:end]), above=above, below=below)
        by_split_folder[names[:end]].append(places[path])
    in_splits = [place for place in places.values() if place.split]
    if len({place.above for place in in_splits}) > 1 and not any(place.below for place in in_splits):
        for place in in_splits:  # cat/train and dog/train
            place.above, place.below = (), place.above
        _strip_wrappers(in_splits)
    else:
        for siblings in by_split_folder.values():
            _strip_wrappers(siblings)
    if any(place.split == "train" for place in in_splits):
        return {path: place for path, place in places.items() if place.split}
    return places


def _classes_of(images: list[Path], places: dict[Path, _Place]) -> dict[Path, str]:
    names = {path: normalize_unicode(place.below[0]).strip() for path, place in places.items() if place.below}
    return {image: names[image.parent] for image in images if image.parent in names}


@once_per_folder
def _find_photos(folder: Folder) -> list[Path]:
    """Without the masks. A class may be called `label` or `mask`, so a folder beside the image's own stays in."""
    partners = find_masks(folder).partners
    classes = _classes_of(folder.images, _locate(folder, folder.images)) if partners else {}
    masks = set()
    for image, files in partners.items():
        for mask in files:
            name = classes.get(mask)
            if name in (None, classes.get(image)) or (is_dataset_part(name or "") and not folder.options.layout):
                masks.add(mask)
    homes = {mask.parent for mask in masks}
    masks.update(file for file in find_masks(folder).orphans if file.parent in homes)
    return [image for image in folder.images if image not in masks]


@once_per_folder
def find_class_folders(folder: Folder) -> dict[Path, str]:
    """The class of each image that lies in a class folder."""
    photos = _find_photos(folder)
    return _classes_of(photos, _locate(folder, photos))


def _check_one_level(folder: Folder, classes: dict[Path, str], places: dict[Path, _Place]) -> None:
    """Where the classes hold folders of their own, or each split occurs twice, another level may be the classes."""
    datasets = sorted({"/".join(place.above) for place in places.values() if place.split == "train"})
    if len(datasets) > 1:
        patterns = [f"{name}/{{split}}/{{label}}/**/*".lstrip("/") for name in datasets[:3]]
        raise LayoutError(
            f"{folder.root} has a training split in each of {format_list([name or '.' for name in datasets])}",
            *(
                Remedy(f"To read {pattern.partition('{')[0] or 'the outermost'} alone", {"image_pattern": pattern})
                for pattern in patterns
            ),
        )
    for place in places.values():
        if parts := [name for name in place.below[1:] if name.lower() in ("masks", "annotations", "ground_truth")]:
            raise LayoutError(
                f"the files in {place.below[0]}/{parts[0]}/ do not have the names of their images", _IF_CLASSES_ANYWAY
            )
    subfolders = defaultdict(set)
    for place in places.values():
        if place.below[1:] and not is_container(place.below[1]):
            subfolders[place.below[0]].add(place.below[1])
    names = set(classes.values())
    for outer, inner_names in list(subfolders.items()):
        if len(inner_names & names - {outer}) > 1:  # an archive that holds itself again
            raise LayoutError(
                f"{outer}/ lies among the classes, but holds folders of their names",
                folder.ignoring([image for image in classes if classes[image] == outer], "To leave it out"),
                Remedy("If its images belong to those classes", {"image_pattern": "**/{label}/*"}),
            )
    nested = [image for image in classes if len(subfolders[places[image.parent].below[0]]) > 1]
    nested = [image for image in nested if places[image.parent].below[1:]]
    if 2 * len(nested) > len(classes) and len(nested) >= 2 * sum(map(len, subfolders.values())):
        outer, inner, *_ = places[nested[0].parent].below
        alone = [
            Remedy(f"To read the classes in {name}/ alone", {"image_pattern": f"**/{name}/**/{{label}}/*"})
            for name in (sorted(names) if len(names) <= 3 else ())
        ]
        raise LayoutError(
            f"the class of {nested[0]} could be the folder {outer}/, or one inside it, such as {inner}/",
            Remedy("If the outer folders are the classes", _AS_CLASSES.options),
            Remedy("If the innermost are", {"image_pattern": "**/{label}/*"}),
            *alone,
        )


def _check_names(folder: Folder, classes: dict[Path, str]) -> None:
    files = defaultdict(list)
    for image, name in classes.items():
        files[name].append(image)
    if parts := [name for name in files if is_dataset_part(name)]:
        message = f"{parts[0]}/ is named as a part of a dataset, so {format_list(list(files))} may not be classes"
        if containers := [name for name in parts if is_container(name)]:
            remedy = Remedy(f"To read {containers[0]}/ alone", {"include": containers[:1]})
        else:
            unwanted = [image for name in parts for image in files[name]]
            remedy = folder.ignoring(unwanted, f"To leave out {format_list(parts)}")
        raise LayoutError(message, remedy, _IF_CLASSES_ANYWAY)
    if held_out := [name for name in files if split_name(name) in ("validation", "test")]:
        raise LayoutError(
            f"{held_out[0]}/ is named as a split, but lies among the classes",
            folder.ignoring([image for name in held_out for image in files[name]], "To leave it out"),
            _AS_CLASSES,
        )
    if len(_find_photos(folder)) < len(folder.images) and all(map(has_digit, files)):
        raise LayoutError(
            f"the numbered folders {format_list(list(files))} hold masks, and may not be classes", _AS_CLASSES
        )


def _check_same_classes(folder: Folder, classes: dict[Path, str]) -> None:
    """Only re-identification is scored on other classes than it was trained on."""
    by_split = defaultdict(set)
    for images in group_by_folder(classes).values():
        by_split[folder.split_of(images[0])].add(classes[images[0]])
    trained = by_split.pop("train", set())
    held_out = set().union(*by_split.values())
    if len(trained) > 1 and held_out and trained.isdisjoint(held_out) and not folder.options.hold_out_classes:
        raise LayoutError(
            f"the held-out folders {format_list(sorted(held_out))} are none of the training split's, so "
            f"{format_list(sorted(trained))} may not be classes",
            Remedy(
                "If they are individuals to re-identify",
                {"target": LABELS, "hold_out_classes": True},
                defies_names=True,
            ),
            _IF_CLASSES_ANYWAY,
        )


def _find_empty_folders(folder: Folder, classes: dict[Path, str]) -> list[Path]:
    homes = {path for path, images in group_by_folder(classes).items() if path.name == classes[images[0]]}
    siblings = {entry for parent in {home.parent for home in homes} for entry in parent.iterdir()} - homes
    folders = [entry for entry in sorted(siblings) if entry.is_dir() and is_visible(entry)]
    return [entry for entry in folders if not any(map(is_image, visible_files(entry)))]


def read(folder: Folder, target: str) -> LayoutMatch | None:
    photos = _find_photos(folder)
    classes = find_class_folders(folder)
    names = sorted(set(classes.values()))
    if not names:
        return None
    if folder.options.layout is None:
        if len(names) == 1 and (is_dataset_part(names[0]) or len(photos) < len(folder.images)):
            return None  # that folder holds the photos
        _check_one_level(folder, classes, _locate(folder, photos))
        _check_names(folder, classes)
        _check_same_classes(folder, classes)
    match = LayoutMatch(f"the images lie in the folders {format_list(names)}")
    match.rows = {image: {"label": name} for image, name in classes.items()}
    match.leave_out("Masks and copies", sorted(folder.kept.difference(photos)))
    match.warnings += [f"{entry} holds no images, so it is no class." for entry in _find_empty_folders(folder, classes)]
    return match


CLASS_FOLDERS = Layout("folders", (LABELS,), read, states_labels=False)
