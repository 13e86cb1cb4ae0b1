"""`Explanation`, and the attention map that any ViT can give."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from ...models.vit import PatchViTModel
from ...plots.attention import attention_overlay, plot_attention
from .results import Plotted, View


@dataclass(eq=False, kw_only=True)
class Explanation(Plotted):
    """Where a ViT looks. `heat`, (rows, columns), has a value for each patch of `image`, the part that it saw.

    `label` is the class that a classifier predicts, and `shown_label` the one whose evidence `heat` is.
    Of an iGPT, `heat` is each pixel's surprise in nats.
    """

    image: Image.Image = field(repr=False)
    heat: np.ndarray = field(repr=False)
    label: str | None = None
    shown_label: str | None = None
    path: str | None = None
    output: str | None = None

    def plot(self) -> Image.Image:
        return plot_attention(self.image, self.heat, self.label, self.shown_label)

    def view(self) -> View:
        """What the demo page shows."""
        caption = f"Evidence for {self.shown_label}" if self.shown_label else "Attention rollout"
        tinted = attention_overlay(self.image, self.heat, self.shown_label)
        return View([("What the model saw", self.image), (f"{caption} (brighter is more)", tinted)])

    def to_dict(self) -> dict[str, Any]:
        record = {"path": self.path, "output": self.output, "label": self.label, "shown_label": self.shown_label}
        return {name: value for name, value in record.items() if value is not None}


def attention_rollout(attentions: Sequence[Tensor], readout: Tensor) -> Tensor:
    """How much of each input token reaches a mix of output tokens, both (batch, tokens); Abnar and Zuidema, 2020.

    Each layer's (batch, heads, tokens, tokens) weights are averaged over heads, and with the residual path.
    """
    flow = readout[:, None]  # (batch, 1, tokens)
    for weights in reversed(attentions):
        flow = (flow + flow @ weights.float().mean(1)) / 2
    return flow[:, 0]


def pooled_attention(backbone: PatchViTModel, pixel_values: Tensor) -> Tensor:
    """The attention rollout, (1, tokens), from the tokens that the model's pooling reads."""
    config = backbone.config
    outputs = backbone(pixel_values, output_attentions=True)
    readout = pixel_values.new_zeros(outputs.last_hidden_state.shape[:2])
    if config.pools_patches:
        num_patches = readout.shape[1] - config.num_prefix_tokens
        readout[:, config.num_prefix_tokens :] = 1 / num_patches
    readout[:, : config.num_pooled_tokens] = 1
    return attention_rollout(outputs.attentions, readout / readout.sum())
