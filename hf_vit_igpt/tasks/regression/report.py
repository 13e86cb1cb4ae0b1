"""Where a regression model goes wrong: predicted against true values, and every image's error."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from datasets import Dataset

from ...data.groups import group_numbers
from ...plots.page import Report, Section, join_reports
from ...plots.regression import plot_predicted_against_true
from ..base.image_lists import report_images

_PLOT_NAME = "predicted_vs_true.png"
_TABLE_NAME = "errors.csv"
REPORT_FILES = (_PLOT_NAME, _TABLE_NAME)


def regression_report(dataset: Dataset, names: Sequence[str], predictions: np.ndarray, truth: np.ndarray) -> Report:
    """`truth` is (images, targets). `predictions` is (images, targets, 3): the value, and its interval's ends."""
    plot = plot_predicted_against_true(truth, predictions, names)
    lines = []
    if not np.isnan(predictions).any():
        lines.append("The true value of a red point lies outside its interval, as it should for about one in ten.")
    overview = Report({_PLOT_NAME: plot}, [Section("Predicted against true values", lines, plots=[plot])])
    return join_reports([overview, _report_errors(dataset, names, predictions, truth)])


def _shortest(number: np.floating) -> float:
    """The float with the fewest digits that is the same in float32, so that a true 0.1 is listed as 0.1."""
    return float(str(np.float32(number)))


def _describe(names: Sequence[str], predictions: np.ndarray, truth: np.ndarray) -> dict[str, Any]:
    """The columns of one image."""
    details: dict[str, Any] = {}
    for name, (value, low, high), true in zip(names, predictions, truth, strict=True):
        columns = {"true": true, "predicted": value, "error": value - true}
        if not np.isnan(low):
            columns |= {"low": low, "high": high}
        suffix = f" {name}" if len(names) > 1 else ""
        details |= {f"{column}{suffix}": _shortest(number) for column, number in columns.items()}
    return details


def _report_errors(dataset: Dataset, names: Sequence[str], predictions: np.ndarray, truth: np.ndarray) -> Report:
    spreads = truth.std(0)
    spreads[spreads == 0] = 1
    relative_errors = np.abs(predictions[..., 0] - truth) / spreads  # so that targets of any unit compare
    rows = np.argsort(-relative_errors.max(1), kind="stable")
    _, first_of_group = np.unique(group_numbers(dataset)[rows], return_index=True)
    shown_rows = rows[np.sort(first_of_group)]

    summary = "The images with the largest errors come first."
    if len(names) > 1:
        summary += " An error counts in relation to its target's standard deviation."
    if len(shown_rows) < len(rows):
        summary += " Of each group, only the worst image gets a thumbnail."
    details = [_describe(names, predictions[row], truth[row]) for row in rows]

    def caption(row: int) -> str:
        target = relative_errors[row].argmax()
        return f"{names[target]}: {truth[row, target]:.6g}\npredicted: {predictions[row, target, 0]:.6g}"

    return report_images(
        "The worst images",
        summary,
        dataset,
        rows.tolist(),
        details,
        table_name=_TABLE_NAME,
        shown_rows=shown_rows.tolist(),
        caption=caption,
    )
