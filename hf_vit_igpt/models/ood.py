"""The out-of-distribution (OOD) detector that a trained classifier carries."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import initialization

from .calibration import Float32Buffers


class OODDetector(Float32Buffers):
    """Flags features that the principal components of the training features reconstruct badly.

    `directions`, (directions, features), holds those components as orthonormal rows. Both buffers stay in float32
    when the model is cast: similarities lie close to 1, where half precision is too coarse to compare them.
    """

    def __init__(self, directions: Tensor, threshold: float | Tensor) -> None:
        super().__init__()
        self.directions = nn.Buffer(directions.detach().float().clone(memory_format=torch.contiguous_format))
        self.threshold = nn.Buffer(directions.new_empty((), dtype=torch.float32).fill_(threshold))

    def initialize(self) -> None:
        """A detector whose tensors were not loaded flags nothing."""
        initialization.zeros_(self.directions)
        initialization.zeros_(self.threshold)

    def similarity(self, features: Tensor) -> Tensor:
        """The cosine between each row of (batch, features) and its projection onto the directions, as (batch,)."""
        unit_vectors = F.normalize(features.to(self.directions))
        with torch.autocast(unit_vectors.device.type, enabled=False):
            return F.linear(unit_vectors, self.directions).norm(dim=1)

    def forward(self, features: Tensor) -> Tensor:
        """True for each row of (batch, features) that is out of distribution."""
        return self.similarity(features) < self.threshold
