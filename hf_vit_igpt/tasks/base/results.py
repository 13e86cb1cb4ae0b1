"""What the results of all tasks share. Each task defines its own subclass of `Result`."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from PIL import Image
from torch import Tensor

from ...models.errors import InputError
from ...models.images import read_image, to_pil
from ...prelabels.kinds import Prelabel

_MAX_SHOWN_SIDE = 1280
_MAX_RESULTS_SHOWN = 12


class View(NamedTuple):
    """How the demo page shows a result."""

    images: Sequence[tuple[str, Image.Image]] = ()  # with their captions
    bars: Sequence[tuple[str, float]] = ()
    warning: str | None = None
    legend: Sequence[tuple[str, str]] = ()  # names, with their CSS colours
    values: Sequence[tuple[str, str]] = ()  # names, with their predicted numbers as text


class Plotted:
    """Something that shows itself in a notebook."""

    def plot(self) -> Image.Image:
        """The result as an image."""
        raise NotImplementedError

    def _repr_png_(self) -> bytes:
        shown = self.plot().copy()
        shown.thumbnail((_MAX_SHOWN_SIDE, _MAX_SHOWN_SIDE))
        file = io.BytesIO()
        shown.save(file, "PNG")
        return file.getvalue()

    def _html_image(self) -> str:
        return f'<img src="data:image/png;base64,{base64.b64encode(self._repr_png_()).decode()}">'


@dataclass(kw_only=True, eq=False)
class Result(Plotted):
    """What a model says of one image. `path` is None for an image from memory."""

    path: str | None = None
    # A result from a folder keeps no pixels and reads its file again, or all the folder's images would stay in memory.
    _pixels: Tensor | None = field(default=None, repr=False)

    @property
    def input(self) -> Image.Image:
        """The image that was given, upright."""
        return to_pil(read_image(self.path) if self._pixels is None else self._pixels)

    @property
    def image(self) -> Image.Image:
        """The image that was given or, if the task makes an image, that one."""
        return self.input

    def _record(self) -> dict[str, Any]:
        raise NotImplementedError

    def to_dict(self) -> dict[str, Any]:
        """The line that `hf-vit-igpt predict` prints, less the names of the files that it writes."""
        if self.path is None:
            return self._record()
        return {"path": self.path, **self._record()}

    def render(self, key: str) -> Image.Image:
        """The image that `hf-vit-igpt predict` writes, and names under this key of its line."""
        return self.plot()

    def to_prelabel(self) -> Prelabel:
        """What `hf-vit-igpt predict --format` writes."""
        raise NotImplementedError

    def files(self) -> dict[str, Image.Image]:
        """The parts of the result that JSON cannot hold."""
        return {}

    def view(self) -> View:
        """What the demo page shows."""
        return View([("", self.plot())])


class Results(list):
    """A list of results, whose first few show in a notebook."""

    def _repr_html_(self) -> str:
        html = "".join(result._html_image() for result in self[:_MAX_RESULTS_SHOWN])
        if len(self) > _MAX_RESULTS_SHOWN:
            html += f"<p>and {len(self) - _MAX_RESULTS_SHOWN:,} more</p>"
        return html


@dataclass(eq=False)
class Failure(Result):
    """An image that could not be read, from `Predictor.stream`."""

    error: InputError

    def _record(self) -> dict[str, Any]:
        return {"error": str(self.error)}

    def plot(self) -> Image.Image:
        raise self.error


@dataclass(eq=False)
class Samples(Plotted):
    """Generated or completed `images`, at the model's size. `plot` gives them on one sheet."""

    images: list[Image.Image] = field(repr=False)
    seed: int
    _sheet: Image.Image = field(repr=False)
    output: str | None = None
    _frames: list[Image.Image] = field(default_factory=list, repr=False)  # of an animation
    _captioned: list[tuple[str, Image.Image]] = field(default_factory=list, repr=False)

    def plot(self) -> Image.Image:
        return self._sheet

    def view(self) -> View:
        """What the demo page shows."""
        return View(self._captioned or [("", image) for image in self.images])

    def to_dict(self) -> dict[str, Any]:
        if self.output is None:
            return {"seed": self.seed}
        return {"output": self.output, "seed": self.seed}
