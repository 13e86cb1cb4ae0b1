"""What a task sees of the token cache, which keeps the output of a backbone's frozen layers.

The cache itself is `training/token_cache.py`.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch import Tensor

from ...data.rows import Example, ImageRows
from ...models.base_processor import VisionImageProcessor
from ...models.vit import PatchViTModel


class View(Protocol):
    """One way to show an image to the backbone, such as at some size or one tile of it.

    A view is a frozen dataclass and draws nothing at random, because its `repr` is part of the cache's key.
    """

    def render(self, processor: VisionImageProcessor, pixels: Tensor) -> Tensor:
        """From `processor.read(image)` to the backbone's `pixel_values`, (channels, height, width)."""
        ...


class TokenSource(Protocol):
    layers: tuple[int, ...]  # layer n is the output of block n, before any norm

    def fill(
        self,
        rows: ImageRows,
        views_of: Callable[[Example], Sequence[View]],
        *,
        training: bool = False,
        num_workers: int | None = None,
    ) -> None:
        """Compute the tokens that are not cached yet, as far as they fit. `training` becomes `Example.training`."""
        ...

    def get(self, image: Any, view: View) -> Tensor:
        """(layers, tokens, width) in bfloat16 on the CPU, prefix tokens first. What is not cached is computed."""
        ...

    def get_many(self, pairs: Sequence[tuple[Any, View]]) -> list[Tensor]:
        """Like `get` for each (image, view). Those that are not cached go through the backbone together."""
        ...


OpenTokenCache = Callable[[PatchViTModel, VisionImageProcessor, Sequence[int]], TokenSource]
