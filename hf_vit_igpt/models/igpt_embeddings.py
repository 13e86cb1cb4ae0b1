"""A palette iGPT's tokens: which pixels each position reads, and their embeddings."""

import torch
from torch import Tensor, nn

from .igpt_config import MASKED, IGPTConfig
from .igpt_order import Size, neighbour_positions
from .layers import with_std

# The neighbours that a position reads, as (row, column) offsets. The causal ones lie on earlier diagonals, so they
# suit either pixel order.
_CAUSAL_NEIGHBOURS = ((0, -1), (-1, -1), (-1, 0), (-1, 1), (0, -2))
_MASKED_NEIGHBOURS = ((0, 0), (0, -1), (-1, 0), (0, 1), (1, 0))


class PixelEmbeddings(nn.Module):
    def __init__(self, config: IGPTConfig) -> None:
        super().__init__()
        self.config = config
        num_ids = config.num_colors + 1  # the last id is the start token, which also stands for the image's outside
        self.colors = with_std(nn.Embedding(num_ids, config.hidden_size), 0.02)
        self.positions = None
        if config.attention_window is None:
            self.positions = with_std(nn.Embedding(config.num_pixels, config.hidden_size), 0.01)
        self.neighbours = None
        if config.reads_neighbours:  # one table for each neighbour but the first, which uses `colors`
            num_tables = len(_CAUSAL_NEIGHBOURS) - 1
            self.neighbours = with_std(nn.Embedding(num_tables * num_ids, config.hidden_size), 0.02)

    def sources(self, positions: Tensor, size: Size) -> Tensor:
        """The pixels that each position reads, (positions, neighbours). -1 lies outside the image."""
        is_masked = self.config.objective == MASKED
        if self.neighbours is None:
            return positions[:, None] if is_masked else positions[:, None] - 1
        return neighbour_positions(positions, _MASKED_NEIGHBOURS if is_masked else _CAUSAL_NEIGHBOURS, size)

    def forward(self, neighbour_ids: Tensor, positions: Tensor, is_hidden: Tensor | None = None) -> Tensor:
        """`neighbour_ids`, (batch, positions, neighbours), are at `sources`. Those with `is_hidden` add nothing."""
        colors = self.colors(neighbour_ids[..., :1])  # (batch, positions, neighbours, width)
        if self.neighbours is not None:
            others = neighbour_ids[..., 1:]
            table_starts = torch.arange(others.shape[-1], device=others.device) * self.colors.num_embeddings
            colors = torch.cat([colors, self.neighbours(others + table_starts)], dim=-2)
        if is_hidden is not None:
            colors = colors.masked_fill(is_hidden[..., None], 0.0)
        tokens = colors.sum(-2)
        return tokens if self.positions is None else tokens + self.positions(positions)
