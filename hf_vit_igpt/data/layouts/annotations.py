"""What the formats of boxes and polygons share: giving their annotations as boxes, as masks or as labels."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ..folders.folder import Folder, once_per_folder
from ..folders.paired_files import find_masks
from ..label_maps import LabelMap
from ..labels import natural_order
from ..objects import Annotation
from ..options import BOXES, LABELS, MASKS
from ..shapes import BACKGROUND, covers_image
from .layout import Layout, LayoutMatch, Rows


def add_annotation(match: LayoutMatch, image: Path, annotation: Annotation, split: str | None = None) -> None:
    if image in match.rows:
        earlier = match.rows[image]["objects"]
        match.reject(image, f"{image} is annotated twice, in {earlier.place} and {annotation.place}")
        return
    match.rows[image] = {"objects": annotation}
    if split is not None:
        match.subsets[image] = split


def add_empty_images(match: LayoutMatch, images: list[Path], annotation_noun: str) -> None:
    """For a format that leaves out an image with no object: any of these that lies among annotated ones is such."""
    annotated_folders = {image.parent for image in match.rows}
    known = match.rows.keys() | match.accounted
    if bare := [image for image in images if image not in known and image.parent in annotated_folders]:
        match.warnings.append(
            f"Images without {annotation_noun} count as holding no object: {len(bare):,}, such as {bare[0]}"
        )
        match.rows |= {image: {"objects": Annotation(str(image), [])} for image in bare}


def add_empty_training_images(folder: Folder, match: LayoutMatch) -> None:
    """For a table with a row for each object. Outside a training folder, an image without one may be for testing."""
    images = [image for image in folder.images if folder.split_of(image) == "train" and image not in match.rows]
    add_empty_images(match, images, "a row")
    match.subsets |= dict.fromkeys(images, "train")


def find_annotated_image(folder: Folder, match: LayoutMatch, name: str, document: Path) -> Path | None:
    image = folder.find_image(name, document, find_masks(folder).files)
    if image is None:
        match.reject(None, f"{document} is about an image {name!r} that is not in {folder.root}")
    return image


def _has_background(annotations: dict[Path, Annotation], box_format: str) -> bool:
    is_relative = box_format.startswith("relative")
    return not all(covers_image(image, annotation, is_relative) for image, annotation in annotations.items())


def _as_target(folder: Folder, match: LayoutMatch, target: str) -> LayoutMatch | None:
    annotations: dict[Path, Annotation] = {image: row["objects"] for image, row in match.rows.items()}
    shapes = [shape for annotation in annotations.values() for shape in annotation.shapes]
    has_tags = any(annotation.tags for annotation in annotations.values())
    rows: Rows
    if target == MASKS:
        if not any(shape.outline for shape in shapes):
            return None
        used = sorted({shape.name for shape in shapes if shape.is_object}, key=natural_order)
        names = list(dict.fromkeys([*match.classes, *used]))
        if BACKGROUND not in match.classes and (len(names) < 2 or _has_background(annotations, match.box_format)):
            names = list(dict.fromkeys([BACKGROUND, *names]))
        label_map = LabelMap(match.why, {str(index): name for index, name in enumerate(names)}, is_sure=True)
        rows = {image: {"mask": annotation} for image, annotation in annotations.items()}
        return replace(match, rows=rows, label_map=label_map)
    match = replace(match, accounted=match.accounted | find_masks(folder).files)
    if target == BOXES:
        return None if has_tags and not shapes else match
    if not has_tags:
        return None
    if match.is_multi_label or any(len(annotation.tags) > 1 for annotation in annotations.values()):
        rows = {image: {"label": list(annotation.tags)} for image, annotation in annotations.items()}
    else:
        rows = {image: {"label": annotation.tags[0]} for image, annotation in annotations.items() if annotation.tags}
    return replace(match, rows=rows)


def annotation_layout(
    name: str, targets: tuple[str, ...], parse: Callable[[Folder], LayoutMatch | None], is_derived: bool = False
) -> Layout:
    """`parse` gives each image's `Annotation` in the column `objects`."""
    parse_once = once_per_folder(parse)

    def read(folder: Folder, target: str) -> LayoutMatch | None:
        match = parse_once(folder)
        return None if match is None else _as_target(folder, match, target)

    return Layout(name, targets, read, is_derived=is_derived)


SHAPES = (BOXES, MASKS)
SHAPES_AND_TAGS = (BOXES, MASKS, LABELS)
