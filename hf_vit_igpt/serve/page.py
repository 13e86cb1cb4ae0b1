"""The demo page. A task's options decide its controls, and a result decides how it is shown."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import gradio as gr
import numpy as np

from ..api.explain import explain
from ..api.sample import sample
from ..data.decoding import NamedBytes
from ..data.files import IMAGE_SUFFIXES
from ..models.errors import InputError
from ..tasks.base.results import View
from .batching import Batcher
from .uploads import Limits, Refusal
from .views import Card, cards

_MAX_UPLOADS, _MAX_SAMPLES = 16, 32
_SOURCES: Any = ["upload", "webcam", "clipboard"]


def _images(label: str) -> gr.Gallery:
    """Unlike `gr.Image`, it takes several files and passes them on as they came."""
    return gr.Gallery(
        label=label,
        interactive=True,
        sources=_SOURCES,
        file_types=["image", *sorted(IMAGE_SUFFIXES)],
        buttons=[],
        columns=3,
        object_fit="contain",
    )


def _on(events: Sequence[Any], function: Callable[..., list[Card]], inputs: dict[str, Any], output: gr.HTML) -> None:
    def handle(*values: Any) -> str:
        try:
            return cards(function(**dict(zip(inputs, values, strict=True))))
        except (InputError, Refusal) as error:  # Gradio's own messages are HTML
            return cards([Card("No result", View(warning=str(error)))])

    gr.on(
        list(events), handle, list(inputs.values()), output, api_visibility="undocumented", trigger_mode="always_last"
    )


class Page:
    def __init__(self, batcher: Batcher, limits: Limits) -> None:
        self.batcher, self.limits, self.predictor = batcher, limits, batcher.predictor
        self.task = self.predictor._loaded.trained_task()

    def blocks(self, title: str, heading: str) -> gr.Blocks:
        with gr.Blocks(title=title, analytics_enabled=False, delete_cache=(600, 3600)) as blocks:
            gr.HTML(heading)
            for name in self.task.page_tabs:
                with gr.Tab(name.capitalize()), gr.Row():
                    controls, results = gr.Column(scale=2), gr.Column(scale=3)
                    with results:
                        output = gr.HTML()
                    with controls:
                        getattr(self, f"_{name}_tab")(output)
        return blocks

    def _controls(self, names: Sequence[str]) -> dict[str, Any]:
        """Those of the named options that have one. A name from the model is a choice's label, which stays text."""
        given, choices = self.predictor.options, self.predictor._inference.choices()
        builders: dict[str, Callable[[], Any]] = {
            "threshold": lambda: gr.Slider(0, 1, given.get("threshold", 0.5), step=0.01, label="Least score"),
            "temperature": lambda: gr.Slider(0, 1.5, 1, step=0.05, label="Temperature"),
            "num_images": lambda: gr.Slider(1, _MAX_SAMPLES, 4, step=1, precision=0, label="Images"),
            "seed": lambda: gr.Number(0, minimum=0, maximum=2**32, precision=0, label="Seed"),
            "keep": lambda: gr.Slider(0, 1, 0.5, step=0.05, label="Fraction of the rows to keep"),
        }
        if "gallery" not in given:
            builders["gallery"] = lambda: _images("Gallery to search")
        if restorations := choices.get("restoration"):
            chosen = given.get("restoration", restorations[0])
            builders["restoration"] = lambda: gr.Radio(restorations, value=chosen, label="Restoration")
        if classes := choices.get("label"):
            options = [("any", ""), *((name, name) for name in classes)]
            builders["label"] = lambda: gr.Dropdown(options, value="", label="Class")
            builders["guidance_scale"] = lambda: gr.Slider(1, 5, 1, step=0.25, label="Guidance for the class")
        return {name: builders[name]() for name in names if name in builders}

    def _sampling_controls(self, *more: str) -> dict[str, Any]:
        return self._controls(
            [*more, *(each.name for each in self.task.sample_options if each.name != "keep"), "num_images", "seed"]
        )

    def _predict_tab(self, output: gr.HTML) -> None:
        inputs = {"images": _images("Images"), **self._controls([each.name for each in self.task.predict_options])}
        _on([each.change for each in inputs.values()], self._predict, inputs, output)

    def _generate_tab(self, output: gr.HTML) -> None:
        inputs = self._sampling_controls()
        _on([gr.Button("Generate", variant="primary").click], self._generate, inputs, output)

    def _complete_tab(self, output: gr.HTML) -> None:
        inputs = {"images": _images("Images to complete"), **self._sampling_controls("keep")}
        _on([gr.Button("Complete", variant="primary").click], self._complete, inputs, output)

    def _inpaint_tab(self, output: gr.HTML) -> None:
        brush = gr.Brush(colors=["#ff00ff"], color_mode="fixed")
        canvas = gr.ImageEditor(
            label="Paint a region", type="pil", brush=brush, layers=False, transforms=(), buttons=[]
        )
        inputs = {"canvas": canvas, **self._sampling_controls()}
        _on([gr.Button("Inpaint", variant="primary").click], self._inpaint, inputs, output)

    def _read(self, upload: str) -> NamedBytes:
        self.limits.check(content := Path(upload).read_bytes())
        return NamedBytes.of(content, Path(upload).name)

    def _uploads(self, images: Any) -> list[str]:
        if len(images or ()) > _MAX_UPLOADS:
            raise InputError(f"the page takes {_MAX_UPLOADS} images at a time")
        return [file for file, _ in images or ()]

    def _predict(self, images: Any, **options: Any) -> list[Card]:
        if "gallery" in options:
            if not options["gallery"]:
                raise InputError("add the gallery images to search")
            options["gallery"] = [self._read(file) for file, _ in options["gallery"]]
        return [self._card(file, options) for file in self._uploads(images)]

    def _card(self, file: str, options: dict[str, Any]) -> Card:
        try:
            result = self.batcher.submit(image := self._read(file), options).result()
        except (InputError, Refusal) as error:
            return Card(Path(file).name, View(warning=str(error)))
        view = self.batcher.call(result.view)  # Matplotlib is not safe in threads
        if self.predictor._inference.explains(self.predictor.model):
            view = view._replace(images=[("", self.batcher.call(lambda: explain(self.predictor, image).plot()))])
        return Card(Path(file).name, view, result.to_dict(), result.files() or {"plot": view.images[0][1]})

    def _generate(self, **options: Any) -> list[Card]:
        if not 1 <= (options["num_images"] or 0) <= _MAX_SAMPLES:
            raise InputError(f"the page generates from 1 to {_MAX_SAMPLES} images at a time")
        if not options.get("label"):
            options.update(label=None, guidance_scale=None)
        samples = self.batcher.call(sample, self.predictor, **options)
        return [Card("Samples", View(images=[("", samples.plot())]), samples.to_dict(), {"samples": samples.plot()})]

    def _complete(self, images: Any, **options: Any) -> list[Card]:
        if not images:
            raise InputError("add an image to complete")
        return self._generate(complete=[self._read(file) for file in self._uploads(images)], **options)

    def _inpaint(self, canvas: Any, **options: Any) -> list[Card]:
        strokes = [np.asarray(layer)[..., 3] > 0 for layer in (canvas or {}).get("layers", ())]
        if not np.any(strokes) or canvas["background"] is None:
            raise InputError("add an image, and paint over a part of it")
        return self._generate(complete=[canvas["background"]], mask=np.any(strokes, axis=0), **options)
