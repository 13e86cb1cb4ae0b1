"""An image beside what a model says of it."""

from collections.abc import Mapping

from PIL import Image, ImageOps

from .figure import new_figure, rendered, styled
from .text import shorten


@styled
def plot_scores(photo: Image.Image, scores: Mapping[str, float]) -> Image.Image:
    """Bars from 0 to 1, the first on top."""
    figure = new_figure(5.6, max(2.2, 0.25 * len(scores)))
    shown, bars = figure.subplots(1, 2)
    shown.imshow(ImageOps.contain(photo, (512, 512), Image.Resampling.BOX).convert("RGB"))
    shown.set_axis_off()
    rows = range(len(scores))
    bars.bar_label(bars.barh(rows, list(scores.values()), color=["C0", *["C7"] * len(scores)]), fmt="%.2f", padding=3)
    bars.set_yticks(rows, [shorten(name, 24) for name in scores])
    bars.set(xlim=(0, 1.15), ylim=(max(3, len(scores)) - 0.5, -0.5), xticks=[])
    bars.spines["bottom"].set_visible(False)
    return rendered(figure)


@styled
def plot_titled(photo: Image.Image, title: str) -> Image.Image:
    figure = new_figure(2.6, 2.8)
    axes = figure.subplots()
    axes.imshow(ImageOps.contain(photo, (512, 512), Image.Resampling.BOX).convert("RGB"))
    axes.set_title(title)
    axes.set_axis_off()
    return rendered(figure)
