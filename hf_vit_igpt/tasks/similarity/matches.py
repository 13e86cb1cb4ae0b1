"""`Matches`: the result of a similarity search."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from PIL import Image

from ...data.decoding import path_of
from ...models.errors import InputError
from ...models.images import read_image, to_pil
from ...plots.matches import plot_matches
from ...plots.page import thumbnail
from ...plots.text import shorten
from ..base.results import Result, View

_THUMBNAIL_SIDE = 256
_MAX_CAPTION_WIDTH = 20


def _two_line_name(path: str) -> str:
    """The file's folder and its name."""
    return "\n".join(shorten(part, _MAX_CAPTION_WIDTH) for part in Path(path).parts[-2:])


def _read_thumbnail(image: Any) -> Image.Image:
    """A file of embeddings may outlive its images, so a grey square stands for one that cannot be read."""
    try:
        return thumbnail(to_pil(read_image(image, min_side=_THUMBNAIL_SIDE)), _THUMBNAIL_SIDE)
    except InputError:
        return Image.new("RGB", (_THUMBNAIL_SIDE, _THUMBNAIL_SIDE), "lightgray")


@dataclass(eq=False)
class Matches(Result):
    """The nearest gallery images. Each has a `similarity`, and its `path` or, if it is in memory, its `index`."""

    matches: list[dict[str, Any]]
    _images: list[Any] = field(repr=False)

    def _record(self) -> dict[str, Any]:
        return {"matches": self.matches}

    def view(self) -> View:
        captioned = [("The query", thumbnail(self.input, _THUMBNAIL_SIDE))]
        for match, image in zip(self.matches, self._images, strict=True):
            path = match.get("path") or path_of(image)  # an upload has a name, and no path
            name = Path(path).name if path else f"image {match['index'] + 1}"
            captioned.append((f"{match['similarity']:.2f}, {name}", _read_thumbnail(image)))
        return View(captioned)

    def plot(self) -> Image.Image:
        titles = [f"query\n{_two_line_name(self.path or '')}"]
        for match in self.matches:
            name = _two_line_name(match["path"]) if "path" in match else str(match["index"])
            titles.append(f"{match['similarity']:.2f}\n{name}")
        return plot_matches([self.input, *map(_read_thumbnail, self._images)], titles)
