"""An image beside a model's prediction for it."""

from collections.abc import Mapping

from PIL import Image, ImageOps

from .figure import new_figure, render, styled
from .text import shorten


@styled
def plot_scores(photo: Image.Image, scores: Mapping[str, float]) -> Image.Image:
    """Bars from 0 to 1, the first on top."""
    figure = new_figure(5.6, max(2.2, 0.25 * len(scores)))
    photo_axes, bar_axes = figure.subplots(1, 2)
    photo_axes.imshow(ImageOps.contain(photo, (512, 512), Image.Resampling.BOX).convert("RGB"))
    photo_axes.set_axis_off()
    rows = range(len(scores))
    colors = ["C0" if row == 0 else "C7" for row in rows]
    bars = bar_axes.barh(rows, list(scores.values()), color=colors)
    bar_axes.bar_label(bars, fmt="%.2f", padding=3)
    bar_axes.set_yticks(rows, [shorten(name, 24) for name in scores])
    bar_axes.set(xlim=(0, 1.15), ylim=(max(3, len(scores)) - 0.5, -0.5), xticks=[])
    bar_axes.spines["bottom"].set_visible(False)
    return render(figure)


@styled
def plot_titled(photo: Image.Image, title: str) -> Image.Image:
    figure = new_figure(2.6, 2.8)
    axes = figure.subplots()
    axes.imshow(ImageOps.contain(photo, (512, 512), Image.Resampling.BOX).convert("RGB"))
    axes.set_title(title)
    axes.set_axis_off()
    return render(figure)
