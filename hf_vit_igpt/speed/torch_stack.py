"""A stack of blocks, run by PyTorch: for bf16, and on accelerators."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from ..models.base_model import VisionPreTrainedModel
from ..models.layers import run_blocks
from .merging import Merging, run_blocks_with_merging


class TorchStack:
    """In bf16 only the matrix products are rounded. Norms and the residual stream keep the model's precision."""

    def __init__(self, backbone: VisionPreTrainedModel, bf16: bool = False, merging: Merging | None = None) -> None:
        self.blocks = backbone.blocks
        self.bf16 = bf16
        self.merging = merging
        if bf16:
            self.blocks = copy.deepcopy(self.blocks)
            for layer in self.blocks.modules():
                if isinstance(layer, nn.Linear):
                    layer.bfloat16()  # or autocast would round the weights again in every call

    def __call__(self, hidden: Tensor, num_needed: int | None = None, **options: Any) -> Tensor:
        with torch.autocast(hidden.device.type, torch.bfloat16, enabled=self.bf16, cache_enabled=False):
            if self.merging is not None and num_needed == self.merging.num_needed:
                return run_blocks_with_merging(self.blocks, hidden, self.merging)
            return run_blocks(self.blocks, hidden, num_needed, **options)
