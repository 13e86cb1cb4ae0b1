"""A query beside its nearest images."""

import math
from collections.abc import Sequence

from PIL import Image, ImageOps

from .figure import new_figure, render, styled

_COLUMNS = 11


@styled
def plot_matches(images: Sequence[Image.Image], titles: Sequence[str]) -> Image.Image:
    num_rows = math.ceil(len(images) / _COLUMNS)
    num_columns = min(len(images), _COLUMNS)
    figure = new_figure(1.4 * num_columns, 2.3 * num_rows)
    cells = figure.subplots(num_rows, num_columns, squeeze=False).ravel()
    for axes in cells:
        axes.set_axis_off()
    for axes, image, title in zip(cells, images, titles, strict=False):
        axes.imshow(ImageOps.contain(image, (256, 256)).convert("RGB"))
        axes.set_title(title, fontsize=7)
    return render(figure)
