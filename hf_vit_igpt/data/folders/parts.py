"""Stopping a reading that would merge folders which may be splits, folds or datasets of their own."""

import os
from collections import defaultdict
from itertools import combinations
from pathlib import Path

from ..labels import format_list
from ..layouts.layout import Rows
from .folder import Folder, LayoutError, Remedy, group_by_folder
from .names import has_digit

_MAX_SPLITS = 3


def _find_training_roots(folder: Folder, images: Rows) -> list[Path]:
    """The folders that have a training folder of their own, as each of several folds does."""
    paths = {path for parent in group_by_folder(images) for path in (parent, *parent.parents)}
    roots = {path.parent for path in paths if folder.split_folders.get(folder.parts(path)) == "train"}
    return sorted(root for root in roots if roots.isdisjoint(root.parents))


def _find_unnamed_splits(rows: Rows) -> list[Path]:
    """Two or three folders side by side, unless they are numbered or each is about a class of its own."""
    root = Path(os.path.commonpath(list(group_by_folder(rows))))
    examples = {image.parts[len(root.parts)]: image for image in rows}
    is_flat = any(image.parent == root for image in examples.values())
    if is_flat or len(examples) > _MAX_SPLITS or all(map(has_digit, examples)):
        return []
    classes: dict[str, set[str]] = defaultdict(set)
    for image, row in rows.items():
        shapes = [shape for cell in row.values() for shape in getattr(cell, "shapes", ())]
        classes[image.parts[len(root.parts)]].update(shape.name for shape in shapes)
    have_own_classes = all(one and one.isdisjoint(other) for one, other in combinations(classes.values(), 2))
    name_their_files = all(name.lower() in image.stem.lower() for name, image in examples.items())
    return [] if have_own_classes or name_their_files else [root / name for name in sorted(examples)]


def check_one_dataset(folder: Folder, splits: dict[str, Rows], layout_name: str) -> None:
    if "train" not in splits:
        return
    parts = _find_training_roots(folder, splits["train"])
    doubt = "may be folds, or datasets of their own"
    if not parts and len(splits) == 1:
        parts = _find_unnamed_splits(splits["train"])
        doubt = "may be splits, though their names are not known as such"
    if len(parts) > 1:
        raise LayoutError(
            f"in {folder.root}, the folders {format_list([folder.relative(part) for part in parts])} {doubt}",
            Remedy("To read them as one", {"layout": layout_name}),
            *(folder.keeping(part, f"To read {folder.relative(part)}/ alone") for part in parts[:_MAX_SPLITS]),
        )
