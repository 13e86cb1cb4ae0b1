"""Drawing class and file names in any script, with the fonts that the system has."""

import logging
from contextlib import suppress
from functools import cache
from itertools import groupby

from matplotlib import font_manager
from matplotlib.ft2font import FT2Font
from PIL import ImageDraw, ImageFont

logger = logging.getLogger(__name__)

_DEFAULT_FONT = "DejaVu Sans"  # comes with Matplotlib


def shorten(name: str, length: int) -> str:
    """The name on one line, without control characters, and of at most `length` letters."""
    printable = "".join(letter if letter >= " " else " " for letter in name)
    name = " ".join(printable.split())
    name = name.encode(errors="replace").decode()  # a file's name need not be UTF-8
    return name if len(name) <= length else name[: length - 1] + "…"


@cache
def _font_files() -> list[str]:
    """The default font, then the system's, with regular sans-serif ones first."""
    files = sorted(font_manager.findSystemFonts(), key=lambda file: ("Regular" not in file, "Sans" not in file, file))
    return [str(font_manager.findfont(_DEFAULT_FONT)), *files]


@cache
def _warn_of_missing_fonts() -> None:
    logger.warning("No font on this system has the letters of some names, so plots show boxes. Install the Noto fonts.")


@cache
def _font_file(letter: str) -> str:
    """The first font that has the letter."""
    if letter.isspace():
        return _font_files()[0]
    for file in _font_files():
        with suppress(OSError, RuntimeError):  # a font that cannot be read
            font = FT2Font(file)
            if font.scalable and font.get_char_index(ord(letter)):
                return file
    _warn_of_missing_fonts()
    return _font_files()[0]


@cache
def _register_family(file: str) -> str:
    name = FT2Font(file).family_name
    if name not in font_manager.get_font_names():  # Matplotlib's list misses fonts that were installed after it
        font_manager.fontManager.addfont(file)
    return name


def font_families(text: str) -> list[str]:
    """The families that Matplotlib needs to draw `text`."""
    families = [_register_family(_font_file(letter)) for letter in text]
    return list(dict.fromkeys([_DEFAULT_FONT, *families]))


class Caption:
    """A line of text for Pillow. Pillow draws one font at a time, so the line is cut into runs of one font each."""

    def __init__(self, text: str, size: float) -> None:
        self.runs = [("".join(letters), ImageFont.truetype(file, size)) for file, letters in groupby(text, _font_file)]
        self.width = sum(font.getlength(run) for run, font in self.runs)
        self.height = 1.25 * size

    def draw(self, pen: ImageDraw.ImageDraw, left: float, top: float, color: str) -> None:
        baseline = top + 0.78 * self.height
        for run, font in self.runs:
            pen.text((left, baseline), run, color, font, anchor="ls")
            left += font.getlength(run)
