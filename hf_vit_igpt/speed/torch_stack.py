"""A stack of blocks, run by PyTorch: for bf16, and on accelerators."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from ..models.base_model import VisionPreTrainedModel
from ..models.layers import run_blocks


class TorchStack:
    """In bf16 only the matrix products are rounded. Norms and the residual stream keep the model's precision."""

    def __init__(self, backbone: VisionPreTrainedModel, bf16: bool = False) -> None:
        self.blocks = backbone.blocks
        self.bf16 = bf16
        if bf16:
            self.blocks = copy.deepcopy(self.blocks)
            for layer in self.blocks.modules():
                if isinstance(layer, nn.Linear):
                    layer.bfloat16()  # or autocast would round the weights again in every call

    def autocast(self, device: torch.device) -> torch.autocast:
        return torch.autocast(device.type, torch.bfloat16, enabled=self.bf16, cache_enabled=False)

    def __call__(self, hidden: Tensor, num_needed: int | None = None, **options: Any) -> Tensor:
        with self.autocast(hidden.device):
            return run_blocks(self.blocks, hidden, num_needed, **options)
