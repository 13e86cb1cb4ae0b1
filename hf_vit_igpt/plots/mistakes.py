"""A classifier's confusions and worst mistakes."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from .figure import saved_figure, shortened

_CLASSES_SHOWN = 30
_COLUMNS = 6


def plot_confusion_matrix(counts: np.ndarray, names: Sequence[str], path: Path) -> None:
    """`counts` is (true, predicted). Of many classes, those in the commonest confusions are shown."""
    occurring = np.flatnonzero(counts.sum(0) + counts.sum(1))
    shown, title = occurring, "Images by true and predicted class"
    if len(occurring) > _CLASSES_SHOWN:
        errors = counts - np.diag(counts.diagonal())
        pairs = sorted(np.argwhere(errors).tolist(), key=lambda pair: -errors[tuple(pair)])
        ranked = dict.fromkeys([*(index for pair in pairs for index in pair), *occurring])
        shown, title = np.sort(list(ranked)[:_CLASSES_SHOWN]), f"The most confused of {len(occurring)} classes"
    cells = counts[np.ix_(shown, shown)]
    shares = cells / np.maximum(1, counts.sum(1)[shown, None])
    side = 2.5 + 0.36 * len(shown)
    with saved_figure(path, side, side) as figure:
        axes = figure.subplots()
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
        for row, column in np.argwhere(cells):
            color = "white" if shares[row, column] > 0.5 else "black"
            axes.text(column, row, str(cells[row, column]), ha="center", va="center", color=color, fontsize=8)
        labels = [shortened(names[index], 22) for index in shown.tolist()]
        axes.set_xticks(range(len(shown)), labels, rotation=45, ha="right")
        axes.set_yticks(range(len(shown)), labels)
        axes.set(title=title, xlabel="predicted", ylabel="true")


def plot_mistakes(pictures: Sequence[Image.Image], mistakes: Sequence[dict], path: Path) -> None:
    num_rows = max(1, math.ceil(len(pictures) / _COLUMNS))
    with saved_figure(path, 1.9 * _COLUMNS, 2.1 * num_rows + 0.3) as figure:
        figure.suptitle("The mistakes with the highest loss" if pictures else "No mistakes")
        cells = figure.subplots(num_rows, _COLUMNS, squeeze=False).ravel()
        for axes in cells:
            axes.set_axis_off()
        for axes, picture, mistake in zip(cells, pictures, mistakes, strict=False):
            axes.imshow((ImageOps.contain(picture, (256, 256)) if max(picture.size) > 256 else picture).convert("RGB"))
            true, said = (shortened(", ".join(mistake[key]) or "nothing", 18) for key in ("true", "predicted"))
            axes.set_title(f"true: {true}\nsaid: {said} {mistake['score']:.2f}", fontsize=8)
