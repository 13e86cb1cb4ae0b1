"""Where iGPT's pixels lie, and the order in which they come. A position counts pixels row by row."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .igpt_config import WAVEFRONT, IGPTConfig

Size = tuple[int, int]  # height and width


def rows_and_columns(positions: Tensor, size: Size) -> tuple[Tensor, Tensor]:
    return positions // size[1], positions % size[1]


def decoding_steps(config: IGPTConfig, positions: Tensor, size: Size) -> Tensor:
    """The decoding step of each position. The pixels of one step are independent, given those of earlier steps."""
    rows, columns = rows_and_columns(positions, size)
    return 2 * rows + columns if config.pixel_order == WAVEFRONT else positions


def neighbour_positions(positions: Tensor, offsets: Sequence[tuple[int, int]], size: Size) -> Tensor:
    """The pixels at (row, column) `offsets` from each position, as (positions, offsets). -1 lies outside the image."""
    row_offsets, column_offsets = torch.tensor(offsets, device=positions.device).unbind(1)
    rows, columns = rows_and_columns(positions[:, None], size)
    rows = rows + row_offsets
    columns = columns + column_offsets
    is_inside = (rows >= 0) & (rows < size[0]) & (columns >= 0) & (columns < size[1])
    return (rows * size[1] + columns).where(is_inside, -1)


def rotary_angles(config: IGPTConfig, positions: Tensor, size: Size) -> dict[str, Any]:
    """The blocks' `angles` argument, if any. Half of a head's pairs rotate with the row, and half with the column."""
    if config.rotary_base is None:
        return {}
    num_frequencies = config.hidden_size // config.num_attention_heads // 4
    frequencies = config.rotary_base ** -(torch.arange(num_frequencies, device=positions.device) / num_frequencies)
    coordinates = torch.stack(rows_and_columns(positions, size), dim=-1)  # (positions, 2)
    angles = (coordinates[..., None] * frequencies).flatten(1)  # (positions, head width / 2)
    return {"angles": angles[None]}
