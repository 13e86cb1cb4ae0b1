"""Matplotlib figures as images, without pyplot, so that no window or lasting state is involved."""

import io
import warnings
from typing import TYPE_CHECKING

from matplotlib import rc_context
from PIL import Image

from .text import font_families

if TYPE_CHECKING:  # these parts of Matplotlib are slow to import, and `predict` seldom plots
    from matplotlib.figure import Figure

# A decorator for every function that plots. With maths on, a class name that holds two dollar signs would be typeset.
styled = rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "font.size": 9})


def new_figure(width: float, height: float) -> "Figure":
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def render(figure: "Figure") -> Image.Image:
    from matplotlib.text import Text

    for text in figure.findobj(Text):
        if not text.get_text().isascii():
            text.set_fontfamily(font_families(text.get_text()))
    file = io.BytesIO()
    with warnings.catch_warnings():
        # `font_families` has already warned of missing glyphs, once.
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure.savefig(file, format="png", dpi=110)
    return Image.open(file).convert("RGB")
