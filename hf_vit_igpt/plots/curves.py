"""Learning curves."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from PIL import Image

from .figure import new_figure, render, styled

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class History(NamedTuple):
    entries: list[dict]  # Trainer's `log_history`
    metric: str


def _plot_curve(axes: "Axes", history: History, key: str, label: str, style: str) -> None:
    entries = [entry for entry in history.entries if key in entry]
    if entries:
        axes.plot([entry["step"] for entry in entries], [entry[key] for entry in entries], style, label=label)
        axes.legend(frameon=False)


@styled
def plot_learning_curves(histories: Mapping[str, History]) -> Image.Image:
    """A row for each run: its losses, and its validation score."""
    figure = new_figure(9, 3 * len(histories))
    rows = figure.subplots(len(histories), 2, squeeze=False)
    for (title, history), (loss_axes, score_axes) in zip(histories.items(), rows, strict=True):
        _plot_curve(loss_axes, history, "loss", "training", "C0-")
        _plot_curve(loss_axes, history, "eval_loss", "validation", "C1.-")
        loss_axes.set(title=title, xlabel="step", ylabel="loss")
        _plot_curve(score_axes, history, f"eval_{history.metric}", "validation", "C1.-")
        score_axes.set(title=title, xlabel="step", ylabel=history.metric.replace("_", " "))
        score_axes.set_visible(bool(score_axes.lines))
    return render(figure)
