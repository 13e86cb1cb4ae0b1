"""The ViT as an image classifier."""

from typing import Any

from torch import Tensor, nn
from transformers.modeling_outputs import ImageClassifierOutput
from transformers.utils import can_return_tuple

from .layers import output_layer, with_std
from .losses import classification_loss
from .vit import PatchViTModel, PatchViTPreTrainedModel
from .vit_config import PatchViTConfig


class AttentionPooling(nn.Module):
    """One learned query per head weighs the tokens, and each head averages its own slice of the channels.

    With a fixed query and a linear classifier after it, key and value matrices would add nothing but parameters.
    """

    def __init__(self, width: int, num_heads: int) -> None:
        super().__init__()
        self.queries = with_std(nn.Linear(width, num_heads, bias=False), 0.02 / width**0.5)  # starts as the mean

    def weights(self, tokens: Tensor) -> Tensor:
        return self.queries(tokens).softmax(1)  # (batch, tokens, heads)

    def forward(self, tokens: Tensor) -> Tensor:
        slices = tokens.unflatten(-1, (self.queries.out_features, -1))  # (batch, tokens, heads, head width)
        return (slices * self.weights(tokens)[..., None]).sum(1).flatten(1)


class PatchViTForImageClassification(PatchViTPreTrainedModel):
    _auto_class = "AutoModelForImageClassification"
    _classifier_fields = ("pooling", "norm_after_pooling", "num_hidden_layers")

    def __init__(self, config: PatchViTConfig) -> None:
        super().__init__(config)
        width = config.hidden_size
        self.vit = PatchViTModel(config)
        self.pool = AttentionPooling(width, config.num_attention_heads) if config.pooling == "attention" else None
        self.classifier = output_layer(2 * width if config.pooling == "cls_mean" else width, config.num_labels)
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        pixel_values: Tensor,
        labels: Tensor | None = None,
        *,
        smoothing: float = 0.0,
        class_weights: Tensor | None = None,
        **kwargs: Any,
    ) -> ImageClassifierOutput:
        outputs = self.vit(pixel_values, pooled_only=True, return_dict=True, **kwargs)
        logits = self.classifier(outputs.pooler_output if self.pool is None else self.pool(outputs.last_hidden_state))
        loss = None
        if labels is not None:
            loss = classification_loss(self.config, logits, labels, smoothing, class_weights)
        return ImageClassifierOutput(loss, logits, outputs.hidden_states, outputs.attentions)
