"""Predicted against true values."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from .figure import new_figure, render, styled
from .text import shorten

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_TARGETS_SHOWN = 9
_COLUMNS = 3
_MAX_POINTS = 5000


def _plot_target(axes: "Axes", truth: np.ndarray, predictions: np.ndarray) -> None:
    values, low, high = predictions.T
    has_interval = not np.isnan(low).any()
    is_outside = (truth < low) | (truth > high)
    if has_interval:
        order = values.argsort()
        axes.fill_betweenx(values[order], low[order], high[order], color="C0", alpha=0.12, lw=0, label="90% interval")
    ends = [min(truth.min(), values.min()), max(truth.max(), values.max())]
    axes.plot(ends, ends, color="gray", lw=0.8, zorder=0)
    shown = np.random.default_rng(0).permutation(len(truth))[:_MAX_POINTS]
    colors = np.where(is_outside[shown], "C3", "C0")
    axes.scatter(truth[shown], values[shown], s=14 if len(shown) < 1000 else 4, c=colors, alpha=0.65, lw=0)
    padding = 0.05 * (ends[1] - ends[0]) or 1.0
    limits = (ends[0] - padding, ends[1] + padding)
    axes.set(xlim=limits, ylim=limits, xlabel="true", ylabel="predicted", aspect="equal")
    axes.locator_params(nbins=6)
    if has_interval:
        axes.legend(frameon=False, loc="upper left")


@styled
def plot_predicted_against_true(truth: np.ndarray, predictions: np.ndarray, names: Sequence[str]) -> Image.Image:
    """`truth` is (images, targets). `predictions` is (images, targets, 3): the value, and its interval's ends."""
    num_shown = min(len(names), _TARGETS_SHOWN)
    num_columns = min(num_shown, _COLUMNS)
    num_rows = math.ceil(num_shown / _COLUMNS)
    side = 4.6 if num_shown == 1 else 3.4
    figure = new_figure(side * num_columns, side * num_rows + 0.2)
    cells = figure.subplots(num_rows, num_columns, squeeze=False).ravel()
    for axes in cells[num_shown:]:
        axes.set_axis_off()
    for target, axes in enumerate(cells[:num_shown]):
        _plot_target(axes, truth[:, target], predictions[:, target])
        axes.set_title(shorten(names[target], 36))
    if num_shown < len(names):
        figure.suptitle(f"The first {num_shown} of {len(names)} targets")
    return render(figure)
