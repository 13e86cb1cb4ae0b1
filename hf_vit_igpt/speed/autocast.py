"""bf16 for models that have no engine of their own."""

from types import MethodType
from typing import Any

import torch
from accelerate.utils import convert_outputs_to_fp32


def run_in_bf16(model: Any) -> None:
    """Products are computed in bf16, and outputs come back in float32."""
    forward = torch.autocast(model.device.type, torch.bfloat16)(type(model).forward)
    model.forward = MethodType(convert_outputs_to_fp32(forward), model)  # a deep copy binds it anew
