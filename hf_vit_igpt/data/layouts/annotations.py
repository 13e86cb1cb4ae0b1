"""What the formats of boxes and polygons share: their splits, and giving their shapes as boxes or as masks."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from ...models.errors import InputError
from ..evidence.folder import Folder, once
from ..evidence.split_lists import split_lists, yaml_splits
from ..evidence.tables import SPLIT_OF_ROLE, lists_in
from ..label_maps import LabelMap
from ..labels import natural_order
from ..objects import Annotation
from ..shapes import painted
from .layout import BOXES, LABELS, MASKS, Fit, Layout, Reading, Rows, warn_of_left_out


class Entry(NamedTuple):
    image: Path
    annotation: Annotation
    split: str | None = None  # where the annotation file names one
    tags: Sequence[str] = ()  # labels of the whole image


class Annotations(NamedTuple):
    entries: list[Entry]
    box_format: str = "xyxy"
    classes: Sequence[str] = ()


def _by_split(folder: Folder, entries: list[Entry]) -> dict[str, dict[Path, Entry]]:
    listed = yaml_splits(folder)
    if not listed and not all(entry.split for entry in entries):
        listed, lists = split_lists(folder, lists_in(folder), {entry.image for entry in entries})
        for table in lists:
            table.check_complete(folder.options.skip_bad_images)
    # Beside a training split, images of no known split may well be held-out ones.
    known = {*listed.values(), *(entry.split or folder.split_of(entry.image) for entry in entries)}
    unnamed = None if known & {"train", "trainval"} else "train"
    found: dict[str, dict[Path, Entry]] = defaultdict(dict)
    places: dict[Path, str] = {}
    for entry in entries:
        image, place = entry.image, entry.annotation.place
        if image in places:
            raise InputError(f"{image} is annotated twice, in {places[image]} and {place}")
        places[image] = place
        if (role := listed.get(image) or entry.split or folder.split_of(image) or unnamed) and image in folder.kept:
            found[SPLIT_OF_ROLE.get(role, role)][image] = entry
    warn_of_left_out("Images with no annotation or split", sorted(folder.kept.difference(*found.values())))
    return found


def _as_masks(annotations: Annotations, splits: dict[str, dict[Path, Entry]]) -> Reading:
    used = {name for entry in annotations.entries for name in entry.annotation.names}
    names = dict.fromkeys(["background", *annotations.classes, *sorted(used, key=natural_order)])
    ids = {name: index for index, name in enumerate(names)}
    is_relative = annotations.box_format.startswith("relative")
    rows: dict[str, Rows] = {
        split: {image: {"mask": painted(image, entry.annotation, ids, is_relative)} for image, entry in entries.items()}
        for split, entries in splits.items()
    }
    place = annotations.entries[0].annotation.place.split(", image ")[0]
    return Reading(rows, LabelMap(place, {str(index): name for name, index in ids.items()}, is_sure=True))


def annotation_layout(name: str, parse: Callable[[Folder], Annotations | None]) -> Layout:
    """`parse` gives None for a folder that is not in its format."""
    parsed = once(parse)

    def fit(folder: Folder) -> Fit | None:
        if not (found := parsed(folder)) or not (entries := found.entries):
            return None
        targets = [LABELS] * any(entry.tags for entry in entries)
        targets += [BOXES] * (any(entry.annotation.names for entry in entries) or not targets)
        targets += [MASKS] * any(any(entry.annotation.outlines) for entry in entries)
        place = entries[0].annotation.place.split(", image ")[0].removeprefix(f"{folder.root}/")
        return Fit(f"{len(entries):,} images are annotated, as in {place}", tuple(targets))

    def read(folder: Folder, target: str) -> Reading:
        found = parsed(folder)
        assert found is not None
        splits = _by_split(folder, found.entries)
        if target == MASKS:
            return _as_masks(found, splits)
        several = any(entry.tags[1:] for entry in found.entries)

        def columns(entry: Entry) -> dict:
            if target == BOXES:
                return {"objects": entry.annotation}
            return {"label": list(entry.tags) if several else next(iter(entry.tags), None)}

        rows = {split: {image: columns(entry) for image, entry in entries.items()} for split, entries in splits.items()}
        return Reading(rows, None, found.box_format if target == BOXES else None, found.classes)

    return Layout(name, fit, read)


def drawn(place: str, shapes: Sequence[tuple[str, Sequence[float], object]], size: tuple[float, float]) -> Annotation:
    """From each shape's class, box and outline."""
    names, boxes, outlines = ([shape[part] for shape in shapes] for part in range(3))
    return Annotation(place, boxes, names, [False] * len(shapes), size, outlines)  # type: ignore[arg-type]
