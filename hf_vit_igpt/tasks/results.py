"""What a model says of an image, and what it generates. Each shows itself in a notebook."""

import base64
import io
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

from ..models.errors import InputError
from ..models.images import read_image, to_pil
from ..plots.boxes import draw_boxes
from ..plots.masks import mask_image, overlay
from ..plots.matches import plot_matches
from ..plots.page import thumbnail
from ..plots.scores import plot_scores, plot_titled
from ..plots.sheets import contact_sheet
from ..plots.text import shorten

_SHOWN_SIDE = 1280
_RESULTS_SHOWN = 12
_MATCH_SIDE = 256


class View(NamedTuple):
    """How the demo page shows a result."""

    images: Sequence[tuple[str, Image.Image]] = ()  # with their captions
    bars: Sequence[tuple[str, float]] = ()
    warning: str | None = None


class Plotted:
    def plot(self) -> Image.Image:
        """The result as an image."""
        raise NotImplementedError

    def _repr_png_(self) -> bytes:
        shown, file = self.plot().copy(), io.BytesIO()
        shown.thumbnail((_SHOWN_SIDE, _SHOWN_SIDE))
        shown.save(file, "PNG")
        return file.getvalue()

    def _html_image(self) -> str:
        return f'<img src="data:image/png;base64,{base64.b64encode(self._repr_png_()).decode()}">'


@dataclass(kw_only=True, eq=False)
class Result(Plotted):
    """What a model says of one image. `path` is None for an image from memory."""

    path: str | None = None
    # Of many files, each is read again when it is needed, or a folder's images would all stay in memory.
    _pixels: Tensor | None = field(default=None, repr=False)

    @property
    def input(self) -> Image.Image:
        """The image that was given, upright."""
        return to_pil(read_image(self.path) if self._pixels is None else self._pixels)

    @property
    def image(self) -> Image.Image:
        """The image that was given or, of a restoration, the restored one."""
        return self.input

    def _record(self) -> dict[str, Any]:
        raise NotImplementedError

    def to_dict(self) -> dict[str, Any]:
        """The line that `hf-vit-igpt predict` prints, less the names of the files that it writes."""
        return ({} if self.path is None else {"path": self.path}) | self._record()

    def _render(self, key: str) -> Image.Image:
        return self.plot()

    def _files(self) -> dict[str, Image.Image]:
        """The parts of the result that JSON cannot hold."""
        return {}

    def _view(self) -> View:
        return View([("", self.plot())])


class Results(list):
    """A list of results, whose first few show in a notebook."""

    def _repr_html_(self) -> str:
        more = f"<p>and {len(self) - _RESULTS_SHOWN:,} more</p>" * (len(self) > _RESULTS_SHOWN)
        return "".join(result._html_image() for result in self[:_RESULTS_SHOWN]) + more


@dataclass(eq=False)
class Failure(Result):
    """An image that could not be read, from `Predictor.stream`."""

    error: InputError

    def _record(self) -> dict[str, Any]:
        return {"error": str(self.error)}

    def plot(self) -> Image.Image:
        raise self.error


@dataclass(eq=False)
class Classification(Result):
    """The likeliest class, and the `top_k` likeliest. A multi-label model also has `labels`: those over one half.

    `unfamiliar` says that the image is unlike the training data. It is None for a model that has no summary of that.
    """

    label: str
    score: float
    top_k: list[dict[str, Any]]
    labels: dict[str, float] | None = None
    unfamiliar: bool | None = None

    def _record(self) -> dict[str, Any]:
        record = {"label": self.label, "score": self.score, "top_k": self.top_k, "unfamiliar": self.unfamiliar}
        return record if self.labels is None else record | {"labels": self.labels}

    def plot(self) -> Image.Image:
        return plot_scores(self.input, {each["label"]: each["score"] for each in self.top_k})

    def _view(self) -> View:
        warning = "This image is unlike those that the model was trained on, so do not trust these scores."
        bars = [(each["label"], each["score"]) for each in self.top_k]
        return View([("", self.input)], bars, warning if self.unfamiliar else None)


@dataclass(eq=False)
class Segmentation(Result):
    """`mask` is (height, width), and holds indices into `class_names`."""

    mask: np.ndarray = field(repr=False)
    class_names: list[str] = field(repr=False)

    @property
    def fractions(self) -> dict[str, float]:
        """How much of the image each class covers."""
        areas = np.bincount(self.mask.ravel()).tolist()
        return {self.class_names[index]: area / self.mask.size for index, area in enumerate(areas) if area}

    def _record(self) -> dict[str, Any]:
        return {"shares": self.fractions}

    def plot(self) -> Image.Image:
        return overlay(self.input, self.mask, self.class_names)

    def _render(self, key: str) -> Image.Image:
        return mask_image(self.mask, len(self.class_names)) if key == "mask" else self.plot()

    def _files(self) -> dict[str, Image.Image]:
        return {"mask": self._render("mask")}


@dataclass(eq=False)
class Detection(Result):
    """The surest object first. `boxes` is (objects, 4): left, top, right and bottom, in pixels."""

    boxes: np.ndarray
    labels: list[str]
    scores: np.ndarray
    class_names: list[str] = field(repr=False)

    def _record(self) -> dict[str, Any]:
        rows = zip(self.labels, self.scores.tolist(), self.boxes.round(1).tolist(), strict=True)
        return {"objects": [{"label": label, "score": score, "box": box} for label, score, box in rows]}

    def plot(self) -> Image.Image:
        return draw_boxes(self.input, self._record()["objects"], self.class_names)

    def _view(self) -> View:
        counts = ", ".join(f"{count} {label}" for label, count in Counter(self.labels).most_common())
        return View([(counts or "No object reaches that score", self.plot())])


@dataclass(eq=False)
class Likelihood(Result):
    """How surprising an iGPT finds the image."""

    nats_per_pixel: float

    @property
    def bits_per_pixel(self) -> float:
        return self.nats_per_pixel / math.log(2)

    def _record(self) -> dict[str, Any]:
        return {"nats_per_pixel": self.nats_per_pixel, "bits_per_pixel": self.bits_per_pixel}

    def plot(self) -> Image.Image:
        return plot_titled(self.input, f"{self.bits_per_pixel:.2f} bits per pixel")


@dataclass(eq=False)
class Realism(Result):
    """Higher where a GAN's discriminator finds the image more real."""

    discriminator_score: float

    def _record(self) -> dict[str, Any]:
        return {"discriminator_score": self.discriminator_score}

    def plot(self) -> Image.Image:
        return plot_titled(self.input, f"discriminator score {self.discriminator_score:.2f}")


@dataclass(eq=False)
class Matches(Result):
    """The nearest gallery images. Each has a `similarity`, and its `path` or, if it is in memory, its `index`."""

    matches: list[dict[str, Any]]
    _sources: list[Any] = field(repr=False)

    def _record(self) -> dict[str, Any]:
        return {"matches": self.matches}

    def _view(self) -> View:
        names = [Path(each["path"]).name if "path" in each else f"image {each['index'] + 1}" for each in self.matches]
        captions = [f"{each['similarity']:.2f}, {name}" for each, name in zip(self.matches, names, strict=True)]
        found = (thumbnail(to_pil(read_image(source)), _MATCH_SIDE) for source in self._sources)
        return View(list(zip(captions, found, strict=True)))

    def plot(self) -> Image.Image:
        def name(path: str) -> str:
            return "\n".join(shorten(part, 20) for part in Path(path).parts[-2:])

        titles = [
            f"{each['similarity']:.2f}\n{name(str(each.get('path', each.get('index'))))}" for each in self.matches
        ]
        found = [to_pil(read_image(source)) for source in self._sources]
        return plot_matches([self.input, *found], [f"query\n{name(self.path or '')}", *titles])


@dataclass(eq=False)
class Restored(Result):
    """`image` is the restored image."""

    restoration: str
    _restored: Image.Image = field(repr=False)

    @property
    def image(self) -> Image.Image:
        return self._restored

    def _record(self) -> dict[str, Any]:
        return {"restoration": self.restoration, "width": self.image.width, "height": self.image.height}

    def plot(self) -> Image.Image:
        """Before and after."""
        sheet = Image.new("RGB", (2 * self.image.width + 4, self.image.height), "white")
        sheet.paste(self.input.resize(self.image.size, Image.Resampling.NEAREST))
        sheet.paste(self.image, (self.image.width + 4, 0))
        return sheet

    def _render(self, key: str) -> Image.Image:
        return self.image

    def _files(self) -> dict[str, Image.Image]:
        return {"image": self.image}

    def _view(self) -> View:
        return View([("Before", self.input), ("After", self.image)])


@dataclass(eq=False)
class Reconstruction(Result):
    """`image` has the hidden patches as a masked autoencoder rebuilds them, and `masked_mse` is its error there."""

    masked_mse: float
    _views: list[Image.Image] = field(repr=False)

    @property
    def image(self) -> Image.Image:
        return self._views[-1]

    def _record(self) -> dict[str, Any]:
        return {"masked_mse": self.masked_mse}

    def plot(self) -> Image.Image:
        """The original, what the model saw, and what it rebuilt."""
        return contact_sheet(self._views, len(self._views))

    def _files(self) -> dict[str, Image.Image]:
        return {"image": self.image}

    def _view(self) -> View:
        return View(list(zip(("Original", "What the model saw", "Rebuilt"), self._views, strict=True)))


@dataclass(eq=False)
class Samples(Plotted):
    """Generated or completed `images`, at the model's size. `plot` gives them on one sheet."""

    images: list[Image.Image] = field(repr=False)
    seed: int
    _sheet: Image.Image = field(repr=False)
    output: str | None = None
    _frames: list[Image.Image] = field(default_factory=list, repr=False)

    def plot(self) -> Image.Image:
        return self._sheet

    def to_dict(self) -> dict[str, Any]:
        return ({"output": self.output} if self.output else {}) | {"seed": self.seed}
