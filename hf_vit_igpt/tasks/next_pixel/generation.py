"""Generating and completing images with an iGPT, and laying them out."""

import logging
import math
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ...models.base_config import VisionConfig, height_and_width
from ...models.errors import InputError
from ...models.igpt_order import Size, decoding_steps
from ...models.igpt_processor import IGPTImageProcessor
from ...plots.sheets import completion_sheet, contact_sheet, grey_out
from ..base.inference import Model, SampleRequest
from ..base.results import Samples

logger = logging.getLogger(__name__)

_NUM_SAMPLES = 16
_NUM_COMPLETIONS = 6  # of each image
_MAX_CLASS_COLUMNS = 20  # up to so many classes, a sheet of samples has a column for each
_MAX_FRAMES = 96  # of an animation
_MAX_COMPLETED_PIXELS = 256 * 256  # unless a size is asked for


def generate_samples(model: Model, processor: IGPTImageProcessor, request: SampleRequest) -> Samples:
    """A new image is generated as the completion of an image of which nothing is kept."""
    config = model.config
    size = model.igpt.check_size(_choose_size(processor, request))
    processor = processor.replace(size=size, do_resize=True)
    if request.complete:
        originals = processor(request.complete)["input_ids"]  # (images, pixels)
        region = processor.region(request.keep, request.mask)  # (pixels,), true where to generate
        num_per_original = request.num_images or _NUM_COMPLETIONS
    else:
        originals = torch.zeros(1, math.prod(size), dtype=torch.long)
        region = processor.region(keep=0)
        num_per_original = request.num_images or _NUM_SAMPLES
    tokens = originals.repeat_interleave(num_per_original, dim=0)
    class_ids = _class_ids(config, request, len(tokens))
    images = processor.decode(_complete(model, tokens, region.view(size), class_ids, request))

    is_hidden = region.view(size).numpy()  # (height, width)
    original_images = processor.decode(originals)
    shows_every_class = class_ids is not None and request.label is None
    has_class_columns = shows_every_class and config.num_labels <= _MAX_CLASS_COLUMNS

    def make_sheet(shown: list[Image.Image]) -> Image.Image:
        if request.complete:
            return completion_sheet(original_images, is_hidden, shown)
        return contact_sheet(shown, config.num_labels if has_class_columns else None)

    frames = []
    if request.animation:
        for is_pending in _pending_pixels(config, is_hidden):
            frames.append(make_sheet([grey_out(image, is_pending) for image in images]))
    captioned = []
    if request.complete:
        captioned = _caption_completions(original_images, is_hidden, images)
    elif class_ids is not None:
        names = [config.class_names[class_id] for class_id in class_ids.tolist()]
        captioned = list(zip(names, images, strict=True))
    return Samples(images, request.seed, make_sheet(images), _frames=frames, _captioned=captioned)


def _choose_size(processor: IGPTImageProcessor, request: SampleRequest) -> Size:
    """The size asked for; or that of the images to complete, if the processor resizes none; or the model's own."""
    if request.image_size is not None:
        sides = np.atleast_1d(request.image_size).tolist()
        return height_and_width(sides[0] if len(sides) == 1 else sides)
    if processor.do_resize or not request.complete:
        return processor.default_size
    sizes = {tuple(processor.read(image).shape[1:]) for image in request.complete}
    if len(sizes) > 1:
        raise InputError("the images to complete differ in size: give one image_size, or complete them one at a time")
    height, width = sizes.pop()
    scale = math.sqrt(_MAX_COMPLETED_PIXELS / (height * width))
    if scale < 1:
        height, width = (max(1, int(side * scale)) for side in (height, width))
        logger.warning(f"The images are completed at {height}x{width} pixels, to save time; image_size sets another.")
    return height, width


def _complete(model: Model, tokens: Tensor, region: Tensor, class_ids: Tensor | None, request: SampleRequest) -> Tensor:
    options: dict[str, Any] = {
        "temperature": request.temperature,
        "top_k": request.top_k,
        "top_p": request.top_p,
        "progress": request.progress,
        "generator": torch.Generator().manual_seed(request.seed),
    }
    if request.guidance_scale != 1:
        options["guidance_scale"] = request.guidance_scale
    if region.shape != height_and_width(model.config.image_size):
        options["image_size"] = tuple(region.shape)
    batches = []
    for rows in torch.arange(len(tokens)).split(request.batch_size):
        if class_ids is not None:
            options["class_ids"] = class_ids[rows]
        batches.append(model._complete(tokens[rows], region.flatten(), **options))
    return torch.cat(batches)


def _pending_pixels(config: Any, is_hidden: np.ndarray) -> list[np.ndarray]:
    """For each frame of an animation, a (height, width) mask of the pixels that are still to be generated."""
    height, width = is_hidden.shape
    steps = decoding_steps(config, torch.arange(is_hidden.size), (height, width)).view(height, width).numpy()
    first_step = steps[is_hidden].min(initial=steps.max())
    shown_steps = np.unique(np.linspace(first_step, steps.max(), _MAX_FRAMES).round())
    return [is_hidden & (steps > step) for step in shown_steps]


def _class_ids(config: VisionConfig, request: SampleRequest, num_images: int) -> Tensor | None:
    """The class asked for. Without one, new images cycle through the classes, and completions take none."""
    if request.label is None:
        if not config.class_conditional or request.complete:
            return None
        return torch.arange(num_images) % config.num_labels
    label = str(request.label)
    if not config.class_conditional:
        raise InputError("this model was not trained with class_conditional, so it takes no label")
    if label not in config.class_names:
        raise InputError(f"the model has no class {label!r}, only {', '.join(config.class_names)}")
    return torch.full((num_images,), config.class_names.index(label))


def _caption_completions(
    originals: list[Image.Image], is_hidden: np.ndarray, completions: list[Image.Image]
) -> list[tuple[str, Image.Image]]:
    """Each original, then the part of it that was kept, then its completions."""
    num_per_original = len(completions) // len(originals)
    captioned = []
    for row, original in enumerate(originals):
        captioned += [("Original", original), ("Kept", grey_out(original, is_hidden))]
        for column in range(num_per_original):
            captioned.append((f"Sample {column + 1}", completions[row * num_per_original + column]))
    return captioned
