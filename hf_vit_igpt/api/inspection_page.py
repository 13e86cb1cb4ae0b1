"""The page of `inspect --report_dir`: thumbnails for each class, with masks and boxes drawn on."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePath
from typing import Any

import numpy as np
from datasets import Dataset, DatasetDict
from PIL import Image

from ..data.duplicates import DuplicateGroup
from ..data.labels import class_names
from ..data.mask_values import MaskEncoding, class_ids
from ..data.objects import object_classes
from ..data.rows import download_if_remote, image_names, without_decoding
from ..data.summary import label_counts
from ..models.errors import InputError
from ..models.images import read_image, to_pil
from ..plots.boxes import draw_boxes
from ..plots.masks import overlay
from ..plots.page import Section, Tile, page, thumbnail
from ..tasks.segmentation import UNLABELLED_ID

_MAX_CLASSES, _MAX_GROUPS = 100, 20
_PER_STRIP, _ANNOTATED_SIDE = 6, 264


def _image(record: Any) -> Image.Image:
    return to_pil(read_image(download_if_remote(record)))


def _drawn(dataset: Dataset, row: dict[str, Any], encoding: MaskEncoding | None) -> Image.Image:
    photo = _image(row["image"])
    shown = thumbnail(photo, _ANNOTATED_SIDE)
    if names := object_classes(dataset):
        zoom, objects = shown.width / photo.width, zip(row["objects"]["label"], row["objects"]["xyxy"], strict=True)
        return draw_boxes(shown, [{"label": names[i], "box": [zoom * x for x in box]} for i, box in objects], names)
    if encoding and "mask" in row:
        ids = class_ids(download_if_remote(row["mask"]), encoding.values, UNLABELLED_ID).numpy()
        ids = np.where((ids < 0) | (ids >= len(encoding.names)), len(encoding.names), ids).astype(np.int32)
        small = np.array(Image.fromarray(ids).resize(shown.size, Image.Resampling.NEAREST))
        return overlay(shown, small, [*encoding.names, "unlabelled"])
    if "degraded" in row:
        both = Image.new("RGB", (2 * shown.width + 4, shown.height), "white")
        both.paste(_image(row["degraded"]).resize(shown.size, Image.Resampling.NEAREST))
        both.paste(shown, (shown.width + 4, 0))
        return both
    return thumbnail(photo)


def _tiles(dataset: Dataset, rows: list[int], encoding: MaskEncoding | None = None, note: str = "") -> Iterator[Tile]:
    for row, name in zip(rows, image_names(dataset, rows), strict=True):
        with suppress(InputError):  # listed among the files that cannot be used
            yield Tile(_drawn(dataset, without_decoding(dataset)[row], encoding), PurePath(name).name + note)


def _examples(splits: DatasetDict, encoding: MaskEncoding | None) -> Iterator[tuple[str, list[Tile]]]:
    for position, (split, dataset) in enumerate(splits.items()):
        order = np.random.default_rng(0).permutation(len(dataset)).tolist()
        if position or not (names := object_classes(dataset) or class_names(dataset)):
            yield f"The {split} split", list(_tiles(dataset, order[: _PER_STRIP * (1 if position else 2)], encoding))
            continue
        by_class: dict[int, list[int]] = defaultdict(list)
        labels = [row["label"] for row in dataset["objects"][:]] if object_classes(dataset) else dataset["label"][:]
        for row in order:
            for index in set(labels[row]) if isinstance(labels[row], list) else [labels[row]]:
                by_class[index] += [row] * (len(by_class[index]) < (4 if object_classes(dataset) else _PER_STRIP))
        for index in [index for index in range(len(names)) if by_class[index]][:_MAX_CLASSES]:
            yield names[index], list(_tiles(dataset, by_class[index], encoding))


def _copies(title: str, groups: list[DuplicateGroup], splits: DatasetDict) -> Section:
    strips = []
    for group in groups[:_MAX_GROUPS]:
        tiles: list[Tile] = []
        for copy in group.images[:_PER_STRIP]:
            note = f"\n{copy.split}" + f", {copy.label}" * (copy.label is not None)
            tiles += _tiles(splits[copy.split].select_columns("image"), [copy.row], note=note)
        strips.append((f"{len(group.images):,} {'exact' if group.is_exact else 'near'} copies", tiles))
    return Section(
        title, [f"The first {_MAX_GROUPS} of {len(groups):,} groups."] * (len(groups) > _MAX_GROUPS), strips=strips
    )


def _class_table(classes: dict[str, int], splits: DatasetDict, encoding: MaskEncoding | None) -> list[list[Any]]:
    if encoding:
        return [["Class", "Masks that hold it"], *map(list, classes.items())]
    names = next(filter(None, (object_classes(split) or class_names(split) for split in splits.values())), [])
    counts = list(map(label_counts, splits.values()))
    rows = [[name, *(f"{each[index]:,}" for each in counts)] for index, name in enumerate(names)]
    return [["Class", *splits], *rows] if rows else []


def inspection_page(
    name: str,
    summary: list[str],
    facts: dict[str, Any],
    splits: DatasetDict,
    encoding: MaskEncoding | None,
    copies: list[DuplicateGroup],
) -> str:
    leaks = [each for each in copies if each.cross_splits]
    conflicts = [each for each in copies if each.differ_in_label and not each.cross_splits]
    rest = [each for each in copies if not (each.cross_splits or each.differ_in_label)]
    sections = [
        Section("Summary", summary, facts["command"]),
        Section("Warnings", facts["warnings"]),
        Section("Files that cannot be used", facts["unreadable"][:200]),
        Section("Classes", table=_class_table(facts["classes"], splits, encoding)),
        _copies("Duplicates that cross splits", leaks, splits),
        _copies("Duplicates with different labels", conflicts, splits),
        Section("Examples", strips=list(_examples(splits, encoding))),
        _copies("Other duplicates", rest, splits),
    ]
    return page(f"What is in {PurePath(name).name or name}", sections)
