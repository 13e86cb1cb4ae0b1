"""Probe accuracy by layer."""

from typing import Any

from matplotlib.ticker import MaxNLocator
from PIL import Image

from .figure import new_figure, render, styled


@styled
def plot_probes(results: dict[str, Any]) -> Image.Image:
    figure = new_figure(6, 3.6)
    axes = figure.subplots()
    for probes, name, color in ((results, "trained", "C0"), (results["untrained"], "untrained", "C7")):
        axes.plot([layer["accuracy"] for layer in probes["layers"]], ".-", color=color, label=f"{name} model")
    axes.axhline(results["raw_pixels"]["accuracy"], linestyle="--", color="C1", label="raw pixels")
    axes.plot(
        results["layer"], results["accuracy"], "C3o", markersize=11, fillstyle="none", label="chosen on validation data"
    )
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(title="Linear probes", xlabel="layer (0 is the embedded input)", ylabel=f"{results['split']} accuracy")
    axes.legend(frameon=False)
    return render(figure)
