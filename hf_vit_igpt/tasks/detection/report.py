"""Where a detector goes wrong: its errors by kind, its threshold, and the truth beside its worst predictions."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from datasets import Dataset
from PIL import Image

from ...data.origins import image_origins
from ...metrics.box_matching import (
    CORRECT,
    ERRORS,
    IGNORED_BOX,
    MATCHING_IOU,
    MISPLACED_IOU,
    SPURIOUS,
    THRESHOLDS,
    ImageMatch,
    f1_score,
    match_images,
    precision_and_recall,
)
from ...outputs.files import Content
from ...outputs.tables import format_csv
from ...plots.boxes import draw_match_legend, draw_matched_boxes
from ...plots.comparisons import NUM_WORST_IMAGES, Comparison, comparison_section, comparison_sheet, panel_size
from ...plots.detection_curves import plot_detection_thresholds
from ...plots.page import Report, Section, format_cell, join_reports
from ..base.image_lists import read_row_image

REPORT_FILES = ("errors.json", "thresholds.csv", "thresholds.png", "worst_images.csv", "worst_images.png")


def detection_report(
    names: Sequence[str], dataset: Dataset, predictions: np.ndarray, references: np.ndarray, threshold: float
) -> Report:
    """`predictions` and `references` are the metric's rows, (images, boxes, 6)."""
    matches = match_images(predictions, references, threshold)
    parts = [
        _report_errors(names, matches, threshold),
        _report_thresholds(match_images(predictions, references), threshold),
        _report_images(names, dataset, matches),
    ]
    return join_reports(parts)


def _count_by_class(match: ImageMatch) -> Counter[tuple[int, str]]:
    """A spurious box counts for its predicted class, and every other kind for the true class."""
    counts = Counter(zip(match.references[:, 0].astype(int).tolist(), match.true_kinds, strict=True))
    spurious_classes = match.predictions[match.predicted_kinds == SPURIOUS, 0]
    counts.update((int(label), SPURIOUS) for label in spurious_classes)
    return counts


def _count_kinds(counts: Counter[tuple[int, str]], label: int | None = None) -> dict[str, int]:
    kinds = dict.fromkeys((CORRECT, *ERRORS), 0)
    for (own_label, kind), count in counts.items():
        if kind != IGNORED_BOX and label in (None, own_label):
            kinds[kind] += count
    return kinds


def _report_errors(names: Sequence[str], matches: Sequence[ImageMatch], threshold: float) -> Report:
    counts: Counter[tuple[int, str]] = sum(map(_count_by_class, matches), Counter())
    total = _count_kinds(counts)
    by_class = {names[label]: _count_kinds(counts, label) for label in sorted({label for label, _ in counts})}
    table: list[list[Any]] = [["Class", *(kind.title() for kind in total)]]
    for name, kinds in [("All classes", total), *by_class.items()]:
        table.append([name, *map(format_cell, kinds.values())])
    lines = [
        f"At the threshold of {threshold:g}. A box is correct if it has an object's class and overlaps it by an IoU of "
        f"{MATCHING_IOU} or more, and misclassified if only its class is wrong. It is misplaced if it has the class "
        f"and an IoU from {MISPLACED_IOU} to {MATCHING_IOU}. Any other box is spurious, as is a second box on one "
        "object. An object that gets none of these is missed.",
        "A spurious box counts for its predicted class, and the others for the true class.",
    ]
    record = {"threshold": threshold, **total, "per_class": by_class}
    return Report({"errors.json": record}, [Section("Errors", lines, table=table)])


def _report_thresholds(matches: Sequence[ImageMatch], threshold: float) -> Report:
    precision, recall = precision_and_recall(matches, THRESHOLDS)
    f1 = f1_score(precision, recall)
    columns = ["threshold", "precision", "recall", "f1"]
    rows = np.column_stack([THRESHOLDS, precision, recall, f1]).round(4).tolist()
    records = [dict(zip(columns, row, strict=True)) for row in rows]
    plot = plot_detection_thresholds(THRESHOLDS, precision, recall, f1, threshold)
    line = "A lower threshold misses fewer objects, and a higher one gives fewer spurious boxes."
    files: dict[str, Content] = {"thresholds.csv": format_csv(records, columns), "thresholds.png": plot}
    return Report(files, [Section("Precision and recall by threshold", [line], plots=[plot])])


def _report_images(names: Sequence[str], dataset: Dataset, matches: Sequence[ImageMatch]) -> Report:
    kinds = [_count_kinds(_count_by_class(match)) for match in matches]
    num_errors = [sum(counts[kind] for kind in ERRORS) for counts in kinds]
    rows = [row for row in range(len(matches)) if num_errors[row]]
    rows.sort(key=lambda row: (-num_errors[row], kinds[row][CORRECT]))
    origins = image_origins(dataset, rows)
    records = [{"split": each.split, "file": each.file, **kinds[row]} for row, each in zip(rows, origins, strict=True)]
    files: dict[str, Content] = {"worst_images.csv": format_csv(records, ["split", "file", CORRECT, *ERRORS])}
    if not rows:
        return Report(files, [comparison_section([], ["Every object is found, and no box is wrong."])])

    comparisons = []
    for row, origin in zip(rows[:NUM_WORST_IMAGES], origins, strict=False):
        photo = read_row_image(dataset, row)
        photo = photo.convert("RGB").resize(panel_size(photo.size), Image.Resampling.LANCZOS)
        match = matches[row]
        remark = ", ".join(f"{count} {kind}" for kind, count in kinds[row].items() if count)
        truth = _draw_panel(photo, names, match.references, match.true_kinds, has_scores=False)
        prediction = _draw_panel(photo, names, match.predictions, match.predicted_kinds, has_scores=True)
        comparisons.append(Comparison(str(origin), remark, truth, prediction))
    legend = draw_match_legend()
    files["worst_images.png"] = comparison_sheet(comparisons, legend)
    summary = (
        f"{len(rows):,} of the {len(matches):,} images have an error, and worst_images.csv lists them all. "
        f"These {len(comparisons)} have the most. A spurious box on a real object shows that its label is missing."
    )
    return Report(files, [comparison_section(comparisons, [summary], legend)])


def _draw_panel(
    photo: Image.Image, names: Sequence[str], rows: np.ndarray, kinds: np.ndarray, has_scores: bool
) -> Image.Image:
    objects = []
    for row, kind in zip(rows, kinds, strict=True):
        box = row[1:5].clip(0, 1) * (photo.size * 2)
        drawn = {"label": names[int(row[0])], "box": box.tolist(), "kind": kind}
        objects.append(drawn | {"score": row[5]} if has_scores else drawn)
    return draw_matched_boxes(photo, objects)
