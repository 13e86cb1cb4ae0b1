"""bf16 for models that have no engine of their own."""

from types import MethodType

import torch
from accelerate.utils import convert_outputs_to_fp32

from ..models.base_model import VisionPreTrainedModel


def run_in_bf16(model: VisionPreTrainedModel) -> None:
    """Products are computed in bf16, and outputs come back in float32."""
    for name in model._inference_methods:
        method = torch.autocast(model.device.type, torch.bfloat16)(getattr(type(model), name))
        setattr(model, name, MethodType(convert_outputs_to_fp32(method), model))  # a deep copy binds it anew
