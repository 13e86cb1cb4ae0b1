"""Users' names in any script, in the fonts that the system has."""

import logging
from contextlib import suppress
from functools import cache
from itertools import groupby

from matplotlib import font_manager
from matplotlib.ft2font import FT2Font
from PIL import ImageDraw, ImageFont

logger = logging.getLogger(__name__)

_DEFAULT = "DejaVu Sans"  # comes with Matplotlib


def shorten(name: str, length: int) -> str:
    """On one line."""
    name = " ".join("".join(letter if letter >= " " else " " for letter in name).split())
    name = name.encode(errors="replace").decode()  # a file's name need not be UTF-8
    return name if len(name) <= length else name[: length - 1] + "…"


@cache
def _font_files() -> list[str]:
    """Plain sans-serif fonts first."""
    files = sorted(font_manager.findSystemFonts(), key=lambda file: ("Regular" not in file, "Sans" not in file, file))
    return [str(font_manager.findfont(_DEFAULT)), *files]


@cache
def _warn_of_missing_fonts() -> None:
    logger.warning("No font on this system has the letters of some names, so plots show boxes. Install the Noto fonts.")


@cache
def _font_file(letter: str) -> str:
    for file in _font_files():
        with suppress(OSError, RuntimeError):  # a font that cannot be read
            if letter.isspace() or ((font := FT2Font(file)).scalable and font.get_char_index(ord(letter))):
                return file
    _warn_of_missing_fonts()
    return _font_files()[0]


@cache
def _family(file: str) -> str:
    name = FT2Font(file).family_name
    if name not in font_manager.get_font_names():  # Matplotlib's list misses fonts that were installed after it
        font_manager.fontManager.addfont(file)
    return name


def font_families(text: str) -> list[str]:
    return list(dict.fromkeys([_DEFAULT, *(_family(_font_file(letter)) for letter in text)]))


class Caption:
    """One line for Pillow, which takes one font at a time."""

    def __init__(self, text: str, size: float) -> None:
        self.runs = [("".join(letters), ImageFont.truetype(file, size)) for file, letters in groupby(text, _font_file)]
        self.width, self.height = sum(font.getlength(run) for run, font in self.runs), 1.25 * size

    def draw(self, pen: ImageDraw.ImageDraw, left: float, top: float, color: str) -> None:
        for run, font in self.runs:
            pen.text((left, top + 0.78 * self.height), run, color, font, anchor="ls")
            left += font.getlength(run)
