"""Sampling images one pixel at a time."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import TopKLogitsWarper, TopPLogitsWarper

from .errors import InputError

# Wraps the steps of a loop, as tqdm does.
Progress = Callable[[range], Iterable[int]]


@dataclass(frozen=True)
class ColorChooser:
    """Samples one colour from each row of logits. The defaults keep the model's whole distribution."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    generator: torch.Generator | None = None

    def __post_init__(self) -> None:
        if not self.temperature >= 0:
            raise InputError(f"temperature={self.temperature} must be 0 (always the likeliest colour) or more")
        if self.top_k is not None and self.top_k < 1:
            raise InputError(f"top_k={self.top_k} must be at least 1")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise InputError(f"top_p={self.top_p} must be over 0 and at most 1")

    def uniform(self, like: Tensor) -> Tensor:
        """Noise from the generator, which may live on another device than the model."""
        device = like.device if self.generator is None else self.generator.device
        return torch.rand(like.shape, generator=self.generator, device=device).to(like.device)

    def noise(self, like: Tensor) -> Tensor:
        """Gumbel noise: the largest sum of it and `scores` is a sample from their softmax."""
        if self.temperature == 0:
            return torch.zeros_like(like)
        return -(-self.uniform(like).clamp(min=1e-20).log()).log()

    def scores(self, logits: Tensor) -> Tensor:
        if self.temperature == 0:
            return logits
        rows = logits.float().flatten(0, -2) / self.temperature
        if self.top_k is not None:
            rows = TopKLogitsWarper(int(self.top_k))(None, rows)
        if self.top_p is not None:
            rows = TopPLogitsWarper(self.top_p)(None, rows)
        return rows.view_as(logits)

    def __call__(self, logits: Tensor) -> Tensor:
        return (self.scores(logits) + self.noise(logits)).argmax(-1)


class PixelCache:
    """Keys and values for a whole image, allocated once. It has the methods of transformers' caches that we call."""

    def __init__(self, num_pixels: int) -> None:
        self.num_pixels = num_pixels
        self.length = 0  # the sampler advances it after each pass
        self.layers: dict[int, Tensor] = {}  # (2, batch, heads, pixels, head width)

    def get_seq_length(self) -> int:
        return self.length

    def get_mask_sizes(self, num_queries: int, layer: int) -> tuple[int, int]:
        return self.length + num_queries, 0

    def update(self, key: Tensor, value: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        batch, heads, num_new, head_width = key.shape
        if layer not in self.layers:
            self.layers[layer] = key.new_empty(2, batch, heads, self.num_pixels, head_width)
        keys, values = self.layers[layer][:, :, :, : self.length + num_new]
        keys[:, :, self.length :], values[:, :, self.length :] = key, value
        return keys, values


@contextmanager
def inference(model: Any) -> Iterator[None]:
    """No dropout and no gradients, and the model's mode restored afterwards."""
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.train(was_training)


class SamplingMixin:
    # `optimize` sets this on its copy, to stand in for `_sample_pixels`.
    sampler: Callable[..., Tensor] | None = None

    def sample(
        self: Any,
        num_images: int = 1,
        *,
        prefix: Tensor | None = None,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        generator: torch.Generator | None = None,
        class_ids: int | Tensor | None = None,
        progress: Progress = iter,
    ) -> Tensor:
        """Sample palette indices of shape (num_images, height * width).

        `prefix`, (1, n) or (num_images, n), gives the first pixels, which are kept and read in one pass. `class_ids`
        is one class or one per image, for a class-conditional model. Pass `progress=tqdm` for a progress bar.
        """
        choose = ColorChooser(temperature, top_k, top_p, generator)
        num_pixels = self.config.num_pixels
        if num_images < 1:
            raise InputError(f"num_images={num_images} must be at least 1")
        tokens = torch.full((num_images, 1 + num_pixels), self.config.start_token_id, device=self.device)
        num_known = 0
        if prefix is not None:
            prefix = self.igpt.check_pixels(prefix)
            num_known = prefix.shape[1]
            if len(prefix) not in (1, num_images) or num_known > num_pixels:
                expected = f"(1, n) or ({num_images}, n) with n at most {num_pixels}"
                raise InputError(f"prefix must have shape {expected}, not {tuple(prefix.shape)}")
            tokens[:, 1 : 1 + num_known] = prefix
        if class_ids is not None:
            class_ids = torch.as_tensor(class_ids, device=self.device).expand(num_images)
            if class_ids.min() < 0 or class_ids.max() >= self.config.num_labels:
                raise InputError(f"class_ids must run from 0 to {self.config.num_labels - 1}")

        with inference(self):
            tokens = (self.sampler or self._sample_pixels)(
                tokens, num_known, self._condition(class_ids), choose, progress
            )
        return tokens[:, 1:].contiguous()

    def _sample_pixels(
        self: Any, tokens: Tensor, num_known: int, condition: Tensor | None, choose: ColorChooser, progress: Progress
    ) -> Tensor:
        """Complete `tokens`, (batch, 1 + pixels), which hold the start token and `num_known` pixels."""
        cache = PixelCache(self.config.num_pixels)
        for pixel in progress(range(num_known, self.config.num_pixels)):
            unread = tokens[:, cache.length : pixel + 1]
            hidden = self.igpt(previous_ids=unread, condition=condition, cache=cache)[0]
            cache.length = pixel + 1
            tokens[:, pixel + 1] = choose(self.lm_head(hidden[:, -1]))
        return tokens
