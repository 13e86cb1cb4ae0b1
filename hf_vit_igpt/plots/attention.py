"""A map of attention or of surprise over its image."""

import numpy as np
from PIL import Image

from .figure import new_figure, rendered, styled
from .text import shorten


@styled
def plot_attention(photo: Image.Image, heat: np.ndarray, label: str | None, shown_label: str | None) -> Image.Image:
    photo = photo.convert("RGB")
    photo.thumbnail((1024, 1024))
    figure = new_figure(9, 0.4 + 4.4 * float(np.clip(photo.height / photo.width, 0.3, 2)))
    plain, tinted = figure.subplots(1, 2)
    plain.imshow(photo)
    tinted.imshow(photo.convert("L"), cmap="gray", vmin=0, vmax=255)
    # ViTs park a great deal of attention on a few lone patches, which would darken all the others.
    heat = np.minimum(heat, np.percentile(heat, 95 if shown_label is None else 99.5))
    extent = (-0.5, photo.width - 0.5, photo.height - 0.5, -0.5)
    tinted.imshow(heat, cmap="inferno", alpha=0.65, extent=extent, interpolation="bicubic")
    plain.set_title(f"Predicted: {shorten(label, 40)}" if label else "What the model saw")
    tinted.set_title(
        f"Evidence for {shorten(shown_label, 40)}" if shown_label else "Attention rollout (brighter is more)"
    )
    for axes in (plain, tinted):
        axes.set_axis_off()
    return rendered(figure)


@styled
def plot_surprise(image: Image.Image, nats: np.ndarray) -> Image.Image:
    figure = new_figure(9.6, 0.4 + 4.4 * float(np.clip(image.height / image.width, 0.3, 2)))
    plain, tinted = figure.subplots(1, 2)
    plain.imshow(image.convert("RGB"), interpolation="nearest")
    figure.colorbar(tinted.imshow(nats, cmap="inferno", vmin=0, interpolation="nearest"), label="Nats", shrink=0.9)
    for axes, title in ((plain, "What the model saw"), (tinted, "Each pixel's surprise")):
        axes.set_title(title)
        axes.set_axis_off()
    return rendered(figure)
