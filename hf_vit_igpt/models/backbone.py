"""Reading and cutting a stack of blocks at any depth."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from .layers import StackOutput, run_blocks


def check_form(form: str) -> None:
    if form not in ("tokens", "grid", "pooled"):
        raise ValueError(f"form={form!r} must be tokens, grid or pooled")


class BackboneMixin:
    """For a model with `embeddings`, `blocks` and a final `norm`.

    Layer 0 is the embedded input and layer n the output of block n. A layer's features have passed through the norm
    that reads them next: the first norm of the block above, or the final norm.
    """

    config: Any
    blocks: nn.ModuleList
    norm: nn.Module
    # `optimize` sets this on its copy: a faster way from the tokens to the last block's output.
    engine: Callable[..., Tensor] | None = None

    def _run(
        self, hidden: Tensor, keep_hidden: bool | None, keep_attentions: bool | None, **options: Any
    ) -> StackOutput:
        keep_hidden, keep_attentions, explicit = self.config.insides_wanted(keep_hidden, keep_attentions)
        if self.engine is not None and not (keep_hidden or keep_attentions or "cache" in options):
            return StackOutput(self.engine(hidden, **options), None, None)
        return run_blocks(self.blocks, hidden, keep_hidden, keep_attentions, explicit=explicit, **options)

    def _layer_number(self, layer: int) -> int:
        depth = len(self.blocks)
        if not -depth - 1 <= layer <= depth:
            raise ValueError(f"there is no layer {layer}: this model has layers 0 to {depth}")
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
