"""iGPT's tokens: which pixels each position reads, and the order in which positions come."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .base_config import height_and_width
from .igpt_config import MASKED, WAVEFRONT, IGPTConfig
from .layers import with_std

# The neighbours that a position reads, as (row, column) offsets. The causal ones lie on earlier diagonals, so they
# suit either pixel order.
_CAUSAL_NEIGHBOURS = ((0, -1), (-1, -1), (-1, 0), (-1, 1), (0, -2))
_MASKED_NEIGHBOURS = ((0, 0), (0, -1), (-1, 0), (0, 1), (1, 0))


def rows_and_columns(config: IGPTConfig, positions: Tensor) -> tuple[Tensor, Tensor]:
    width = height_and_width(config.image_size)[1]
    return positions // width, positions % width


def decoding_steps(config: IGPTConfig, positions: Tensor) -> Tensor:
    """The decoding step of each position. The pixels of one step are independent, given those of earlier steps."""
    rows, columns = rows_and_columns(config, positions)
    return 2 * rows + columns if config.pixel_order == WAVEFRONT else positions


def rotary_angles(config: IGPTConfig, positions: Tensor) -> dict[str, Any]:
    """The blocks' `angles` argument, if any. Half of a head's pairs rotate with the row, and half with the column."""
    if config.rotary_base is None:
        return {}
    num_frequencies = config.hidden_size // config.num_attention_heads // 4
    frequencies = config.rotary_base ** -(torch.arange(num_frequencies, device=positions.device) / num_frequencies)
    coordinates = torch.stack(rows_and_columns(config, positions), dim=-1)  # (positions, 2)
    angles = (coordinates[..., None] * frequencies).flatten(1)  # (positions, head width / 2)
    return {"angles": angles[None]}


class PixelEmbeddings(nn.Module):
    def __init__(self, config: IGPTConfig) -> None:
        super().__init__()
        self.config = config
        num_ids = config.num_colors + 1  # the last id is the start token, which also stands for the image's outside
        self.colors = with_std(nn.Embedding(num_ids, config.hidden_size), 0.02)
        self.positions = with_std(nn.Embedding(config.num_pixels, config.hidden_size), 0.01)
        self.neighbours = None
        if config.reads_neighbours:  # one table for each neighbour but the first, which uses `colors`
            num_tables = len(_CAUSAL_NEIGHBOURS) - 1
            self.neighbours = with_std(nn.Embedding(num_tables * num_ids, config.hidden_size), 0.02)

    def sources(self, positions: Tensor) -> Tensor:
        """The pixels that each position reads, (positions, neighbours). -1 lies outside the image."""
        is_masked = self.config.objective == MASKED
        if self.neighbours is None:
            return positions[:, None] if is_masked else positions[:, None] - 1
        height, width = height_and_width(self.config.image_size)
        offsets = torch.tensor(_MASKED_NEIGHBOURS if is_masked else _CAUSAL_NEIGHBOURS, device=positions.device)
        rows, columns = rows_and_columns(self.config, positions)
        rows = rows[:, None] + offsets[:, 0]
        columns = columns[:, None] + offsets[:, 1]
        is_inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
        return (rows * width + columns).where(is_inside, -1)

    def read(self, pixels: Tensor, sources: Tensor) -> Tensor:
        """The colour ids at `sources`, as (batch, positions, neighbours)."""
        return F.pad(pixels, (0, 1), value=self.config.start_token_id)[:, sources]

    def forward(self, ids: Tensor, positions: Tensor, is_hidden: Tensor | None = None) -> Tensor:
        """`ids` come from `read`. Those where `is_hidden` is true add nothing."""
        colors = self.colors(ids[..., :1])  # (batch, positions, neighbours, width)
        if self.neighbours is not None:
            table_starts = torch.arange(ids.shape[-1] - 1, device=ids.device) * self.colors.num_embeddings
            colors = torch.cat([colors, self.neighbours(ids[..., 1:] + table_starts)], dim=-2)
        if is_hidden is not None:
            colors = colors.masked_fill(is_hidden[..., None], 0.0)
        return colors.sum(-2) + self.positions(positions)
