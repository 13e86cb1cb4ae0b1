"""Heat maps over an image: a ViT's attention, and an iGPT's surprise at each pixel."""

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import Normalize
from PIL import Image

from ..models.images import over_white
from .figure import new_figure, render, styled
from .text import shorten


def heat_image(heat: np.ndarray, low: float, high: float) -> Image.Image:
    """A pixel for each value of `heat`, from black at `low` to yellow at `high`."""
    colors = colormaps["inferno"](Normalize(low, high)(heat), bytes=True)  # (rows, columns, 4)
    return Image.fromarray(colors).convert("RGB")


def attention_overlay(photo: Image.Image, heat: np.ndarray, shown_label: str | None) -> Image.Image:
    """The photo in grey, tinted by the heat of its patches. `shown_label` is the class that `heat` is evidence for."""
    # ViTs give a few lone patches very high attention, which would darken all the others.
    high = float(np.percentile(heat, 95 if shown_label is None else 99.5))
    tint = heat_image(heat, heat.min(), high).resize(photo.size, Image.Resampling.BICUBIC)
    return Image.blend(photo.convert("L").convert("RGB"), tint, 0.65)


def _figure_height(image: Image.Image) -> float:
    """In inches, for two copies of the image side by side."""
    return 0.4 + 4.4 * float(np.clip(image.height / image.width, 0.3, 2))


@styled
def plot_attention(photo: Image.Image, heat: np.ndarray, label: str | None, shown_label: str | None) -> Image.Image:
    photo = photo.convert("RGB")
    photo.thumbnail((1024, 1024))
    figure = new_figure(9, _figure_height(photo))
    photo_axes, heat_axes = figure.subplots(1, 2)
    photo_axes.imshow(photo)
    photo_axes.set_title(f"Predicted: {shorten(label, 40)}" if label else "What the model saw")
    photo_axes.set_axis_off()
    heat_axes.imshow(attention_overlay(photo, heat, shown_label))
    heat_title = f"Evidence for {shorten(shown_label, 40)}" if shown_label else "Attention rollout (brighter is more)"
    heat_axes.set_title(heat_title)
    heat_axes.set_axis_off()
    return render(figure)


@styled
def plot_surprise(image: Image.Image, nats: np.ndarray) -> Image.Image:
    """`nats`, (height, width), is each pixel's negative log-likelihood."""
    figure = new_figure(9.6, _figure_height(image))
    image_axes, heat_axes = figure.subplots(1, 2)
    image_axes.imshow(over_white(image), interpolation="nearest")
    image_axes.set_title("What the model saw")
    image_axes.set_axis_off()
    heat_map = heat_axes.imshow(nats, cmap="inferno", vmin=0, interpolation="nearest")
    figure.colorbar(heat_map, label="Nats", shrink=0.9)
    heat_axes.set_title("Each pixel's surprise")
    heat_axes.set_axis_off()
    return render(figure)
