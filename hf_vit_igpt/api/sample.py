"""`sample`: generated or completed images."""

import os
from functools import partial
from typing import Any

from tqdm import tqdm

from ..data.files import expand_images
from ..global_state import restore_global_state
from ..models.base_processor import VisionImageProcessor
from ..models.errors import InputError, UnusedOptionError
from ..models.evaluation import evaluation_mode
from ..outputs.files import output_file
from ..outputs.folders import save
from ..plots.sheets import make_gif
from ..ranges import checks_arguments
from ..tasks.base.inference import SampleRequest
from ..tasks.base.options import COMMON_SAMPLE_OPTIONS
from ..tasks.base.results import Samples
from ..tasks.loading import Device, ModelSource, load_model


@checks_arguments
@restore_global_state()
def sample(
    model: ModelSource,
    output: str | os.PathLike | None = None,
    *,
    processor: VisionImageProcessor | None = None,
    device: Device = None,
    optimize: str | None = None,
    **options: Any,
) -> Samples:
    """Generate images with an iGPT or a GAN, or complete them with an iGPT.

    Args:
        model: As for `Predictor`, with `processor`, `device` and `optimize`; or a `Predictor`.
        output: A file for the sheet of images.
        **options: `num_images`, `seed`, `temperature` and `batch_size`. An iGPT also takes `top_k`, `top_p`, a class
            as `label`, and images to `complete`, with the fraction of their rows to `keep` or a `mask` that is white
            where to inpaint. A next-pixel model takes a `guidance_scale` for its class, an `image_size` if it attends
            within windows, and a GIF file for an `animation` of the images as they appear. A GAN takes `interpolate`,
            the number of images from one sample to another.
    """
    options = {name: value for name, value in options.items() if value is not None}
    if "complete" in options:
        options["complete"] = expand_images(options["complete"])
    inputs = [*options.get("complete", ()), options.get("mask")]
    sheet_file = output_file(output, inputs) if output else None
    gif_file = output_file(options["animation"], inputs, [".gif"]) if options.get("animation") else None

    loaded = load_model(model, processor, device, optimize)
    task = loaded.trained_task()
    if not task.sample_options:
        raise InputError(f"a {task.name} model does not generate images")
    task.check_values(options, (*COMMON_SAMPLE_OPTIONS, *task.sample_options))
    inference = loaded.make_inference()
    for option in task.sample_options:
        applies = option.needs_choices_for in (None, option.name, *inference.choices())
        if not applies and options.get(option.name, option.default) != option.default:
            raise UnusedOptionError(option.name, f"would do nothing: this model takes no {option.needs_choices_for}")
    request = SampleRequest(**options, progress=partial(tqdm, desc="Sampling", leave=False, delay=2))
    with evaluation_mode(loaded.model):
        samples = inference.generate(loaded.model, request)

    if gif_file is not None:
        save(gif_file, make_gif(samples._frames))
    if sheet_file is not None:
        save(sheet_file, samples.plot())
        samples.output = str(sheet_file)
    return samples
