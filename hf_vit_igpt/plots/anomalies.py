"""Anomaly scores against their threshold, and heat maps over images."""

from collections.abc import Mapping

import numpy as np
from matplotlib import colormaps
from PIL import Image

from .figure import new_figure, render, styled
from .text import shorten

_MAX_ROWS = 16
_MAX_OPACITY = 0.6
# In units of the threshold. The tint starts below it, so that a near miss shows too.
_TINT_STARTS = 0.75
_TINT_IS_FULL = 1.1
_HOTTEST = 1.5


def grey_heatmap(heatmap: np.ndarray) -> Image.Image:
    """A pixel is 100 times its score, up to 255."""
    return Image.fromarray((100 * heatmap).round().clip(0, 255).astype(np.uint8))


def tint_anomalies(image: Image.Image, heatmap: np.ndarray) -> Image.Image:
    """`heatmap` has the image's size, in units of the threshold. All images share one scale, so a good one is clear."""
    levels = grey_heatmap(heatmap)
    scores = np.arange(256) / 100
    colors = colormaps["autumn_r"](np.interp(scores, (_TINT_STARTS, _HOTTEST), (0, 1)), bytes=True)  # (levels, 4)
    colors[:, 3] = np.interp(scores, (_TINT_STARTS, _TINT_IS_FULL), (0, 255 * _MAX_OPACITY))
    tint = Image.fromarray(colors[np.asarray(levels)])
    return Image.alpha_composite(image.convert("RGBA"), tint).convert("RGB")


def tint_legend() -> list[tuple[str, str]]:
    """Names with their CSS colours."""
    return [("at the threshold", "#ffaa00"), (f"{_HOTTEST} times the threshold", "#ff0000")]


@styled
def plot_anomaly_scores(
    good: Mapping[str, np.ndarray], defects: Mapping[str, np.ndarray], threshold: float
) -> Image.Image:
    """A row of dots for each class of images. Both mappings give the scores by the class's name."""
    if len(good) + len(defects) > _MAX_ROWS:
        good = {"good": np.concatenate([[], *good.values()])}
        defects = {"defects": np.concatenate([[], *defects.values()])}
    rows = [(name, scores, "tab:blue") for name, scores in good.items()]
    rows += [(name, scores, "tab:red") for name, scores in defects.items()]
    figure = new_figure(7.5, 1.1 + 0.55 * len(rows))
    axes = figure.subplots()
    jitter = np.random.default_rng(0)
    labels = []
    for place, (name, scores, color) in enumerate(rows):
        heights = place + jitter.uniform(-0.28, 0.28, len(scores))
        axes.scatter(scores, heights, s=12, color=color, alpha=0.6, linewidths=0)
        labels.append(f"{shorten(name, 24)}\n{(scores > threshold).sum():,} of {len(scores):,} flagged")
    axes.axvline(threshold, color="black", linestyle="--", linewidth=1)
    axes.annotate("threshold", (threshold, 1), xycoords=axes.get_xaxis_transform(), ha="center", va="bottom")
    axes.set_yticks(range(len(rows)), labels)
    axes.set(xlabel="anomaly score", ylim=(len(rows) - 0.5, -0.5))
    return render(figure)
