"""Where in an image a ViT classifier finds the evidence for a class."""

import torch
from torch import Tensor

from ..base.inference import Model

_NUM_LAYERS_READ = 4  # the last ones


@torch.enable_grad()
def class_evidence(model: Model, pixel_values: Tensor, class_id: int | None) -> tuple[Tensor, Tensor]:
    """The evidence in each token, (1, tokens), and the logits. Without `class_id`, it is for the predicted class.

    A token counts where more attention to it would raise the class above the others. That is the gradient of each
    attention weight times the weight, as in Chefer, Gur and Wolf (2021).
    """
    outputs = model(pixel_values.clone().requires_grad_(), output_attentions=True)
    logits = outputs.logits[0].float()
    attentions = outputs.attentions[-_NUM_LAYERS_READ:]  # each (1, heads, queries, keys)
    target = logits[logits.argmax() if class_id is None else class_id]
    if len(logits) > 1:
        target = target - logits.mean()
    gradients = torch.autograd.grad(target, attentions)
    by_layer = [(gradient * weights).sum((1, 2)) for gradient, weights in zip(gradients, attentions, strict=True)]
    return torch.stack(by_layer).sum(0).clamp(min=0).detach(), logits.detach()
