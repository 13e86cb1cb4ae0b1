"""Learning curves."""

from collections.abc import Mapping
from typing import NamedTuple

from PIL import Image

from .figure import new_figure, rendered, styled


class History(NamedTuple):
    entries: list[dict]  # Trainer's `log_history`
    metric: str


@styled
def plot_learning_curves(histories: Mapping[str, History]) -> Image.Image:
    """A row for each run: its losses, and its validation score."""
    figure = new_figure(9, 3 * len(histories))
    rows = figure.subplots(len(histories), 2, squeeze=False)
    for (title, (entries, metric)), (losses, scores) in zip(histories.items(), rows, strict=True):
        curves = (
            (losses, "loss", "training", "C0-"),
            (losses, "eval_loss", "validation", "C1.-"),
            (scores, f"eval_{metric}", "validation", "C1.-"),
        )
        for axes, key, label, style in curves:
            if points := [(entry["step"], entry[key]) for entry in entries if key in entry]:
                axes.plot(*zip(*points, strict=True), style, label=label)
                axes.legend(frameon=False)
        losses.set(title=title, xlabel="step", ylabel="loss")
        scores.set(title=title, xlabel="step", ylabel=metric.replace("_", " "), visible=bool(scores.lines))
    return rendered(figure)
