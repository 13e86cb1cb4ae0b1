"""`explain`: attention rollout (Abnar and Zuidema, 2020) drawn over an image."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from ..data.decoding import path_of
from ..models.base_processor import VisionImageProcessor
from ..models.errors import InputError, NotFoundError
from ..models.igpt_sampling import inference
from ..models.images import to_pil
from ..models.vit import PatchViTModel
from ..models.vit_classification import PatchViTForImageClassification
from ..outputs.files import output_file
from ..outputs.folders import save
from ..plots.attention import plot_attention
from ..tasks.results import Plotted
from ..tasks.task import Model
from .loading import Device, ModelSource, load_model
from .process_state import leaving_no_trace


@dataclass(eq=False)
class Explanation(Plotted):
    """Where a ViT looks. `heat`, (rows, columns), has a value for each patch of `image`, the part that it saw."""

    image: Image.Image = field(repr=False)
    heat: np.ndarray = field(repr=False)
    label: str | None
    path: str | None
    output: str | None

    def plot(self) -> Image.Image:
        return plot_attention(self.image, self.heat, self.label)

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name in ("path", "output", "label") if (value := getattr(self, name)) is not None}


def attention_rollout(attentions: Sequence[Tensor], readout: Tensor) -> Tensor:
    """How much of each input token reaches a mix of output tokens, both (batch, tokens).

    Each layer's (batch, heads, tokens, tokens) weights are averaged over heads, and with the residual path.
    """
    flow = readout[:, None]
    for weights in reversed(attentions):
        flow = (flow + flow @ weights.float().mean(1)) / 2
    return flow[:, 0]


def _readout(model: Model, tokens: Tensor) -> Tensor:
    """The weight that the model's pooling gives each output token."""
    if getattr(model, "pool", None) is not None:
        return model.pool.weights(tokens).mean(-1)
    weights = tokens.new_zeros(tokens.shape[:2])
    pooling, first_patch = model.config.pooling, model.config.num_prefix_tokens
    if pooling != "cls":
        weights[:, first_patch:] = 1 / (tokens.shape[1] - first_patch)
    if pooling in ("cls", "cls_mean"):
        weights[:, 0] = 1
    return weights / weights.sum(1, keepdim=True)


@leaving_no_trace()
def explain(
    model: ModelSource,
    image: Any,
    output: str | os.PathLike | None = None,
    *,
    processor: VisionImageProcessor | None = None,
    device: Device = None,
) -> Explanation:
    """A ViT's attention over one image.

    Args:
        model: As for `Predictor`, with `processor` and `device`; or a `Predictor`.
        image: A path, a file's bytes, a PIL image, an array or a tensor.
        output: A file for the plot.
    """
    if isinstance(image, str | os.PathLike) and not os.path.isfile(image):
        raise NotFoundError(f"{image} is not a file")
    path = output and output_file(output, [image])
    network, processor, _ = load_model(model, processor, device)
    backbone, label = network.base_model, None
    if not isinstance(backbone, PatchViTModel):
        raise InputError(f"explain shows a ViT's attention, but this model is a {type(network).__name__}")
    pixels = processor.read(image)
    frame = network.config._fitted(processor.frame(pixels))
    pixel_values = processor.encode([frame])["pixel_values"].to(network.device)
    with inference(network):
        outputs = backbone(pixel_values, output_attentions=True)
        flow = attention_rollout(outputs.attentions, _readout(network, outputs.last_hidden_state))
        if isinstance(network, PatchViTForImageClassification):
            label = network.config.class_names[int(network(pixel_values).logits.argmax())]
    heat = backbone.as_grid(flow[..., None], pixel_values)[0, 0].cpu().numpy()
    seen = to_pil(frame if processor.do_center_crop else pixels)  # a model that crops never saw the margins
    explanation = Explanation(seen, heat, label, path_of(image), str(path) if path else None)
    if path:
        save(path, explanation.plot())
    return explanation
