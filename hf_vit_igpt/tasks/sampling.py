"""`sample`: a sheet of generated or completed pictures."""

import os
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image
from tqdm.auto import tqdm

from ..data.files import expand_paths
from .drawing import SampleRequest
from .opening import ModelSource, open_trained


def picture_path(output: str | os.PathLike) -> Path:
    """Check a name for a picture before the work that fills it."""
    path = Path(output)
    if Image.registered_extensions().get(path.suffix.lower()) not in Image.SAVE:
        raise ValueError(f"{output} must end in a picture's extension, such as .png")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def sample(
    model: ModelSource, output: str | os.PathLike, *, optimize: str | None = None, **options: Any
) -> dict[str, Any]:
    """`options` are the fields of `SampleRequest`."""
    request = SampleRequest(**options, progress=partial(tqdm, desc="Drawing", leave=False))
    request.complete = expand_paths(request.complete)
    path = picture_path(output)
    network, task = open_trained(model, optimize)
    task.check_options(options, ("num_images", "seed", "temperature", "batch_size", *task.draw_options))
    task.draw(network, request).save(path)
    return {"output": str(path), "seed": request.seed}
