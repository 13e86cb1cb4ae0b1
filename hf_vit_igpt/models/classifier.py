"""The forward pass that the classifiers of `pixel_values` share."""

from typing import Any

from torch import Tensor
from transformers.modeling_outputs import ImageClassifierOutput
from transformers.utils import can_return_tuple

from .losses import classification_loss


class PooledClassifier:
    """For a model with a linear `classifier` on what `_pooled` takes from its backbone's outputs."""

    def _pooled(self, outputs: Any) -> Tensor:
        return outputs.pooler_output

    @can_return_tuple
    def forward(
        self: Any,
        pixel_values: Tensor | None = None,
        labels: Tensor | None = None,
        *,
        smoothing: float = 0.0,
        class_weights: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
        **kwargs: Any,
    ) -> ImageClassifierOutput:
        outputs = self.base_model(pixel_values, pooled_only=True, return_dict=True, **kwargs)
        logits = self.config.to_target_units(self.classifier(self._pooled(outputs)))
        loss = None
        if labels is not None:
            loss = classification_loss(self.config, logits, labels, smoothing, class_weights, num_items_in_batch)
        return ImageClassifierOutput(
            loss=loss, logits=logits, hidden_states=outputs.hidden_states, attentions=outputs.attentions
        )
