"""A detector's precision and recall against its threshold."""

import numpy as np
from PIL import Image

from .figure import new_figure, render, styled


@styled
def plot_detection_thresholds(
    thresholds: np.ndarray, precision: np.ndarray, recall: np.ndarray, f1: np.ndarray, chosen: float
) -> Image.Image:
    figure = new_figure(6, 3.4)
    axes = figure.subplots()
    has_boxes = np.maximum.accumulate(precision[::-1])[::-1] > 0  # above the highest score there is no precision
    axes.plot(thresholds[has_boxes], precision[has_boxes], label="precision", clip_on=False)
    axes.plot(thresholds, recall, label="recall", clip_on=False)
    axes.plot(thresholds, f1, label="F1", color="gray", linewidth=1)
    axes.axvline(chosen, color="black", linestyle=":", label=f"the model's threshold, {chosen:g}")
    axes.set(xlim=(0, 1), ylim=(0, 1.02), xlabel="threshold")
    figure.legend(frameon=False, loc="outside upper center", ncols=4)
    return render(figure)
