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
from ..data.mask_encoding import MaskEncoding
from ..data.masks import read_class_ids
from ..data.objects import object_classes
from ..data.rows import download_if_remote, without_decoding
from ..data.summary import label_counts
from ..metrics.segmentation import find_background
from ..models.errors import InputError
from ..models.images import read_image, to_pil
from ..plots.boxes import draw_boxes
from ..plots.masks import draw_overlay
from ..plots.page import Section, Tile, render_html, thumbnail
from .findings import Findings
from .text import describe_findings

PAGE_NAME = "inspection.html"
_MAX_CLASSES, _MAX_GROUPS, _MAX_DEFECTS = 100, 20, 1000
_PER_STRIP, _BOXED_PER_STRIP = 6, 4
_ANNOTATED_SIDE = 264


def _load(record: Any) -> Image.Image:
    return to_pil(read_image(download_if_remote(record)))


class _TileDrawer:
    """Draws the rows of one split."""

    def __init__(self, dataset: Dataset, encoding: MaskEncoding | None = None) -> None:
        self.rows = without_decoding(dataset.remove_columns("label") if "label" in dataset.features else dataset)
        self.object_classes = object_classes(dataset)
        self.encoding = encoding

    def _draw(self, row: dict[str, Any]) -> Image.Image:
        photo = _load(row["image"])
        shown = thumbnail(photo, _ANNOTATED_SIDE)
        if names := self.object_classes:
            zoom = shown.width / photo.width
            objects = zip(row["objects"]["label"], row["objects"]["xyxy"], strict=True)
            boxes = [{"label": names[index], "box": [zoom * side for side in box]} for index, box in objects]
            return draw_boxes(shown, boxes, names)
        if self.encoding and "mask" in row:
            num_classes = len(self.encoding.names)
            ids = read_class_ids(download_if_remote(row["mask"]), self.encoding.values, num_classes).numpy()
            small = Image.fromarray(ids.clip(max=num_classes).astype(np.int32)).resize(
                shown.size, Image.Resampling.NEAREST
            )
            names = [*self.encoding.names, "unlabelled"]
            return draw_overlay(read_image(shown), np.array(small), names, find_background(names))
        if "degraded" in row:
            both = Image.new("RGB", (2 * shown.width + 4, shown.height), "white")
            both.paste(_load(row["degraded"]).resize(shown.size, Image.Resampling.NEAREST))
            both.paste(shown, (shown.width + 4, 0))
            return both
        return thumbnail(photo)

    def draw(self, indices: list[int], note: str = "") -> list[Tile]:
        tiles = []
        for index in indices:
            row = self.rows[index]
            path = row["image"].get("path") if isinstance(row["image"], dict) else None
            with suppress(InputError):  # it is listed among the defects
                tiles.append(Tile(self._draw(row), PurePath(path or f"row {index}").name + note))
        return tiles


def _draw_examples(splits: DatasetDict, encoding: MaskEncoding | None) -> Iterator[tuple[str, list[Tile]]]:
    """A strip for each class of the first split, and one for each other split."""
    for position, (split, dataset) in enumerate(splits.items()):
        drawer = _TileDrawer(dataset, encoding)
        order = np.random.default_rng(0).permutation(len(dataset)).tolist()
        names = drawer.object_classes or class_names(dataset)
        if position > 0 or not names:
            yield f"The {split} split", drawer.draw(order[: _PER_STRIP if position > 0 else 2 * _PER_STRIP])
            continue
        labels = [cell["label"] for cell in dataset["objects"][:]] if drawer.object_classes else dataset["label"][:]
        rows_of_class = defaultdict(list)
        for row in order:
            own = labels[row] if isinstance(labels[row], list) else [labels[row]]
            for index in set(own):
                rows_of_class[index].append(row)
        count = _BOXED_PER_STRIP if drawer.object_classes else _PER_STRIP
        for index in [index for index in range(len(names)) if index in rows_of_class][:_MAX_CLASSES]:
            yield names[index], drawer.draw(rows_of_class[index][:count])


def _show_duplicates(title: str, groups: list[DuplicateGroup], splits: DatasetDict) -> Section:
    drawers = {name: _TileDrawer(split.select_columns("image")) for name, split in splits.items() if groups}
    strips = []
    for group in groups[:_MAX_GROUPS]:
        tiles = []
        for copy in group.images[:_PER_STRIP]:
            note = copy.split if copy.label is None else f"{copy.split}, {copy.label}"
            tiles += drawers[copy.split].draw([copy.row], f"\n{note}")
        strips.append((f"{len(group.images):,} {'exact' if group.is_exact else 'near'} copies", tiles))
    lines = [f"The first {_MAX_GROUPS} of {len(groups):,} groups."] if len(groups) > _MAX_GROUPS else []
    return Section(title, lines, strips=strips)


def _tabulate_classes(findings: Findings) -> list[list[Any]]:
    if findings.mask_encoding:
        return [["Class", "Masks that hold it"], *map(list, findings.classes.items())]
    splits = findings.data.splits
    names = next(filter(None, (object_classes(split) or class_names(split) for split in splits.values())), [])
    counts = [label_counts(split) for split in splits.values()]
    rows = [[name, *(f"{each[index]:,}" for each in counts)] for index, name in enumerate(names)]
    return [["Class", *splits], *rows] if rows else []


def render_page(findings: Findings, source: str, command: str | None) -> str:
    splits = findings.data.splits
    leaks = [group for group in findings.duplicates if group.cross_splits]
    within_splits = [group for group in findings.duplicates if not group.cross_splits]
    conflicts = [group for group in within_splits if group.differ_in_label]
    others = [group for group in within_splits if not group.differ_in_label]
    sections = [
        Section("Summary", describe_findings(findings), command or ""),
        Section("Why training would stop", [findings.refusal] if findings.refusal else []),
        Section("Defects", findings.defects[:_MAX_DEFECTS]),
        Section("Warnings", findings.warnings),
        Section("Classes", table=_tabulate_classes(findings)),
        _show_duplicates("Duplicates that cross splits", leaks, splits),
        _show_duplicates("Duplicates with different labels", conflicts, splits),
        Section("Examples", strips=list(_draw_examples(splits, findings.mask_encoding))),
        _show_duplicates("Other duplicates", others, splits),
    ]
    return render_html(f"What is in {PurePath(source).name or source}", sections)
