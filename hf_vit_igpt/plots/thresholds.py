"""A classifier's reliability diagram, and each class's precision and recall by threshold."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image

from .figure import new_figure, render, styled
from .text import shorten

_COLUMNS = 4


@styled
def plot_reliability(counts: np.ndarray, confidences: np.ndarray, accuracies: np.ndarray) -> Image.Image:
    """Each argument has one value for each bin of scores."""
    figure = new_figure(4.2, 4)
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], color="lightgray", zorder=0)
    axes.scatter(confidences, accuracies, 15 + 400 * counts / counts.sum(), clip_on=False)
    for count, x, y in zip(counts, confidences, accuracies, strict=True):
        axes.annotate(str(count), (x, y), (-8, 7), textcoords="offset points", ha="right", fontsize=8)
    axes.set(xlim=(0, 1.02), ylim=(0, 1.05), xlabel="score", ylabel="fraction that is right")
    axes.set_title("Reliability, with the count in each bin", pad=12)
    return render(figure)


@styled
def plot_thresholds(
    scores: np.ndarray, truth: np.ndarray, names: Sequence[str], chosen: np.ndarray | None, shows_all: bool
) -> Image.Image:
    """`scores` and `truth` are (images, classes). They have only the weakest classes, unless `shows_all`.

    `chosen` has the threshold that a multi-label model uses for each.
    """
    thresholds = np.linspace(0, 1, 101)
    num_rows = max(1, math.ceil(len(names) / _COLUMNS))
    num_columns = max(1, min(_COLUMNS, len(names)))
    figure = new_figure(2.4 * num_columns, 1.7 * num_rows + 0.5)
    cells = figure.subplots(num_rows, num_columns, squeeze=False, sharey=True).ravel()
    for axes in cells[len(names) :]:
        axes.set_axis_off()
    for index, axes in enumerate(cells[: len(names)]):
        is_predicted = scores[:, index] >= thresholds[:, None]  # (thresholds, images)
        true_positives = (is_predicted & truth[:, index]).sum(1)
        num_predicted = is_predicted.sum(1)
        has_precision = num_predicted > 0
        precision = true_positives[has_precision] / num_predicted[has_precision]
        axes.plot(thresholds[has_precision], precision, label="precision")
        axes.plot(thresholds, true_positives / truth[:, index].sum(), label="recall")
        if chosen is not None:
            axes.axvline(chosen[index], color="gray", ls=":", lw=1, label="in use")
        axes.set(xlim=(0, 1), ylim=(0, 1.05), xticks=(0, 0.5, 1), yticks=(0, 0.5, 1), title=shorten(names[index], 24))
    if names:
        cells[0].legend(frameon=False)
    label = "threshold"
    if not shows_all:
        label += f", for the {len(names)} weakest classes"
    figure.supxlabel(label, fontsize=9)
    return render(figure)
