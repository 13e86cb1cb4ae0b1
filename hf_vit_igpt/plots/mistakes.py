"""A classifier's confusions and worst mistakes."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageOps

from .figure import new_figure, render, styled
from .text import shorten

_CLASSES_SHOWN = 30
_COLUMNS = 6


def _most_confused_classes(counts: Counter[tuple[int, int]], occurring: np.ndarray) -> np.ndarray:
    """The classes of the commonest confusions, filled up with others that occur."""
    confused = []
    for (true, predicted), _ in counts.most_common():
        if true != predicted:
            confused += [true, predicted]
    ranked = list(dict.fromkeys([*confused, *occurring]))
    return np.sort(ranked[:_CLASSES_SHOWN])


@styled
def plot_confusion_matrix(true: np.ndarray, predicted: np.ndarray, names: Sequence[str]) -> Image.Image:
    """Both arrays have a class id for each image. Of many classes, those in the commonest confusions are shown."""
    counts = Counter(sorted(zip(true.tolist(), predicted.tolist(), strict=True)))
    occurring = np.union1d(true, predicted)
    if len(occurring) > _CLASSES_SHOWN:
        shown = _most_confused_classes(counts, occurring)
        title = f"The most confused of {len(occurring)} classes"
    else:
        shown = occurring
        title = "Images by true and predicted class"
    cells = np.array([[counts[row, column] for column in shown] for row in shown])
    fractions = cells / np.maximum(1, np.bincount(true, minlength=len(names))[shown, None])
    side = 2.5 + 0.36 * len(shown)
    figure = new_figure(side, side)
    axes = figure.subplots()
    axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
    for row, column in np.argwhere(cells):
        color = "white" if fractions[row, column] > 0.5 else "black"
        axes.text(column, row, str(cells[row, column]), ha="center", va="center", color=color, fontsize=8)
    labels = [shorten(names[index], 22) for index in shown.tolist()]
    axes.set_xticks(range(len(shown)), labels, rotation=45, ha="right")
    axes.set_yticks(range(len(shown)), labels)
    axes.set(title=title, xlabel="predicted", ylabel="true")
    return render(figure)


def _join_labels(labels: Sequence[str]) -> str:
    return shorten(", ".join(labels) or "nothing", 18)


@styled
def plot_mistakes(images: Sequence[Image.Image], mistakes: Sequence[dict], num_mistakes: int) -> Image.Image:
    """`images` are those of the first of all `num_mistakes`."""
    num_rows = max(1, math.ceil(len(images) / _COLUMNS))
    figure = new_figure(1.9 * _COLUMNS, 2.1 * num_rows + 0.3)
    figure.suptitle(f"The worst mistakes: {len(images)} of {num_mistakes:,}" if images else "No mistakes")
    cells = figure.subplots(num_rows, _COLUMNS, squeeze=False).ravel()
    for axes in cells:
        axes.set_axis_off()
    for axes, image, mistake in zip(cells, images, mistakes, strict=False):
        thumbnail = ImageOps.contain(image, (256, 256)) if max(image.size) > 256 else image
        axes.imshow(thumbnail.convert("RGB"))
        true = _join_labels(mistake["true"])
        predicted = _join_labels(mistake["predicted"])
        axes.set_title(f"true: {true}\nsaid: {predicted} {mistake['score']:.2f}", fontsize=8)
    return render(figure)
