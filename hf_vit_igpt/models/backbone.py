"""Taking features from any layer of a stack of blocks, and truncating the stack there."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from .base_config import VisionConfig
from .errors import InputError
from .layers import BlockRunner


def check_form(form: str) -> None:
    if form not in ("tokens", "grid", "pooled"):
        raise InputError(f"form={form!r} must be tokens, grid or pooled")


class BackboneMixin:
    """For a model with `embeddings`, `blocks` and a final `norm`.

    Layer 0 is the embedded input and layer n the output of block n. A layer's features have passed through the norm
    that reads them next: the first norm of the block above, or the final norm.
    """

    config: VisionConfig
    blocks: nn.ModuleList
    norm: nn.Module
    # `optimize` sets this on its copy: a faster way from the tokens to the last block's output.
    engine: Callable[..., Tensor] | None = None

    def _run(self, run: BlockRunner, hidden: Tensor, **options: Any) -> Tensor:
        if self.engine is not None and not run.runs_in_full and "cache" not in options:
            return self.engine(hidden, **options)
        return run(self.blocks, hidden, **options)

    def _layer_number(self, layer: int) -> int:
        depth = len(self.blocks)
        if not -depth - 1 <= layer <= depth:
            raise InputError(f"there is no layer {layer}: this model has layers 0 to {depth}")
        return layer % (depth + 1)

    def _norm_after(self, layer: int) -> Any:
        return self.blocks[layer].norm1 if layer < len(self.blocks) else self.norm

    def _raw_layers(self, hidden: Tensor, layers: Sequence[int], **options: Any) -> list[tuple[Tensor, nn.Module]]:
        """Each chosen layer with the norm that reads it. Blocks above the deepest are not run."""
        numbers = [self._layer_number(layer) for layer in layers]
        states = {0: hidden}
        for number in range(1, max(numbers) + 1):
            hidden, _ = self.blocks[number - 1](hidden, **options)
            if number in numbers:
                states[number] = hidden
        return [(states[number], self._norm_after(number)) for number in numbers]

    def truncate(self, layer: int) -> None:
        """Drop the blocks above `layer`, so that the model's output is that layer's features."""
        number = self._layer_number(layer)
        self.norm = self._norm_after(number)
        self.blocks = self.blocks[:number]
        self.config.num_hidden_layers = number
