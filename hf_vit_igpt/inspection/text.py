"""The findings in words, and the command to train with."""

import shlex
from typing import Any

from ..data.options import format_flags
from ..data.summary import describe
from .findings import Findings

_KINDS_SHOWN = 4  # of sizes and of modes
_DEFECTS_SHOWN = 20


def format_train_command(findings: Findings, source: str, options: dict[str, Any]) -> str | None:
    if findings.runnable_task is None:
        return None
    flags = dict(options)
    if findings.defects:
        flags["skip_bad_images"] = True
    if "train" not in findings.data.splits:
        flags["train_split"] = next(iter(findings.data.splits))
    words = ["train", findings.runnable_task, "--data", source, *format_flags(flags), "--output_dir", "run"]
    return shlex.join(["hf-vit-igpt", *words])


def describe_findings(findings: Findings) -> list[str]:
    data = findings.data
    lines = [f"Read as {data.layout}, for {findings.task}, since {data.why}."]
    if findings.other_tasks:
        lines[0] += f" It also fits {' and '.join(findings.other_tasks)}."
    lines += describe(data.splits).split("\n")
    if findings.mask_encoding and (meanings := findings.mask_encoding.meanings()):
        lines.append(f"In the masks, {', '.join(f'{value} is {name}' for name, value in meanings.items())}.")
    sizes = [
        f"{width}x{height}: {count:,}" for (width, height), count in findings.statistics.sizes.most_common(_KINDS_SHOWN)
    ]
    modes = [f"{mode}: {count:,}" for mode, count in findings.statistics.modes.most_common(_KINDS_SHOWN)]
    lines.append(f"Commonest sizes: {', '.join(sizes)}. Modes: {', '.join(modes)}.")
    num_leaks = sum(group.cross_splits for group in findings.duplicates)
    num_conflicts = sum(group.differ_in_label for group in findings.duplicates)
    lines.append(
        f"Defects: {len(findings.defects):,}. Groups of duplicates: {len(findings.duplicates):,}, of which "
        f"{num_leaks:,} cross splits and {num_conflicts:,} have different labels."
    )
    return lines


def summarize(findings: Findings, command: str | None) -> str:
    lines = [*describe_findings(findings), *(f"- {defect}" for defect in findings.defects[:_DEFECTS_SHOWN])]
    if len(findings.defects) > _DEFECTS_SHOWN:
        lines.append(f"- and {len(findings.defects) - _DEFECTS_SHOWN:,} more, which `defects` lists")
    if command:
        lines.append(f"Next: {command}")
    return "\n".join(lines)
