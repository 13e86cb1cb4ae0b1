"""What a run measures for the `fast` mode of `optimize`. It holds statistics, and no image."""

import torch
from torch import nn
from transformers import initialization


class SpeedProfile(nn.Module):
    """It is valid only for the weights whose hash is `fingerprint`, and `optimize` ignores it for any others."""

    def __init__(self, num_channels: int) -> None:
        super().__init__()
        # The minimum, mean and maximum of each input channel of the blocks' linear layers.
        self.ranges = nn.Buffer(torch.zeros(3, num_channels, dtype=torch.float32))
        # How far the number of tokens can be reduced: the fields of a `TokenReduction`.
        self.reduction = nn.Buffer(torch.zeros(4, dtype=torch.int64))
        self.fingerprint = nn.Buffer(torch.zeros(32, dtype=torch.uint8))

    def initialize(self) -> None:
        """A profile whose tensors were not loaded matches no weights."""
        for buffer in self.buffers():
            initialization.zeros_(buffer)
