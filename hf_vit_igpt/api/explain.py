"""`explain`: the evidence for a class, a backbone's attention or an iGPT's surprise, drawn over an image."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..data.decoding import Decoded, path_of
from ..data.files import expand_path
from ..data.labels import format_list
from ..global_state import restore_global_state
from ..models.base_processor import VisionImageProcessor
from ..models.errors import InputError
from ..models.igpt_sampling import evaluation_mode
from ..models.images import to_pil
from ..models.vit import PatchViTModel
from ..models.vit_classification import PatchViTForImageClassification
from ..outputs.files import output_file
from ..outputs.folders import OutputFolder, save
from ..plots.attention import plot_attention, plot_surprise
from ..tasks.next_pixel import NextPixelInference
from ..tasks.results import Plotted
from ..tasks.task import Model
from .loading import Device, ModelSource, load_model

_LAYERS_READ = 4
_LARGEST_SIDE = 1024


@dataclass(eq=False)
class Explanation(Plotted):
    """Where a ViT looks. `heat`, (rows, columns), has a value for each patch of `image`, the part that it saw.

    `label` is the class that a classifier predicts, and `shown_label` the one whose evidence `heat` is.
    Of an iGPT, `heat` is each pixel's surprise in nats.
    """

    image: Image.Image = field(repr=False)
    heat: np.ndarray = field(repr=False)
    label: str | None
    path: str | None
    output: str | None
    shown_label: str | None = None
    _is_surprise: bool = field(default=False, repr=False)

    def plot(self) -> Image.Image:
        if self._is_surprise:
            return plot_surprise(self.image, self.heat)
        return plot_attention(self.image, self.heat, self.label, self.shown_label)

    def to_dict(self) -> dict[str, Any]:
        return {
            name: value
            for name in ("path", "output", "label", "shown_label")
            if (value := getattr(self, name)) is not None
        }


def attention_rollout(attentions: Sequence[Tensor], readout: Tensor) -> Tensor:
    """How much of each input token reaches a mix of output tokens, both (batch, tokens); Abnar and Zuidema, 2020.

    Each layer's (batch, heads, tokens, tokens) weights are averaged over heads, and with the residual path.
    """
    flow = readout[:, None]
    for weights in reversed(attentions):
        flow = (flow + flow @ weights.float().mean(1)) / 2
    return flow[:, 0]


def _attention(backbone: PatchViTModel, pixel_values: Tensor) -> Tensor:
    """(1, tokens), for the tokens that the model's pooling reads."""
    outputs, config = backbone(pixel_values, output_attentions=True), backbone.config
    weights = pixel_values.new_zeros(outputs.last_hidden_state.shape[:2])
    if config.pools_patches:
        weights[:, config.num_prefix_tokens :] = 1 / (weights.shape[1] - config.num_prefix_tokens)
    weights[:, : config.num_pooled_tokens] = 1
    return attention_rollout(outputs.attentions, weights / weights.sum())


@torch.enable_grad()
def class_evidence(model: Model, pixel_values: Tensor, index: int | None) -> tuple[Tensor, Tensor]:
    """(1, tokens), and the logits. A token counts where more attention to it would raise the class above the others.

    That is the gradient of each attention weight times the weight, as in Chefer, Gur and Wolf (2021).
    """
    outputs = model(pixel_values.clone().requires_grad_(), output_attentions=True)
    logits, maps = outputs.logits[0].float(), outputs.attentions[-_LAYERS_READ:]
    chosen = logits[logits.argmax() if index is None else index]
    gradients = torch.autograd.grad(chosen - logits.mean() * (len(logits) > 1), maps)
    parts = [(gradient * weights).sum((1, 2)) for gradient, weights in zip(gradients, maps, strict=True)]
    return torch.stack(parts).sum(0).clamp(min=0).detach(), logits.detach()


def _surprise(network: Model, inference: NextPixelInference, image: Any) -> Explanation:
    tokens = inference.inputs(network, [Decoded(None, inference.processor.read(image))])["input_ids"]
    with evaluation_mode(network):
        heat = inference.surprise(network, tokens).view(inference.processor.output_size or ()).cpu().numpy()
    return Explanation(inference.processor.decode(tokens)[0], heat, None, path_of(image), None, None, True)


def _explain(network: Model, processor: VisionImageProcessor, image: Any, label: str | None) -> Explanation:
    pixels, names, predicted = processor.read(image), network.config.class_names, None
    frame = network.config.resize_to_patches(processor.resize_and_crop(pixels))
    pixel_values = processor.encode([frame])["pixel_values"].to(network.device)
    with evaluation_mode(network):
        if isinstance(network, PatchViTForImageClassification) and network.config.num_hidden_layers:
            values, logits = class_evidence(network, pixel_values, None if label is None else names.index(label))
            predicted = names[int(logits.argmax())]
            label = label or (predicted if values[:, network.config.num_prefix_tokens :].any() else None)
        if label is None:  # there is no class, or no patch speaks for it
            values = _attention(network.base_model, pixel_values)
    heat = network.base_model.as_grid(values[..., None], pixel_values)[0, 0].float().cpu().numpy()
    seen = to_pil(frame if processor.do_center_crop else pixels)  # a model that crops never saw the margins
    seen.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE))
    return Explanation(seen, heat, predicted, path_of(image), None, label)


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
    images, is_folder = expand_path(image) if is_path else [image], is_path and os.path.isdir(os.path.expanduser(image))
    names = [f"{each.relative_to(Path(image).expanduser())}.explained.png" for each in images] if is_folder else []
    if folder := is_folder and output and OutputFolder(output):
        folder.check(names)
    path = not is_folder and output and output_file(output, images)
    network, processor, task = load_model(model, processor, device)
    inference = task and task.inference(network.config, processor)
    if not isinstance(network.base_model, PatchViTModel) and not isinstance(inference, NextPixelInference):
        raise InputError(
            f"explain shows a ViT's attention or a pixel model's surprise, but this is a {type(network).__name__}"
        )
    classes = network.config.class_names if isinstance(network, PatchViTForImageClassification) else []
    if label is not None and label not in classes:
        raise InputError(
            f"label={label!r} is not among the model's classes: {format_list(classes) or 'it is no classifier'}"
        )
    explanations = []
    for index, each in enumerate(images):
        explanation = (
            _surprise(network, inference, each)
            if isinstance(inference, NextPixelInference)
            else _explain(network, processor, each, label)
        )
        explanations.append(explanation)
        if folder:
            explanation.output = str(folder.path / names[index])
            folder.add({names[index]: explanation.plot()})
        elif path:
            explanation.output = str(path)
            save(path, explanation.plot())
    return explanations if is_folder else explanations[0]
