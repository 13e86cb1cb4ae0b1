"""The page's inputs: a control for each declared option, and a picker for images."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gradio as gr
import numpy as np
from pydantic import TypeAdapter, ValidationError

from ..data.decoding import NamedBytes
from ..data.files import IMAGE_SUFFIXES
from ..models.errors import InputError
from ..tasks.base.options import Option
from .store import FileStore
from .views import render_picker

_PICKER_SCRIPT = Path(__file__).with_name("picker.js")
_MAX_RADIO_BUTTONS = 8


def option_control(option: Option, optional_choice: str | None = None) -> gr.components.Component:
    """`optional_choice` labels a further choice that leaves the option unset."""
    if option.choices:
        choices = [(choice, choice) for choice in option.choices]
        if optional_choice is not None:
            choices.insert(0, (optional_choice, ""))
        _, first_value = choices[0]
        control = gr.Radio if len(choices) <= _MAX_RADIO_BUTTONS else gr.Dropdown
        return control(choices, value=option.default or first_value, label=option.label)
    if option.type is bool:
        return gr.Checkbox(bool(option.default), label=option.label)
    if option.type is str:
        return gr.Textbox(option.default, label=option.label)
    step = 1 if option.type is int else 0.01
    if option.minimum is not None and option.maximum is not None and option.default is not None:
        return gr.Slider(option.minimum, option.maximum, option.default, step=step, label=option.label)
    # Gradio shows a number without a value as 0, and an empty string as an empty box.
    value: Any = "" if option.default is None else option.default
    return gr.Number(value, step=1 if option.type is int else 0.1, label=option.label, info=option.help.capitalize())


def image_picker(label: str, *, paints: bool = False) -> gr.HTML:
    """A box that takes images by drop, paste, file dialog or camera. With `paints`, it takes one, to paint a region on.

    Gradio's own inputs would upload several files in one request, or decode them before our limits apply.
    The value is JSON, which `read_picker` reads.
    """
    accepted = ",".join(["image/*", *sorted(IMAGE_SUFFIXES)])
    return gr.HTML(
        "[]",
        html_template=render_picker(label, accepted, paints),
        js_on_load=_PICKER_SCRIPT.read_text(encoding="utf-8"),
        apply_default_css=False,
    )


@dataclass(frozen=True, kw_only=True)
class PickedImage:
    id: str  # in the store
    name: str
    painted: str = ""  # a 0 or a 1 for each of the model's pixels, row by row

    def read(self, store: FileStore) -> NamedBytes:
        content = store.get(self.id)
        if content is None:
            raise InputError(f"{self.name} has expired on the server; remove it, and add it again")
        return content

    def painted_mask(self, height: int, width: int) -> np.ndarray:
        """(height, width), and true where the visitor painted."""
        if len(self.painted) != height * width or "1" not in self.painted:
            raise InputError(f"paint over the part of {self.name} that should be filled in")
        return np.array([cell == "1" for cell in self.painted]).reshape(height, width)


def read_picker(value: Any) -> list[PickedImage]:
    try:
        images = TypeAdapter(list[PickedImage]).validate_json(value)
    except ValidationError as error:
        raise InputError("the list of images is damaged; reload the page") from error
    return list({image.id: image for image in images}.values())  # a repeated id would multiply a request's memory
