"""A query beside its nearest pictures."""

import math
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageOps

from .figure import saved_figure

_COLUMNS = 11


def plot_matches(pictures: Sequence[Image.Image], titles: Sequence[str], path: Path) -> None:
    num_rows, num_columns = math.ceil(len(pictures) / _COLUMNS), min(len(pictures), _COLUMNS)
    with saved_figure(path, 1.4 * num_columns, 2.3 * num_rows) as figure:
        cells = figure.subplots(num_rows, num_columns, squeeze=False).ravel()
        for axes in cells:
            axes.set_axis_off()
        for axes, picture, title in zip(cells, pictures, titles, strict=False):
            axes.imshow(ImageOps.contain(picture, (256, 256)).convert("RGB"))
            axes.set_title(title, fontsize=7)
