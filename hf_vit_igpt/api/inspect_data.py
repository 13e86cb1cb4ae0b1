"""`inspect_data`: what a dataset holds, before any model is loaded."""

import logging
import os
import shlex
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from logging.handlers import BufferingHandler
from typing import Any

from datasets import DatasetDict

from ..data.classes import warn_of_untrained_classes
from ..data.duplicates import list_duplicates, warn_of_duplicates
from ..data.labels import UNLABELLED, class_names
from ..data.layouts import other_tasks
from ..data.loading import DATA_OPTIONS, Source, find_data
from ..data.mask_values import UNUSED, MaskEncoding, class_ids
from ..data.objects import object_classes, upright_size
from ..data.rows import download_if_remote, without_decoding
from ..data.sources.found import LoadedData
from ..data.statistics import collect_statistics
from ..data.summary import describe, label_counts
from ..hub.public_command import flag_words
from ..models.errors import InputError
from ..outputs.folders import OutputFolder
from ..tasks import get_task
from ..tasks.segmentation import UNLABELLED_ID, check_mask_size, find_mask_encoding
from .inspection_page import inspection_page

logger = logging.getLogger(__name__)

PAGE_NAME = "inspection.html"
_SIZES_SHOWN = 10
# The first of these columns that the data has tells its task.
_TASK_OF_COLUMN = {
    "objects": "detection",
    "mask": "segmentation",
    "degraded": "restoration",
    "is_query": "reid",
    "camera": "reid",
    "label": "classification",
    "image": "next-pixel",
}


@dataclass
class Inspection:
    """What `inspect_data` found. Printing it gives a summary, and `to_dict` all of it.

    `classes` counts images or, for detection, boxes. `duplicates` are groups of exact or near copies; `leaks` are
    those of them that cross splits, and `label_conflicts` those with different labels.
    """

    layout: str
    why: str
    task: str
    other_tasks: list[str]
    splits: dict[str, int]
    classes: dict[str, int]
    mask_values: dict[str, str] | None
    sizes: dict[str, int]
    modes: dict[str, int]
    unreadable: list[str]
    duplicates: list[dict[str, Any]]
    leaks: list[dict[str, Any]]
    label_conflicts: list[dict[str, Any]]
    warnings: list[str]
    command: str
    _splits_in_words: str = field(default="", repr=False)

    def to_dict(self) -> dict[str, Any]:
        """What `hf-vit-igpt inspect` prints."""
        return {each.name: getattr(self, each.name) for each in fields(self) if not each.name.startswith("_")}

    def _summary(self) -> list[str]:
        sizes, modes = (
            ", ".join(f"{key}: {n:,}" for key, n in list(each.items())[:4]) for each in (self.sizes, self.modes)
        )
        others = f" It also fits {' and '.join(self.other_tasks)}." * bool(self.other_tasks)
        meanings = ", ".join(f"{value} is {name}" for name, value in (self.mask_values or {}).items())
        return [
            f"Read as {self.layout}, for {self.task}, since {self.why}.{others}",
            *self._splits_in_words.split("\n"),
            *[f"In the masks, {meanings}."] * bool(meanings),
            f"Commonest sizes: {sizes}. Modes: {modes}.",
            f"{len(self.unreadable):,} files cannot be read. {len(self.duplicates):,} groups of duplicates, of which "
            f"{len(self.leaks):,} cross splits and {len(self.label_conflicts):,} have different labels.",
        ]

    def __repr__(self) -> str:
        return "\n".join([*self._summary(), *self.warnings, f"Next: {self.command}"])


@contextmanager
def _collected_warnings() -> Iterator[list[str]]:
    handler, package = BufferingHandler(1 << 30), logging.getLogger(__name__.partition(".")[0])
    found: list[str] = []
    handler.setLevel(logging.WARNING)
    package.addHandler(handler)
    try:
        yield found
    finally:
        package.removeHandler(handler)
        found += dict.fromkeys(record.getMessage() for record in handler.buffer)


def _mask_classes(splits: DatasetDict, encoding: MaskEncoding, errors: list[str]) -> Counter[int]:
    """In how many masks each class occurs."""
    counts: Counter[int] = Counter()
    for row in (row for split in splits.values() if "mask" in split.features for row in without_decoding(split)):
        try:
            ids = class_ids(download_if_remote(row["mask"]), encoding.values, UNLABELLED_ID)
            counts.update(ids.unique().tolist())
            if isinstance(row["image"], dict) and (size := upright_size(download_if_remote(row["image"]))):
                check_mask_size(row["mask"], ids, size[::-1])
        except InputError as error:
            errors.append(str(error))
    return counts


def _classes(found: LoadedData, task: str, errors: list[str]) -> tuple[dict[str, int], MaskEncoding | None]:
    if task == "segmentation":
        encoding = find_mask_encoding(found.splits, found.label_map, skips_bad=True)
        counts, values = _mask_classes(found.splits, encoding, errors), encoding.values or encoding.names
        return {name: counts[index] for index, name in enumerate(encoding.names) if values[index] != UNUSED}, encoding
    names = next(filter(None, (object_classes(split) or class_names(split) for split in found.splits.values())), [])
    counts = sum(map(label_counts, found.splits.values()), Counter())
    if counts[UNLABELLED]:
        logger.warning(f"{counts[UNLABELLED]:,} images have no label, beside others that have one.")
    if len(names) == 1 and task == "classification":
        logger.warning(f"There is only the class {names[0]!r}, and a classifier needs two.")
    if "train" in found.splits and task != "reid":
        warn_of_untrained_classes(found.splits)
    totals: Counter[str] = Counter(dict.fromkeys(names, 0))
    for index, name in enumerate(names):
        totals[name] += counts[index]
    return dict(totals), None


def inspect_data(
    data: Source, *, task: str | None = None, report_dir: str | os.PathLike | None = None, **options: Any
) -> Inspection:
    """Say how a dataset is read and what is in it: splits, classes, sizes, bad files and duplicates.

    Args:
        data: Anything that `load_images` takes.
        task: The one to read it for, where it fits several.
        report_dir: Gets `inspection.html`, a page with thumbnails.
        **options: Arguments of `load_images`.
    """
    if unknown := sorted(options.keys() - set(DATA_OPTIONS) | options.keys() & {"streaming"}):
        raise InputError(f"{unknown[0]} does not apply to inspecting data")
    if folder := report_dir and OutputFolder(report_dir):
        folder.check([PAGE_NAME])
    wanted = get_task(task).data.data_options if task else {}
    with _collected_warnings() as warnings:
        found = find_data(data, **{**wanted, "validation_fraction": 0, **options})
        splits = found.splits
        if not all(hasattr(split, "__len__") for split in splits.values()):
            raise InputError("a stream cannot be inspected; give stored data")
        columns = {name for split in splits.values() for name in split.features}
        task = (
            task
            or "restoration" * (found.layout == "pairs")
            or next(each for column, each in _TASK_OF_COLUMN.items() if column in columns)
        )
        census = collect_statistics(list(splits.values()))
        copies = list_duplicates(splits, census.duplicates)
        warn_of_duplicates(copies)
        has_bad_files = bool(census.errors)
        classes, encoding = _classes(found, task, census.errors)
        if census.errors:
            logger.warning(f"{len(census.errors):,} files cannot be used; {census.errors[0]}")
    others = other_tasks(found.folder) if found.folder else {}
    place = os.fspath(data) if isinstance(data, str | os.PathLike) else "DATA"
    flags = options | ({"skip_bad_images": True} if has_bad_files else {})
    words = [word for name, value in flags.items() if value is not None for word in flag_words(name, value)]
    inspection = Inspection(
        layout=found.layout,
        why=found.why,
        task=task,
        other_tasks=[name for name in others if name != task and (name, task) != ("classification", "reid")],
        splits={name: len(split) for name, split in splits.items()},
        classes=classes,
        mask_values=encoding and encoding.meanings(),
        sizes={f"{width}x{height}": count for (width, height), count in census.sizes.most_common(_SIZES_SHOWN)},
        modes=dict(census.modes.most_common()),
        unreadable=census.errors,
        duplicates=[each.to_dict() for each in copies],
        leaks=[each.to_dict() for each in copies if each.cross_splits],
        label_conflicts=[each.to_dict() for each in copies if each.differ_in_label],
        warnings=warnings,
        command=shlex.join(["hf-vit-igpt", "train", task, "--data", place, *words, "--output_dir", "run"]),
        _splits_in_words=describe(splits),
    )
    if folder:
        folder.add(
            {PAGE_NAME: inspection_page(place, inspection._summary(), inspection.to_dict(), splits, encoding, copies)}
        )
    return inspection
