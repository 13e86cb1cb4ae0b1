"""The report of a run or of an evaluation, as one page."""

from collections.abc import Mapping, Sequence
from typing import Any

from PIL import Image

from ...models.base_config import VisionConfig
from ...plots.page import Section, format_cell, render_html
from .leaks import describe_leaks, flatten_scores
from .task import Task

_NOT_IN_TABLE = ("remark", "folds")


def render_report_page(
    task: Task,
    config: VisionConfig,
    title: str,
    scores: Mapping[str, Mapping[str, Any]],
    plots: Mapping[str, Image.Image],
    sections: Sequence[Section],
) -> str:
    """`scores` are by split."""
    notes = []
    for split, split_scores in scores.items():
        notes.append(describe_leaks(split, split_scores, task.main_metric_for(config)))
        notes.append(task.inference.score_warning(split, split_scores))
        notes.append(split_scores.get("remark"))
    distinct_notes = [note for note in dict.fromkeys(notes) if note]

    score_section = Section("Scores", distinct_notes, table=_score_table(flatten_scores(scores)))
    plot_sections = [Section(name.title(), plots=[plot]) for name, plot in plots.items()]
    return render_html(title, [score_section, *plot_sections, *sections])


def _score_table(scores: Mapping[str, Mapping[str, Any]]) -> list[list[str]]:
    if not scores:
        return []
    names = dict.fromkeys(name for split_scores in scores.values() for name in split_scores)
    table = [["", *scores]]
    for name in names:
        if name not in _NOT_IN_TABLE:
            table.append([name, *(_format_cell(split_scores.get(name)) for split_scores in scores.values())])
    return table


def _format_cell(value: Any) -> str:
    if isinstance(value, list):  # an interval
        return " to ".join(map(format_cell, value))
    return format_cell(value)
