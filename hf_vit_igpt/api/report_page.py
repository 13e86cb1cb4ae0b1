"""A run's or an evaluation's report as one page, and the list of likely label errors."""

from pathlib import PurePath
from typing import Any

from PIL import Image

from ..data.rows import download_if_remote, image_names, without_decoding
from ..metrics.label_issues import rank_label_issues
from ..models.images import read_image, to_pil
from ..outputs.ownership import LABEL_ISSUES_NAME
from ..plots.page import Report, Section, Tile, page, thumbnail
from .study import Study

_LISTED_FRACTION, _MAX_LISTED, _MAX_SHOWN = 0.2, 1000, 18
_WIDE_INTERVAL, _TOO_WRONG = 0.2, 0.35


def too_few(split: str, scores: dict[str, Any]) -> str | None:
    low, high = scores.get("accuracy_interval", (0, 0))
    if high - low <= _WIDE_INTERVAL:
        return None
    advice = "Give more images, or cross-validate with --folds 5." if split == "validation" else "Give more images."
    name = split.replace("_", "-")
    return f"The {name} set is too small to mean much: its accuracy may be from {low:.2f} to {high:.2f}. {advice}"


def label_issues(study: Study | None, names: list[str]) -> Report:
    if study is None or (fit := study.cross_fit) is None or study.features.labels.ndim == 2:
        return Report({}, [])
    ranked = rank_label_issues(fit.logits, study.features.labels[fit.rows])
    count = max(round(_LISTED_FRACTION * len(ranked)), sum(each.is_likely for each in ranked))
    listed = ranked[: min(count, _MAX_LISTED)]
    rows = [int(fit.rows[each.row]) for each in listed]
    issues: list[dict[str, Any]] = [
        {
            "path": path,
            "label": names[each.given],
            "suggested": names[each.suggested],
            "margin": each.margin,
            "likely": each.is_likely,
        }
        for path, each in zip(image_names(study.images, rows), listed, strict=True)
    ]
    images = without_decoding(study.images)
    tiles: list[Tile] = []
    table: list[list[Any]] = [["File", "Labelled", "Suggested", "Margin", "Likely"]]
    for row, issue in zip(rows, issues, strict=True):
        name = "/".join(PurePath(issue["path"]).parts[-2:])
        table.append([name, issue["label"], issue["suggested"], f"{issue['margin']:.2f}", "yes" * issue["likely"]])
        if issue["likely"] and len(tiles) < _MAX_SHOWN:
            image = thumbnail(to_pil(read_image(download_if_remote(images[row]["image"]))))
            tiles.append(Tile(image, f"{name}\nlabelled: {issue['label']}\nsuggested: {issue['suggested']}"))
    line = (
        f"{sum(each.is_likely for each in ranked):,} of {len(ranked):,} labels look wrong to a linear classifier that "
        "saw neither the image nor its group. Hard images look the same to it, so check each before you change it."
    )
    wrong = sum(each.margin < 0 for each in ranked) / len(ranked)
    line += f" It gets {wrong:.0%} of them wrong, so on this data the list says little." * (wrong > _TOO_WRONG)
    sections = [
        Section("Likely label errors", [line], strips=[("", tiles)]),
        Section("The most suspect labels", table=table),
    ]
    return Report({LABEL_ISSUES_NAME: issues}, sections)


def _cell(value: Any) -> str:
    if isinstance(value, list):
        return " to ".join(map(_cell, value))
    return f"{value:.3f}" if isinstance(value, float) else "" if value is None else f"{value:,}"


def report_page(
    title: str, scores: dict[str, dict[str, Any]], plots: dict[str, Image.Image], sections: list[Section]
) -> str:
    """`scores` are by split. `sections` are about the last."""
    names = dict.fromkeys(name for each in scores.values() for name in each if name not in ("remark", "folds"))
    table = [["", *scores], *([name, *(_cell(each.get(name)) for each in scores.values())] for name in names)]
    notes = [note for split, each in scores.items() for note in (too_few(split, each), each.get("remark")) if note]
    notes += (
        [f"What follows the curves is about the {list(scores)[-1]} split."] if plots and sections and scores else []
    )
    first = Section("Scores", list(dict.fromkeys(notes)), table=table if scores else ())
    return page(title, [first, *(Section(name.title(), plots=[plot]) for name, plot in plots.items()), *sections])
