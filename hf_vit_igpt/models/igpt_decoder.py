"""The sampler's back end: it runs the blocks on one decoding step after another, and keeps their keys and values."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from torch import Tensor

from .igpt_config import RASTER, IGPTConfig
from .igpt_order import Size, rotary_angles
from .igpt_windows import WindowSlots
from .layers import run_blocks

# Runs one decoding step: from its tokens, (batch, n, width), and their positions, (n,), to the last block's output.
# The tokens of a diagonal see each other. In the raster order, several tokens are known pixels and attend causally.
Step = Callable[[Tensor, Tensor], Tensor]
# Starts decoding a batch of so many images of this size, with an empty cache.
Decoder = Callable[[int, Size], AbstractContextManager[Step]]


class PixelCache:
    """Keys and values, allocated once. A step writes to the slots `written`, and attends to the slots `read`."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.written: slice | Tensor = slice(0, 0)
        self.read: slice | Tensor = slice(0, 0)  # a tensor is as `WindowSlots.windows` gives it
        self.layers: dict[int, Tensor] = {}  # (2, batch, heads, capacity, head width)

    def update(self, key: Tensor, value: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        """With windows, each pixel gets keys and values of its own: (batch, heads, pixels, window, head width)."""
        batch_size, num_heads, _, head_width = key.shape
        if layer not in self.layers:
            self.layers[layer] = key.new_zeros(2, batch_size, num_heads, self.capacity, head_width)
        keys, values = self.layers[layer]
        keys[:, :, self.written] = key
        values[:, :, self.written] = value
        read = self.read if isinstance(self.read, slice) else self.read[layer % 2]
        return keys[:, :, read], values[:, :, read]


class TorchDecoder:
    """A `Decoder`. `run` stands in for the blocks, if it is given."""

    def __init__(self, config: IGPTConfig, blocks: Any, run: Callable[..., Tensor] | None = None) -> None:
        self.config = config
        self.run = run or partial(run_blocks, blocks)

    def __call__(self, batch_size: int, size: Size) -> AbstractContextManager[Step]:
        if self.config.attention_window is None:
            return nullcontext(partial(self._step, PixelCache(size[0] * size[1]), size))
        slots = WindowSlots(self.config, size)
        return nullcontext(partial(self._step_in_windows, PixelCache(slots.capacity), slots))

    def _step(self, cache: PixelCache, size: Size, tokens: Tensor, positions: Tensor) -> Tensor:
        assert isinstance(cache.read, slice)
        cache.written = slice(cache.read.stop, cache.read.stop + len(positions))
        cache.read = slice(0, cache.written.stop)
        is_prefix = self.config.pixel_order == RASTER and len(positions) > 1
        return self.run(tokens, cache=cache, causal=is_prefix, **rotary_angles(self.config, positions, size))

    def _step_in_windows(self, cache: PixelCache, slots: WindowSlots, tokens: Tensor, positions: Tensor) -> Tensor:
        cache.written = slots.own(positions)
        cache.read, is_visible = slots.windows(positions)
        angles = rotary_angles(self.config, positions, slots.size)
        return self.run(tokens, cache=cache, window_masks=is_visible, **angles)
