"""Learning curves."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from .figure import saved_figure


class History(NamedTuple):
    entries: list[dict]  # Trainer's `log_history`
    metric: str


def plot_learning_curves(histories: Mapping[str, History], path: Path) -> None:
    """A row for each run: its losses, and its validation score."""
    with saved_figure(path, 9, 3 * len(histories)) as figure:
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
