"""`explain`: attention rollout (Abnar and Zuidema, 2020) drawn over a picture."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..models.images import to_pil
from ..models.vit import PatchViTModel
from ..models.vit_classification import PatchViTForImageClassification
from ..plots.attention import plot_attention
from .opening import ModelSource, open_as_saved
from .sampling import picture_path


def attention_rollout(attentions: Sequence[Tensor], readout: Tensor) -> Tensor:
    """How much of each input token reaches a mix of output tokens, both (batch, tokens).

    Each layer's (batch, heads, tokens, tokens) weights are averaged over heads, and with the residual path.
    """
    flow = readout[:, None]
    for weights in reversed(attentions):
        flow = (flow + flow @ weights.float().mean(1)) / 2
    return flow[:, 0]


def _readout(model: Any, tokens: Tensor) -> Tensor:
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


@torch.no_grad()
def explain(model: ModelSource, image: str | os.PathLike, output: str | os.PathLike) -> dict[str, Any]:
    if not Path(image).is_file():
        raise FileNotFoundError(f"{image} is not a file")
    path = picture_path(output)
    network, processor = open_as_saved(model)
    backbone = network.base_model
    if not isinstance(backbone, PatchViTModel):
        raise ValueError(f"explain draws a ViT's attention, but {model} is a {type(network).__name__}")
    picture = processor.read(image)
    frame = processor.frame(picture)
    pixel_values = processor.encode([frame])["pixel_values"].to(network.device)
    outputs = backbone(pixel_values, output_attentions=True)
    flow = attention_rollout(outputs.attentions, _readout(network, outputs.last_hidden_state))
    heat = backbone.as_grid(flow[..., None], pixel_values)[0, 0]  # (rows, columns)

    record: dict[str, Any] = {"path": str(image), "output": str(path)}
    if isinstance(network, PatchViTForImageClassification):
        record["label"] = network.config.class_names[int(network(pixel_values).logits.argmax())]
    # A model that crops never saw the margins, so they are not drawn.
    plot_attention(
        to_pil(frame if processor.do_center_crop else picture), heat.cpu().numpy(), record.get("label"), path
    )
    return record
