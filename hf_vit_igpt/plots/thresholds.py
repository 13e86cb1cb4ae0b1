"""What a classifier's scores mean: its reliability, and each class's precision and recall by threshold."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image

from .figure import new_figure, rendered, styled
from .text import shorten

_CLASSES_SHOWN, _COLUMNS = 12, 4


@styled
def plot_reliability(counts: np.ndarray, said: np.ndarray, right: np.ndarray) -> Image.Image:
    figure = new_figure(4.2, 4)
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], color="lightgray", zorder=0)
    axes.scatter(said, right, 15 + 400 * counts / counts.sum(), clip_on=False)
    for count, x, y in zip(counts, said, right, strict=True):
        axes.annotate(str(count), (x, y), (-8, 7), textcoords="offset points", ha="right", fontsize=8)
    axes.set(xlim=(0, 1.02), ylim=(0, 1.05), xlabel="score", ylabel="fraction that is right")
    axes.set_title("Reliability, with the count in each bin", pad=12)
    return rendered(figure)


@styled
def plot_thresholds(scores: np.ndarray, truth: np.ndarray, names: Sequence[str], order: Sequence[int]) -> Image.Image:
    """`scores` and `truth` are (images, classes). The first few classes of `order` are shown."""
    shown, thresholds = order[:_CLASSES_SHOWN], np.linspace(0, 1, 101)
    num_rows, num_columns = max(1, math.ceil(len(shown) / _COLUMNS)), max(1, min(_COLUMNS, len(shown)))
    figure = new_figure(2.4 * num_columns, 1.7 * num_rows + 0.5)
    cells = figure.subplots(num_rows, num_columns, squeeze=False, sharey=True).ravel()
    for axes in cells[len(shown) :]:
        axes.set_axis_off()
    for axes, index in zip(cells, shown, strict=False):
        chosen = scores[:, index] >= thresholds[:, None]  # (thresholds, images)
        hits, claimed = (chosen & truth[:, index]).sum(1), chosen.sum(1)
        axes.plot(thresholds[claimed > 0], hits[claimed > 0] / claimed[claimed > 0], label="precision")
        axes.plot(thresholds, hits / truth[:, index].sum(), label="recall")
        axes.set(xlim=(0, 1), ylim=(0, 1.05), xticks=(0, 0.5, 1), yticks=(0, 0.5, 1), title=shorten(names[index], 24))
    if shown:
        cells[0].legend(frameon=False)
    figure.supxlabel("threshold" + f", for the {len(shown)} weakest classes" * (len(order) > len(shown)), fontsize=9)
    return rendered(figure)
