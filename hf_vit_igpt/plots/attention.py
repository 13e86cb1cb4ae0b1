"""A map of attention over its picture."""

from pathlib import Path

import numpy as np
from PIL import Image

from .figure import saved_figure


def plot_attention(photo: Image.Image, heat: np.ndarray, label: str | None, path: Path) -> None:
    photo = photo.convert("RGB")
    photo.thumbnail((1024, 1024))
    with saved_figure(path, 9, 0.4 + 4.4 * float(np.clip(photo.height / photo.width, 0.3, 2))) as figure:
        plain, tinted = figure.subplots(1, 2)
        plain.imshow(photo)
        tinted.imshow(photo.convert("L"), cmap="gray", vmin=0, vmax=255)
        # ViTs park a great deal of attention on a few patches, which would darken all the others.
        ceiling = np.percentile(heat, 98)
        extent = (-0.5, photo.width - 0.5, photo.height - 0.5, -0.5)
        tinted.imshow(heat, cmap="inferno", alpha=0.65, vmax=ceiling, extent=extent, interpolation="bicubic")
        plain.set_title(label or "What the model saw")
        tinted.set_title("Attention rollout (brighter is more)")
        for axes in (plain, tinted):
            axes.set_axis_off()
