"""What a full-colour iGPT reads: the values of the earlier pixels around a position, and not a table of ids."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from .igpt_colors import MAX_LEVEL, decorrelate, unpack_colors
from .igpt_config import IGPTConfig
from .igpt_order import Size, neighbour_positions
from .layers import GatedMLP, RMSNorm, with_std

# The pixels of a 7x7 square that lie on earlier diagonals than its centre, and so suit either pixel order.
# They are (row, column) offsets, nearest first: the upper pixel, and then the left one.
_EARLIER = [(row, column) for row in range(-3, 1) for column in range(-3, 4) if 2 * row + column < 0]
NEIGHBOURS = tuple(sorted(_EARLIER, key=lambda offset: offset[0] ** 2 + offset[1] ** 2))
NEIGHBOURHOOD_RADIUS = 3
_NUM_NEAREST = 10  # the neighbours that measure the local contrast
_NUM_EDGE_FLAGS = 6  # so many neighbours are enough to tell where the image ends
_TYPICAL_LOG_CONTRAST = (2.3, 1.2, 1.2, 2.3)  # of photos, for each decorrelated channel


@dataclass(frozen=True)
class Neighbourhood:
    """Values are in levels, from 0 to 255. Positions are the last axis, along which the arithmetic is vectorised."""

    reference: Tensor  # (batch, channels, positions): the mean of the upper and the left pixel
    differences: Tensor  # (batch, channels, neighbours, positions): from the reference; 0 outside the image
    is_inside: Tensor  # (batch, neighbours, positions), as 0 or 1
    decorrelated: Tensor  # the differences, after `decorrelate`
    contrast: Tensor  # (batch, channels, positions): the mean size of the nearest of those, plus one

    @classmethod
    def from_ids(cls, config: IGPTConfig, neighbour_ids: Tensor) -> "Neighbourhood":
        """`neighbour_ids` is (batch, positions, neighbours), with the start token for what lies outside the image."""
        ids = neighbour_ids.transpose(1, 2).contiguous()
        is_inside = (ids != config.start_token_id).float()
        levels = unpack_colors(ids, config.color_channels, dim=1)  # the start token unpacks to zeros
        num_adjacent = is_inside[:, None, :2].sum(2)
        reference = torch.where(num_adjacent > 0, levels[:, :, :2].sum(2) / num_adjacent.clamp(min=1), MAX_LEVEL / 2)
        differences = (levels - reference[:, :, None]) * is_inside[:, None]
        decorrelated = decorrelate(differences)
        return cls(
            reference=reference,
            differences=differences,
            is_inside=is_inside,
            decorrelated=decorrelated,
            contrast=decorrelated[:, :, :_NUM_NEAREST].abs().mean(2) + 1,
        )

    @property
    def log_contrast(self) -> Tensor:
        """Centred on that of photos."""
        typical = self.contrast.new_tensor(_TYPICAL_LOG_CONTRAST[: self.contrast.shape[1]])
        return self.contrast.log() - typical[:, None]

    def features(self) -> Tensor:
        """(batch, positions, features). Dividing by the contrast makes a faint edge look like a strong one."""
        pattern = self.decorrelated / self.contrast[:, :, None]
        bounded = pattern / (1 + pattern.abs() / 4)
        parts = [bounded.flatten(1, 2), self.log_contrast, self.reference / 64 - 2, self.is_inside[:, :_NUM_EDGE_FLAGS]]
        return torch.cat(parts, dim=1).transpose(1, 2)


class _StemLayer(GradientCheckpointingLayer):
    def __init__(self, config: IGPTConfig) -> None:
        super().__init__()
        self.norm = RMSNorm(config.hidden_size, config.layer_norm_eps)
        self.mlp = GatedMLP(config.hidden_size, 2 * config.hidden_size, "silu")

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden + self.mlp(self.norm(hidden))


class ColorEmbeddings(nn.Module):
    """A linear map of the neighbourhood, and then a stem of MLPs. On a CPU those learn faster than attention."""

    def __init__(self, config: IGPTConfig) -> None:
        super().__init__()
        self.config = config
        num_features = config.color_channels * (len(NEIGHBOURS) + 2) + _NUM_EDGE_FLAGS
        self.projection = with_std(nn.Linear(num_features, config.hidden_size), (3 * num_features) ** -0.5)
        self.stem = nn.Sequential(*(_StemLayer(config) for _ in range(config.num_stem_layers)))
        self.positions = None
        if config.attention_window is None:
            self.positions = with_std(nn.Embedding(config.num_pixels, config.hidden_size), 0.01)

    @property
    def hidden_layers(self) -> list[nn.Module]:
        """Those that Muon trains."""
        return [self.projection, self.stem]

    def sources(self, positions: Tensor, size: Size) -> Tensor:
        """The pixels that each position reads, (positions, neighbours). -1 lies outside the image."""
        return neighbour_positions(positions, NEIGHBOURS, size)

    def forward(self, neighbour_ids: Tensor, positions: Tensor) -> Tensor:
        features = Neighbourhood.from_ids(self.config, neighbour_ids).features()
        tokens = self.stem(self.projection(features.to(self.projection.weight.dtype).contiguous()))
        return tokens if self.positions is None else tokens + self.positions(positions)
