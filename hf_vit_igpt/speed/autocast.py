"""bf16 for models that have no engine of their own."""

from types import MethodType

import torch
from accelerate.utils import convert_outputs_to_fp32

from ..models.base_model import VisionPreTrainedModel


def run_in_bf16(model: VisionPreTrainedModel) -> None:
    """Make the model compute its matrix products in bf16, and return its outputs in float32."""
    for name in model._inference_methods:
        autocast = torch.autocast(model.device.type, torch.bfloat16)
        function = convert_outputs_to_fp32(autocast(getattr(type(model), name)))
        # A deep copy of the model binds a method to the copy. A closure would go on calling the original.
        setattr(model, name, MethodType(function, model))
