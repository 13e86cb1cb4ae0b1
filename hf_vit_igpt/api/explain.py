"""`explain`: the evidence for a class, a backbone's attention or an iGPT's surprise, drawn over an image."""

import os
from pathlib import Path
from typing import Any

from ..data.decoding import path_of
from ..data.files import expand_path
from ..global_state import restore_global_state
from ..models.base_processor import VisionImageProcessor
from ..models.evaluation import evaluation_mode
from ..outputs.files import output_file
from ..outputs.folders import open_output_folder, save
from ..ranges import checks_arguments
from ..tasks.base.explanation import Explanation
from ..tasks.loading import Device, LoadedModel, ModelSource, load_model


@checks_arguments
@restore_global_state()
def explain(
    model: ModelSource,
    image: Any,
    output: str | os.PathLike | None = None,
    *,
    processor: VisionImageProcessor | None = None,
    device: Device = None,
    label: str | None = None,
) -> Any:
    """Where a ViT classifier finds the evidence for a class; where any other ViT looks; what surprises an iGPT.

    Args:
        model: As for `Predictor`, with `processor` and `device`; or a `Predictor`.
        image: A path, a file's bytes, a PIL image, an array or a tensor gives an `Explanation`; a folder gives a list.
        output: A file for the plot or, for a folder of images, a folder.
        label: The class to show. The default is the predicted one.
    """
    is_path = isinstance(image, str | os.PathLike)
    images = expand_path(image) if is_path else [image]
    is_folder = is_path and os.path.isdir(os.path.expanduser(image))
    if not is_folder:
        plot_file = output_file(output, images) if output else None
        explanation = _explain_image(load_model(model, processor, device), images[0], label)
        if plot_file is not None:
            explanation.output = str(plot_file)
            save(plot_file, explanation.plot())
        return explanation

    names = [f"{file.relative_to(Path(image).expanduser())}.explained.png" for file in images]
    explanations = []
    with open_output_folder(output or None) as folder:
        if folder is not None:
            folder.check(names)
        loaded = load_model(model, processor, device)
        for file, name in zip(images, names, strict=True):
            explanation = _explain_image(loaded, file, label)
            if folder is not None:
                explanation.output = str(folder.path / name)
                folder.add({name: explanation.plot()})
            explanations.append(explanation)
    return explanations


def _explain_image(loaded: LoadedModel, image: Any, label: str | None) -> Explanation:
    with evaluation_mode(loaded.model):
        explanation = loaded.make_inference().explain(loaded.model, loaded.processor.read(image), label)
    explanation.path = path_of(image)
    return explanation
