"""The demo page. A task's declarations decide its tabs and controls, and each result decides how it is shown."""

import io
import json
import secrets
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path, PurePath
from tempfile import TemporaryDirectory
from typing import Any

import gradio as gr
from fastapi import FastAPI
from PIL import Image

from ..api.explain import explain
from ..api.sample import sample
from ..models.errors import InputError
from ..outputs.tables import write_table
from ..tasks.base.options import Option
from ..tasks.base.results import Plotted, Result
from .batching import Batcher
from .controls import PickedImage, image_picker, option_control, read_picker
from .limits import Refusal
from .options import parse_options, value_options
from .store import FileStore
from .views import STYLE, Card, Download, problem_card, render_cards, render_heading

_MAX_IMAGES = 16
_TOO_MANY = f"the page takes {_MAX_IMAGES} images at a time; remove some to see this one"
_MAX_RANDOM_SEED = 1_000_000  # short enough to type in again
# How the page differs from `sample` in the options that all tasks share: it bounds the work, and varies the seed.
_SAMPLE_OVERRIDES: dict[str, dict[str, Any]] = {
    "num_images": {"default": 4, "minimum": 1, "maximum": 32},
    "seed": {"default": None, "minimum": 0, "maximum": 2**32, "help": "leave it empty for new images each time"},
}
# The key of the image picker among a tab's inputs. The other keys are the names of options.
_IMAGES = "images"


class Page:
    def __init__(self, batcher: Batcher, store: FileStore) -> None:
        self.batcher = batcher
        self.store = store
        self.predictor = batcher.predictor
        self.info = self.predictor.describe()

    def mount(self, app: FastAPI, name: str, score: str | None) -> None:
        """Add the page to `app`, at `/`."""
        tab_builders = {
            "predict": self._build_predict_tab,
            "generate": self._build_generate_tab,
            "complete": self._build_complete_tab,
            "inpaint": self._build_inpaint_tab,
        }
        purpose = "similar images" if self.info.searches_gallery else self.info.task
        with gr.Blocks(title="hf-vit-igpt", analytics_enabled=False) as blocks:
            gr.HTML(render_heading(name, purpose, self.info.class_names, score))
            for tab in self.info.page_tabs:
                with _tab_layout(tab.capitalize()) as output:
                    tab_builders[tab](output)
        blocks.queue(max_size=self.batcher.max_queue)
        gr.mount_gradio_app(
            app,
            blocks,
            "/",
            css_paths=STYLE,
            footer_links=[],
            show_error=False,
            ssr_mode=False,
            mcp_server=False,
            run_history=False,
            enable_monitoring=False,
            pwa=False,
        )

    # Predicting

    def _build_predict_tab(self, output: gr.HTML) -> None:
        labelled = [option for option in self.info.predict_options if option.label]
        # Images that the server was started with, such as a gallery, are not the visitor's to change.
        image_options = [option for option in labelled if option.takes_images and option.default is None]
        options = value_options(labelled)
        inputs: dict[str, Any] = {_IMAGES: image_picker("Images")}
        inputs |= {option.name: image_picker(option.label or option.name) for option in image_options}
        inputs |= {option.name: option_control(option) for option in options}

        def predict(values: dict[str, Any]) -> str:
            images = read_picker(values.pop(_IMAGES))
            if not images:
                return ""
            image_values = {}
            for option in image_options:
                picked = read_picker(values.pop(option.name))
                if picked:
                    image_values[option.name] = [image.read(self.store) for image in picked]
                elif option.is_required:
                    raise InputError(f"add images to “{option.label}”")
            return self._predict(images, parse_options(values, options), image_values)

        _connect([control.change for control in inputs.values()], predict, inputs, output)

    def _predict(self, images: list[PickedImage], options: dict[str, Any], image_options: dict[str, Any]) -> str:
        # All are submitted before the first is awaited, so that they share a forward pass.
        futures = [self._submit(image, options | image_options) for image in images[:_MAX_IMAGES]]
        cards = []
        rows = []
        for image, future in zip(images, futures, strict=False):
            try:
                result = future.result()
                cards.append(self._result_card(image, result, options))
                rows.append({"path": image.name, **options, **result.to_dict()})
            except (InputError, Refusal) as error:
                cards.append(problem_card(image.name, error))
                rows.append({"path": image.name, "error": str(error)})
        cards += [problem_card(image.name, _TOO_MANY) for image in images[_MAX_IMAGES:]]
        return render_cards(cards, self._offer("results.csv", _encode_table(rows)))

    def _submit(self, image: PickedImage, options: dict[str, Any]) -> Future[Result]:
        """A refusal is kept in the future, so that it fails only this image."""
        try:
            return self.batcher.submit(image.read(self.store), options)
        except (InputError, Refusal) as error:
            failed: Future[Result] = Future()
            failed.set_exception(error)
            return failed

    def _result_card(self, image: PickedImage, result: Result, options: dict[str, Any]) -> Card:
        view = self.batcher.call(result.view)  # Matplotlib is not safe in several threads
        plotted: Plotted = result
        if self.info.explains_results:
            explanation = self.batcher.call(explain, self.predictor, image.read(self.store))
            view = view._replace(images=self.batcher.call(explanation.view).images)
            plotted = explanation
        files = result.files() or {"plot": self.batcher.call(plotted.plot)}
        record = result.to_dict()
        numbers = {key: value for key, value in record.items() if isinstance(value, float)}
        stem = PurePath(image.name).stem
        downloads = [self._offer(f"{stem}.json", self._encode_record({"path": image.name, **options, **record}))]
        for key, made in files.items():
            downloads.append(self._offer(f"{stem}.{key}.png", _encode_png(made)))
        return Card(
            title=image.name, view=view, numbers={} if view.bars or view.values else numbers, downloads=downloads
        )

    # Sampling

    def _build_generate_tab(self, output: gr.HTML) -> None:
        options = self._sample_options()
        inputs = _sample_controls(options)

        def generate(values: dict[str, Any]) -> str:
            return render_cards([self._sample("Samples", "samples", parse_options(values, options))])

        _connect([gr.Button("Generate", variant="primary").click], generate, inputs, output)

    def _build_complete_tab(self, output: gr.HTML) -> None:
        options = self._sample_options(with_keep=True)
        inputs: dict[str, Any] = {_IMAGES: image_picker("Images to complete")}
        inputs |= _sample_controls(options)

        def complete(values: dict[str, Any]) -> str:
            images = read_picker(values.pop(_IMAGES))
            if not images:
                raise InputError("add an image to complete")
            chosen = parse_options(values, options)
            cards = [self._complete(image, chosen) for image in images[:_MAX_IMAGES]]
            cards += [problem_card(image.name, _TOO_MANY) for image in images[_MAX_IMAGES:]]
            return render_cards(cards)

        _connect([gr.Button("Complete", variant="primary").click], complete, inputs, output)

    def _build_inpaint_tab(self, output: gr.HTML) -> None:
        options = self._sample_options()
        inputs: dict[str, Any] = {_IMAGES: image_picker("Image to inpaint", paints=True)}
        inputs |= _sample_controls(options)

        def inpaint(values: dict[str, Any]) -> str:
            images = read_picker(values.pop(_IMAGES))
            if not images:
                raise InputError("add an image, and paint over a part of it")
            mask = images[0].painted_mask(*self.predictor.processor.output_size or ())
            return render_cards([self._complete(images[0], parse_options(values, options), mask=mask)])

        _connect([gr.Button("Inpaint", variant="primary").click], inpaint, inputs, output)

    def _sample_options(self, with_keep: bool = False) -> list[Option]:
        """`keep` says which part of an image is completed, so only the Complete tab has a use for it."""
        options = []
        for option in value_options(self.info.sample_options):
            if option.label and (with_keep or option.name != "keep"):
                options.append(replace(option, **_SAMPLE_OVERRIDES.get(option.name, {})))
        return options

    def _complete(self, image: PickedImage, options: dict[str, Any], mask: Any = None) -> Card:
        stem = f"{PurePath(image.name).stem}.samples"
        try:
            return self._sample(image.name, stem, options, complete=[image.read(self.store)], mask=mask)
        except InputError as error:
            return problem_card(image.name, error)

    def _sample(self, title: str, stem: str, options: dict[str, Any], **given_images: Any) -> Card:
        options = {"seed": secrets.randbelow(_MAX_RANDOM_SEED), **options}
        samples = self.batcher.call(sample, self.predictor, **options, **given_images)
        downloads = [
            self._offer(f"{stem}.json", self._encode_record(options | samples.to_dict())),
            self._offer(f"{stem}.png", _encode_png(samples.plot())),
        ]
        return Card(title=f"{title}, seed {samples.seed}", view=samples.view(), downloads=downloads)

    # Downloads

    def _offer(self, name: str, content: bytes) -> Download:
        return Download(name=name, url=f"downloads/{self.store.add(content, name)}")

    def _encode_record(self, record: dict[str, Any]) -> bytes:
        if self.info.class_names:
            record = record | {"class_names": self.info.class_names}
        return json.dumps(record, indent=2).encode()


@contextmanager
def _tab_layout(title: str) -> Iterator[gr.HTML]:
    """Components that are made inside go in the tab's left column. The right one is the output, which is yielded."""
    with gr.Tab(title), gr.Row():
        controls = gr.Column(scale=2)
        with gr.Column(scale=3):
            output = gr.HTML()
        with controls:
            yield output


def _sample_controls(options: Sequence[Option]) -> dict[str, Any]:
    return {option.name: option_control(option, optional_choice="any") for option in options}


def _connect(
    events: list[Any], handler: Callable[[dict[str, Any]], str], inputs: dict[str, Any], output: gr.HTML
) -> None:
    """On any of `events`, call `handler` with the inputs' values by name, and show the HTML that it returns."""

    def handle(*values: Any) -> str:
        try:
            return handler(dict(zip(inputs, values, strict=True)))
        except (InputError, Refusal) as error:  # Gradio's own error message would read a file's name as HTML
            return render_cards([problem_card("No result", error)])

    gr.on(
        events,
        handle,
        list(inputs.values()),
        output,
        preprocess=False,  # Gradio answers an emptied number box with a bare "Error"; `parse_options` checks values
        api_visibility="undocumented",
        trigger_mode="always_last",
    )


def _encode_png(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1)  # the default level takes seconds for a phone's photo
    return file.getvalue()


def _encode_table(rows: list[dict[str, Any]]) -> bytes:
    with TemporaryDirectory() as folder:
        file = Path(folder, "table.csv")
        list(write_table(rows, file))
        return file.read_bytes()
