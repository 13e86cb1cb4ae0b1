"""Attention within square windows, whose cost is linear in the number of pixels.

Every other block shifts its windows by half their side, so that information crosses their borders (Liu et al., 2021).
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .igpt_config import MASKED, WAVEFRONT, IGPTConfig
from .igpt_order import Size, decoding_steps, rotary_angles, rows_and_columns
from .layers import SelfAttention


def _window_side(config: IGPTConfig) -> int:
    assert config.attention_window is not None
    return config.attention_window


def window_shifts(side: int) -> tuple[int, int]:
    """How far up and to the left the windows lie, in the even blocks and in the odd ones."""
    return 0, side // 2


def _split(tokens: Tensor, size: Size, side: int, shift: int) -> Tensor:
    """From (batch, pixels, width) to (batch * windows, side * side, width).

    Zeros pad the image to whole windows. Shifted windows wrap around its edges, and the mask keeps their parts apart.
    """
    grid = tokens.unflatten(1, size)
    if size[0] % side or size[1] % side:
        grid = F.pad(grid, (0, 0, 0, -size[1] % side, 0, -size[0] % side))
    if shift:
        grid = grid.roll((shift, shift), (1, 2))
    windows = grid.unflatten(2, (-1, side)).unflatten(1, (-1, side)).transpose(2, 3)
    return windows.reshape(-1, side * side, tokens.shape[-1])


def _join(windows: Tensor, size: Size, side: int, shift: int) -> Tensor:
    """The inverse of `_split`."""
    num_rows, num_columns = ((length + side - 1) // side for length in size)
    width = windows.shape[-1]
    grid = windows.reshape(-1, num_rows, num_columns, side, side, width).transpose(2, 3)
    grid = grid.reshape(-1, num_rows * side, num_columns * side, width)
    if shift:
        grid = grid.roll((-shift, -shift), (1, 2))
    return grid[:, : size[0], : size[1]].flatten(1, 2)


def window_options(config: IGPTConfig, size: Size, batch_size: int, device: torch.device) -> dict[str, Any]:
    """The keyword arguments of `WindowAttention` for whole images."""
    side = _window_side(config)
    positions = torch.arange(size[0] * size[1], device=device)
    rows, columns = rows_and_columns(positions, size)
    steps = torch.zeros_like(positions) if config.objective == MASKED else decoding_steps(config, positions, size)
    masks = []
    for shift in window_shifts(side):
        numbers = 1 + (rows + shift) // side * (size[1] + 1) + (columns + shift) // side  # 0 is left for the padding
        split = _split(torch.stack([numbers, steps], dim=-1)[None], size, side, shift)
        window_numbers, window_steps = split.unbind(-1)  # each (windows, side * side)
        is_same_window = window_numbers[:, :, None] == window_numbers[:, None]
        is_visible = is_same_window & (window_steps[:, :, None] >= window_steps[:, None])
        masks.append(is_visible[:, None].repeat(batch_size, 1, 1, 1))
    # Rotary attention depends only on offsets, so all windows can use the angles of the first.
    angles = rotary_angles(config, torch.arange(side * side, device=device), (side, side))
    return {"window_masks": masks, "size": size, **angles}


def window_margin(config: IGPTConfig, reach: int) -> int:
    """A whole number of windows, beyond which no pixel affects a position that itself reads `reach` pixels far."""
    side = _window_side(config)
    distance = reach + side + config.num_hidden_layers * (side - side // 2)
    return math.ceil(distance / side) * side


class WindowAttention(SelfAttention):
    """Its attention weights are (batch * windows, heads, side * side, side * side)."""

    def __init__(self, width: int, num_heads: int, *, side: int, **options: Any) -> None:
        super().__init__(width, num_heads, **options)
        self.side = side

    def forward(  # type: ignore[override]
        self, hidden: Tensor, *, window_masks: Sequence[Tensor], size: Size | None = None, **options: Any
    ) -> tuple[Tensor, Tensor | None]:
        """The sampler gives a cache, and no `size`."""
        parity = self.cache_index % 2
        if size is None:
            return super().forward(hidden, mask=window_masks[parity], **options)
        shift = window_shifts(self.side)[parity]
        windows = _split(hidden, size, self.side, shift)
        attended, weights = super().forward(windows, mask=window_masks[parity], **options)
        return _join(attended, size, self.side, shift), weights

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, explicit: bool
    ) -> tuple[Tensor, Tensor | None]:
        if key.ndim == query.ndim or mask is None:
            return super()._attend(query, key, value, mask, causal, explicit)
        # The sampler's cache gives each pixel its own window, so each pixel becomes a sequence of one query.
        batch_size = len(query)
        query, key, value = (part.transpose(1, 2).flatten(0, 1) for part in (query[..., None, :], key, value))
        mask = mask.repeat(batch_size, 1)[:, None, None]  # (batch * pixels, 1, 1, window)
        attended, weights = super()._attend(query, key, value, mask, causal, explicit)
        return attended.view(batch_size, -1, attended.shape[-1]), weights


class WindowSlots:
    """Where a sampler's cache keeps each pixel. A pixel's slot is used again once its windows are complete."""

    def __init__(self, config: IGPTConfig, size: Size) -> None:
        self.config = config
        self.size = size
        side = _window_side(config)
        if config.pixel_order == WAVEFRONT:  # a window takes fewer than 3 * side steps
            self.num_rows = size[0]
            self.num_columns = min(size[1], 3 * side)
        else:
            self.num_rows = min(size[0], side)
            self.num_columns = size[1]
        self.capacity = self.num_rows * self.num_columns

    def _slots(self, rows: Tensor, columns: Tensor) -> Tensor:
        return rows % self.num_rows * self.num_columns + columns % self.num_columns

    def own(self, positions: Tensor) -> Tensor:
        return self._slots(*rows_and_columns(positions, self.size))

    def windows(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The slots in each position's window, and which of them it may attend to.

        Both are (2, positions, side * side): for the even blocks, and for the odd ones.
        """
        height, width = self.size
        side = _window_side(self.config)
        shifts = positions.new_tensor(window_shifts(side))[:, None, None]
        offsets = torch.arange(side, device=positions.device)
        rows, columns = rows_and_columns(positions[:, None], self.size)
        rows = (rows - (rows + shifts) % side + offsets)[..., :, None]  # (2, positions, side, 1)
        columns = (columns - (columns + shifts) % side + offsets)[..., None, :]  # (2, positions, 1, side)
        is_inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
        steps = decoding_steps(self.config, rows * width + columns, self.size)
        is_visible = is_inside & (steps <= decoding_steps(self.config, positions, self.size)[:, None, None])
        return self._slots(rows, columns).flatten(2), is_visible.flatten(2)
