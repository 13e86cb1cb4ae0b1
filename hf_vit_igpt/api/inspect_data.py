"""`inspect_data`: what a dataset holds, before any model is loaded."""

import os
from dataclasses import dataclass, field, fields
from typing import Any

from ..data.labels import is_multi_label
from ..data.loading import DATA_OPTIONS, Source
from ..inspection.findings import inspect_source
from ..inspection.page import PAGE_NAME, render_page
from ..inspection.text import format_train_command, summarize
from ..models.errors import InputError
from ..outputs.folders import OutputFolder
from ..ranges import checks_arguments

_SIZES_SHOWN = 10


@dataclass
class Inspection:
    """What `inspect_data` found. Printing it gives a summary, and `to_dict` all of it.

    `classes` counts images or, for detection, boxes. `duplicates` are groups of exact or near copies; `leaks` are
    those of them that cross splits, and `label_conflicts` those with different labels. `defects` names every file that
    cannot be used, and `unreadable` the images and masks among them. `error` says why training would stop, if it
    would. `command` is one that runs, or None if the files must be corrected first.
    """

    layout: str
    why: str
    task: str
    other_tasks: list[str]
    splits: dict[str, int]
    classes: dict[str, int]
    is_multi_label: bool
    mask_values: dict[str, str] | None
    sizes: dict[str, int]
    modes: dict[str, int]
    unreadable: list[str]
    defects: list[str]
    duplicates: list[dict[str, Any]]
    leaks: list[dict[str, Any]]
    label_conflicts: list[dict[str, Any]]
    warnings: list[str]
    command: str | None
    error: str | None
    summary: str = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        """What `hf-vit-igpt inspect` prints. It has the key `error` only if there is one."""
        hidden = ("summary",) if self.error else ("summary", "error")
        return {each.name: getattr(self, each.name) for each in fields(self) if each.name not in hidden}

    def __repr__(self) -> str:
        return "\n".join([*self.warnings, self.summary])


@checks_arguments
def inspect_data(
    data: Source, *, task: str | None = None, report_dir: str | os.PathLike | None = None, **options: Any
) -> Inspection:
    """Say how a dataset is read and what is in it: splits, classes, sizes, defects and duplicates.

    Args:
        data: Anything that `load_images` takes.
        task: The one to read it for, where it fits several.
        report_dir: Gets `inspection.html`, a page with thumbnails.
        **options: Arguments of `load_images`.
    """
    if unknown := [name for name in options if name not in DATA_OPTIONS or name == "streaming"]:
        raise InputError(f"{unknown[0]} does not apply to inspecting data")
    if report_dir:
        OutputFolder(report_dir).check([PAGE_NAME])
    findings = inspect_source(data, task, options)
    source = os.fspath(data) if isinstance(data, str | os.PathLike) else "DATA"
    command = format_train_command(findings, source, options)
    if report_dir:
        OutputFolder(report_dir).add({PAGE_NAME: render_page(findings, source, command)})

    splits = findings.data.splits
    sizes = findings.statistics.sizes.most_common(_SIZES_SHOWN)
    return Inspection(
        layout=findings.data.layout,
        why=findings.data.why,
        task=findings.task,
        other_tasks=findings.other_tasks,
        splits={name: len(split) for name, split in splits.items()},
        classes=findings.classes,
        is_multi_label=any(map(is_multi_label, splits.values())),
        mask_values=findings.mask_encoding.meanings() if findings.mask_encoding else None,
        sizes={f"{width}x{height}": count for (width, height), count in sizes},
        modes=dict(findings.statistics.modes.most_common()),
        unreadable=findings.unreadable,
        defects=findings.defects,
        duplicates=[group.to_dict() for group in findings.duplicates],
        leaks=[group.to_dict() for group in findings.duplicates if group.cross_splits],
        label_conflicts=[group.to_dict() for group in findings.duplicates if group.differ_in_label],
        warnings=findings.warnings,
        command=command,
        error=findings.error,
        summary=summarize(findings, command),
    )
