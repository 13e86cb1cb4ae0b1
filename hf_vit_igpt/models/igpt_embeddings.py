"""iGPT's tokens: which pixels each position reads, and the order in which positions come."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .base_config import height_and_width
from .igpt_config import MASKED, WAVEFRONT, IGPTConfig
from .layers import with_std

# (rows, columns) from a position. The causal ones lie on earlier diagonals, so they suit either order.
_CAUSAL_READS = ((0, -1), (-1, -1), (-1, 0), (-1, 1), (0, -2))
_MASKED_READS = ((0, 0), (0, -1), (-1, 0), (0, 1), (1, 0))


def rows_and_columns(config: IGPTConfig, positions: Tensor) -> tuple[Tensor, Tensor]:
    width = height_and_width(config.image_size)[1]
    return positions // width, positions % width


def turns(config: IGPTConfig, positions: Tensor) -> Tensor:
    """When each position is sampled. Those of one turn are independent, given the pixels of the turns before."""
    rows, columns = rows_and_columns(config, positions)
    return 2 * rows + columns if config.pixel_order == WAVEFRONT else positions


def rotary_angles(config: IGPTConfig, positions: Tensor) -> dict[str, Any]:
    """As an option of the blocks. Half of a head's pairs turn with the row, and half with the column."""
    if config.rotary_base is None:
        return {}
    count = config.hidden_size // config.num_attention_heads // 4
    frequencies = config.rotary_base ** -(torch.arange(count, device=positions.device) / count)
    return {
        "angles": (torch.stack(rows_and_columns(config, positions), dim=-1)[..., None] * frequencies).flatten(1)[None]
    }


class PixelEmbeddings(nn.Module):
    def __init__(self, config: IGPTConfig) -> None:
        super().__init__()
        self.config, num_ids, width = config, config.num_colors + 1, config.hidden_size
        self.colors = with_std(nn.Embedding(num_ids, width), 0.02)  # the last id is the start, and what lies outside
        self.positions = with_std(nn.Embedding(config.num_pixels, width), 0.01)
        self.neighbours = None
        if config.reads_neighbours:  # a table for each place but the first, which `colors` serves
            self.neighbours = with_std(nn.Embedding((len(_CAUSAL_READS) - 1) * num_ids, width), 0.02)

    def sources(self, positions: Tensor) -> Tensor:
        """The pixels that each position reads, (positions, places). -1 lies outside the image."""
        is_masked = self.config.objective == MASKED
        if self.neighbours is None:
            return positions[:, None] - int(not is_masked)
        height, width = height_and_width(self.config.image_size)
        offsets = torch.tensor(_MASKED_READS if is_masked else _CAUSAL_READS, device=positions.device)
        rows, columns = (
            own[:, None] + offset
            for own, offset in zip(rows_and_columns(self.config, positions), offsets.T, strict=True)
        )
        return (rows * width + columns).where((rows >= 0) & (rows < height) & (columns >= 0) & (columns < width), -1)

    def read(self, pixels: Tensor, sources: Tensor) -> Tensor:
        """(batch, positions, places)."""
        return F.pad(pixels, (0, 1), value=self.config.start_token_id)[:, sources]

    def forward(self, ids: Tensor, positions: Tensor, hidden: Tensor | None = None) -> Tensor:
        """`ids` are what `read` gives. Those that are `hidden` add nothing."""
        colors = self.colors(ids[..., :1])  # (batch, positions, places, width)
        if self.neighbours is not None:
            tables = torch.arange(ids.shape[-1] - 1, device=ids.device) * self.colors.num_embeddings
            colors = torch.cat([colors, self.neighbours(ids[..., 1:] + tables)], dim=-2)
        if hidden is not None:
            colors = colors.masked_fill(hidden[..., None], 0.0)
        return colors.sum(-2) + self.positions(positions)
