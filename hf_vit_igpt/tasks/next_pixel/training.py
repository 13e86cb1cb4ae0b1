"""The defaults of iGPT's two objectives, and what a run says of its inputs."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from datasets import DatasetDict
from PIL import Image
from torch import Tensor

from ...data.rows import download_if_remote
from ...data.summary import shuffled_images
from ...models.base_config import VisionConfig
from ...models.base_processor import VisionImageProcessor
from ...models.errors import UnusedOptionError
from ...models.igpt_processor import IGPTImageProcessor
from ...models.images import read_image, to_bytes
from ..base.inference import Model
from ..base.training import Duration, Recipe, TaskDefaults, TaskTraining

_IMAGES_CHECKED = 200
_PIXELS_PER_BATCH = 4096
_MIN_BATCH_SIZE = 4
_MAX_BATCH_SIZE = 16
_MIN_WIDTH_FOR_FULL_BATCH = 256


def _palette_error(processor: IGPTImageProcessor, images: list[Tensor]) -> float:
    """The root mean square difference in levels between resized images and their palette colours, where visible."""
    decoded = processor.decode(processor.encode(images)["input_ids"])
    shown = np.stack([np.atleast_3d(np.asarray(image)) for image in decoded]).astype(float)
    original = torch.stack([to_bytes(image) for image in images]).movedim(1, -1).numpy()
    squares = np.square(shown - original).mean(-1)  # (images, height, width)
    if processor.has_alpha:
        squares = squares[(original[..., 3] > 0) | (shown[..., 3] > 0)]
    return float(np.sqrt(squares.sum() / max(1, squares.size)))


class PixelTraining(TaskTraining):
    _findings: Sequence[str] = ()  # sentences on how the training images fare in the processor

    def check_request(self) -> None:
        fields = self.request.config_fields
        if "color_channels" in fields:
            raise UnusedOptionError("color_channels", "follows from the data")

    def _check_fields(self, config: VisionConfig) -> None:
        unused = ("num_colors",) if config.full_color else ("num_mixture_components", "num_stem_layers")
        for name in self.request.config_fields.keys() & unused:
            raise UnusedOptionError(name, f"would do nothing {'with' if config.full_color else 'without'} full_color")

    def adapt_preset_to_data(self, model: Model, processor: Any, splits: DatasetDict) -> VisionImageProcessor:
        return self.adapt_to_data(model, processor, splits)

    def adapt_to_data(self, model: Model, processor: Any, splits: DatasetDict) -> VisionImageProcessor:
        """A model that reads any size, and has learned from images at their own scale, resizes no image."""
        self._check_fields(model.config)
        resized = []
        num_other_sizes = 0
        num_transparent = 0
        for source in map(download_if_remote, islice(shuffled_images(splits["train"]), _IMAGES_CHECKED)):
            pixels = processor.read(source)
            num_other_sizes += pixels.shape[1:] != processor.default_size
            if self.request.is_pretrained and not processor.has_alpha:
                num_transparent += bool(read_image(source, as_rgba=True)[3].min() < 255)
            resized.append(processor.resize_and_crop(pixels))

        findings = []
        if num_other_sizes:
            method = "by nearest neighbours" if processor.resample == Image.Resampling.NEAREST else "smoothly"
            findings.append(f"Images of another size are resized {method}.")
        if num_transparent:
            findings.append("It was trained without transparency, so transparent pixels show white.")
        if processor.palette is not None:
            error = _palette_error(processor, resized)
            verdict = f"is off by {error:.1f} of 255 levels (root mean square)" if error else "is exact"
            findings.append(f"On {len(resized)} training images, the palette {verdict}.")
        elif model.config.attention_window is not None and not num_other_sizes:
            findings.append("It scores and completes other images at their own size.")
            processor = processor.replace(do_resize=False)
        self._findings = findings
        return processor

    def describe_inputs(self, processor: Any, recipe: Recipe) -> str:
        height, width = processor.default_size
        kind = "greys" if processor.num_channels == 1 else "colours"
        colors = f"all 8-bit {kind}" if processor.palette is None else f"{processor.num_colors} {kind}"
        if processor.has_alpha:
            colors += " with transparency"
        return " ".join([f"The model sees images at {height}x{width} pixels, in {colors}.", *self._findings])

    def choose_recipe(self, model: Model, processor: VisionImageProcessor, splits: DatasetDict) -> TaskDefaults:
        """The paper's optimiser, with a batch that a laptop can hold."""
        learning_rate = 3e-3 if model.config.hidden_size <= 1024 else 1e-3
        batch_size = _MAX_BATCH_SIZE
        if model.config.hidden_size < _MIN_WIDTH_FOR_FULL_BATCH:  # a small model gains more from more steps
            batch_size = int(np.clip(_PIXELS_PER_BATCH // model.config.num_pixels, _MIN_BATCH_SIZE, _MAX_BATCH_SIZE))
        arguments = {
            "per_device_train_batch_size": batch_size,
            "per_device_eval_batch_size": 16,
            "learning_rate": learning_rate / 10 if self.request.is_pretrained else learning_rate,
            "adam_beta2": 0.95,
            "load_best_model_at_end": True,
            "auto_bf16": model.config.num_pixels > 128,
        }
        if not model.config.is_original:
            arguments["muon"] = True
        return TaskDefaults(Duration(epochs=5, min_steps=1000), arguments)


class NextPixelTraining(PixelTraining):
    def choose_recipe(self, model: Model, processor: VisionImageProcessor, splits: DatasetDict) -> TaskDefaults:
        defaults = super().choose_recipe(model, processor, splits)
        return replace(defaults, training_arguments={**defaults.training_arguments, "num_preview_images": 16})
