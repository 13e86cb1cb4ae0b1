"""Small pictures side by side."""

import math
from collections.abc import Sequence

from PIL import Image

_SHOWN_SIDE = 64
_GAP = 4


def contact_sheet(pictures: Sequence[Image.Image], num_columns: int | None = None) -> Image.Image:
    """A grid of equal-sized pictures. Tiny ones are enlarged by a whole factor, so that pixels stay square."""
    num_columns = num_columns or math.ceil(math.sqrt(len(pictures)))
    zoom = math.ceil(_SHOWN_SIDE / max(pictures[0].size))
    width, height = (side * zoom for side in pictures[0].size)
    num_rows = math.ceil(len(pictures) / num_columns)
    sheet = Image.new("RGB", (num_columns * (width + _GAP) + _GAP, num_rows * (height + _GAP) + _GAP), "white")
    for index, picture in enumerate(pictures):
        row, column = divmod(index, num_columns)
        corner = (_GAP + column * (width + _GAP), _GAP + row * (height + _GAP))
        sheet.paste(picture.resize((width, height), Image.Resampling.NEAREST), corner)
    return sheet
