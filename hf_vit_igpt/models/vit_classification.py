"""The ViT as an image classifier."""

from typing import Any

from torch import Tensor, nn

from .classifier import PooledClassifier
from .layers import output_layer, with_std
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


class PatchViTForImageClassification(PooledClassifier, PatchViTPreTrainedModel):
    _auto_class = "AutoModelForImageClassification"
    _classifier_fields = ("pooling", "norm_after_pooling", "num_hidden_layers")

    def __init__(self, config: PatchViTConfig) -> None:
        super().__init__(config)
        width = config.hidden_size
        self.vit = PatchViTModel(config)
        self.pool = AttentionPooling(width, config.num_attention_heads) if config.pooling == "attention" else None
        num_vectors = config.num_pooled_tokens + int(config.pools_patches)
        self.classifier = output_layer(num_vectors * width, config.num_labels)
        self.post_init()

    def _pooled(self, outputs: Any) -> Tensor:
        return outputs.pooler_output if self.pool is None else self.pool(outputs.last_hidden_state)
