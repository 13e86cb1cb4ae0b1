"""Reading a dataset as training would, and noting everything that training would stop at."""

import logging
import os
import shlex
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

from datasets import DatasetDict, IterableDataset

from ..data.anomalies import ANOMALY_NOTE, is_good_name
from ..data.duplicates import DuplicateGroup, list_duplicates, warn_of_duplicates
from ..data.folders.choice import ANNOTATED_TARGETS, find_readings
from ..data.folders.folder import Folder
from ..data.labels import REGRESSION_NOTE, UNLABELLED, class_names
from ..data.loading import Source, find_data
from ..data.mask_encoding import MaskEncoding, check_masks
from ..data.masks import UNUSED
from ..data.object_columns import lacks_box_format
from ..data.objects import object_classes
from ..data.options import (
    ANOMALIES,
    BOXES,
    COLUMN_OF_TARGET,
    IMAGES,
    LABELS,
    MASKS,
    PAIRS,
    TASK_OF_TARGET,
    VALUES,
    ReadOptions,
)
from ..data.sources.found import LoadedData
from ..data.summary import label_counts
from ..models.errors import InputError
from ..tasks import get_task
from .statistics import DatasetStatistics, collect_statistics

logger = logging.getLogger(__name__)


@dataclass
class Findings:
    data: LoadedData
    task: str
    statistics: DatasetStatistics
    duplicates: list[DuplicateGroup]
    other_tasks: list[str] = field(default_factory=list)
    classes: dict[str, int] = field(default_factory=dict)
    mask_encoding: MaskEncoding | None = None
    unreadable: list[str] = field(default_factory=list)  # images and masks
    refusal: str | None = None  # why the task cannot be trained, even without the defective files
    runnable_task: str | None = None  # the task, or else one that can be trained in its place
    warnings: list[str] = field(default_factory=list)

    @property
    def defects(self) -> list[str]:
        """What `skip_bad_images` would leave out."""
        return [*self.data.defects, *self.unreadable]

    @property
    def error(self) -> str | None:
        if self.refusal is None and self.defects:
            return f"training would stop at the defects, of which there are {len(self.defects):,}: {self.defects[0]}"
        return self.refusal


@contextmanager
def _collect_warnings() -> Iterator[list[str]]:
    handler = BufferingHandler(capacity=1 << 30)
    handler.setLevel(logging.WARNING)
    package_logger = logging.getLogger(__name__.partition(".")[0])
    package_logger.addHandler(handler)
    warnings: list[str] = []
    try:
        yield warnings
    finally:
        package_logger.removeHandler(handler)
        warnings += dict.fromkeys(record.getMessage() for record in handler.buffer)


def _infer_task(splits: DatasetDict) -> str:
    columns = {name for split in splits.values() for name in split.features}
    target = next(target for target, column in COLUMN_OF_TARGET.items() if column in columns)
    has_identities = target == LABELS and not columns.isdisjoint(("is_query", "camera"))
    return str(ReadOptions(target=target, hold_out_classes=has_identities).task)


def _find_other_tasks(folder: Folder, target: str) -> list[str]:
    if target == PAIRS and folder.options.mask_pattern:
        return []  # the templates leave no other reading
    if folder.options.target is not None:
        folder = Folder(folder.root, folder.files, replace(folder.options, target=None))
    readings, _ = find_readings(folder, (*ANNOTATED_TARGETS, VALUES))
    targets = [each.target for each in readings if not each.has_one_class]
    return [TASK_OF_TARGET[each] for each in targets if each != target]


def _count_classes(splits: DatasetDict) -> dict[str, int]:
    names = next(filter(None, (object_classes(split) or class_names(split) for split in splits.values())), [])
    counts = sum(map(label_counts, splits.values()), Counter())
    totals = dict.fromkeys(names, 0)
    for index, name in enumerate(names):
        totals[name] += counts[index]
    return totals


def _check_masks(findings: Findings) -> None:
    check = check_masks(findings.data.splits, findings.data.label_map)
    findings.unreadable += check.defects.values()
    findings.mask_encoding = check.encoding
    if check.encoding is None or not check.class_counts:
        findings.refusal = check.encoding_error or f"no mask can be used: {next(iter(check.defects.values()))}"
        label_map = findings.data.label_map
        if label_map and os.path.isfile(label_map.place):
            flag = shlex.join(["--exclude", Path(label_map.place).name])
            findings.refusal += f". To go by the masks' own values and not by {label_map.place}, pass {flag}"
        return
    values = check.encoding.values or check.encoding.names
    names = enumerate(check.encoding.names)
    findings.classes = {name: check.class_counts[index] for index, name in names if values[index] != UNUSED}


def _check_task(findings: Findings, target: str) -> None:
    """Makes the checks that the task makes before it trains."""
    splits = findings.data.splits
    trained = splits if "train" in splits else DatasetDict(train=next(iter(splits.values())))
    if target == MASKS and "mask" in trained["train"].features:
        _check_masks(findings)  # the task's own check would read every mask again, and stop at the first defect
        return
    findings.classes = _count_classes(splits)
    try:
        get_task(findings.task).data.config_for(trained, findings.data.label_map, {}, None)
        if target == LABELS and (count := sum(label_counts(split)[UNLABELLED] for split in splits.values())):
            raise InputError(f"{count:,} images have no label, beside others that have one")
    except InputError as error:
        findings.refusal = str(error)


def inspect_source(data: Source, task: str | None, options: dict[str, Any]) -> Findings:
    """Without a task, labels that are a quantity are inspected for regression, and good images for anomalies."""
    regression = TASK_OF_TARGET[VALUES]
    try:
        findings = _inspect(data, task, options)
    except InputError as error:
        if task is not None or REGRESSION_NOTE not in str(error):
            raise
        return _inspect(data, regression, options)
    if task is None and findings.runnable_task not in (None, findings.task):
        return _inspect(data, findings.runnable_task, options)
    return findings


def _inspect(data: Source, task: str | None, options: dict[str, Any]) -> Findings:
    with _collect_warnings() as warnings:
        wanted = get_task(task).data.data_options if task else {}
        arguments: dict[str, Any] = wanted | {"validation_fraction": 0} | options
        found = find_data(data, lists_defects=True, **arguments)
        splits = found.splits
        if task is None and lacks_box_format(splits):  # that task's refusal lists the formats that fit
            return _inspect(data, TASK_OF_TARGET[BOXES], options)
        if any(isinstance(split, IterableDataset) for split in splits.values()):
            raise InputError("a stream cannot be inspected; give stored data")
        statistics = collect_statistics(list(splits.values()))
        duplicates = list_duplicates(splits, statistics.duplicates)
        warn_of_duplicates(duplicates)
        findings = Findings(found, task or _infer_task(splits), statistics, duplicates, warnings=warnings)
        findings.unreadable += statistics.errors
        target = get_task(findings.task).data.data_options["target"]
        _check_task(findings, target)
        if findings.refusal is None:
            findings.runnable_task = findings.task
        elif REGRESSION_NOTE in findings.refusal:
            findings.runnable_task = TASK_OF_TARGET[VALUES]
        elif ANOMALY_NOTE in findings.refusal and any(map(is_good_name, findings.classes)):
            findings.runnable_task = TASK_OF_TARGET[ANOMALIES]
        elif target == LABELS:
            findings.runnable_task = TASK_OF_TARGET[IMAGES]
            if task is None:  # nobody asked for a classifier, so that there can be none is no error
                logger.warning(f"The data does not fit {findings.task}: {findings.refusal}.")
                findings.task = findings.runnable_task
                findings.refusal = None
        if "train" not in splits:
            logger.warning(f"The data has no train split, only {', '.join(splits)}, which `evaluate` can score.")
    if found.folder is not None:
        findings.other_tasks = _find_other_tasks(found.folder, target)
    return findings
