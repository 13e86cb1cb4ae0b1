"""Sampling images, a pixel or a diagonal at a time."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import TopKLogitsWarper, TopPLogitsWarper

from .errors import InputError
from .evaluation import evaluation_mode
from .igpt_config import RASTER
from .igpt_embeddings import decoding_steps, rotary_angles
from .layers import run_blocks

# Wraps the steps of a loop, as tqdm does.
Progress = Callable[[range], Iterable[int]]
# Runs one decoding step: from its tokens, (batch, n, width), and their positions, (n,), to logits. It keeps a cache.
Reader = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class ColorChooser:
    """Samples one colour from each row of logits. The defaults keep the model's whole distribution."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    generator: torch.Generator | None = None
    guidance_scale: float = 1.0

    def __post_init__(self) -> None:
        if not self.temperature >= 0:
            raise InputError(f"temperature={self.temperature} must be 0 (always the likeliest colour) or more")
        if not 0 <= self.guidance_scale < float("inf"):
            raise InputError(f"guidance_scale={self.guidance_scale} must be 0 or more; 1 is off")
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

    def doubled(self, rows: Tensor, is_condition: bool = False) -> Tensor:
        """Classifier-free guidance runs each image twice: with its class, and then with a condition of zeros."""
        if self.guidance_scale == 1:
            return rows
        return torch.cat([rows, torch.zeros_like(rows) if is_condition else rows])

    def scores(self, logits: Tensor) -> Tensor:
        if self.guidance_scale != 1:
            with_class, without = logits.float().chunk(2)
            logits = torch.lerp(without, with_class, self.guidance_scale)
        if self.temperature == 0:
            return logits
        rows = logits.float().flatten(0, -2) / self.temperature
        if self.top_k is not None:
            rows = TopKLogitsWarper(int(self.top_k))(None, rows)
        if self.top_p is not None:
            rows = TopPLogitsWarper(self.top_p)(None, rows)
        return rows.view_as(logits)

    def __call__(self, logits: Tensor) -> Tensor:
        scores = self.scores(logits)
        return (scores + self.noise(scores)).argmax(-1)


class PixelCache:
    """Keys and values for a whole image, allocated once."""

    def __init__(self, num_pixels: int) -> None:
        self.num_pixels = num_pixels
        self.length = 0  # the reader advances it after each pass
        self.layers: dict[int, Tensor] = {}  # (2, batch, heads, pixels, head width)

    def update(self, key: Tensor, value: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        batch, heads, num_new, head_width = key.shape
        if layer not in self.layers:
            self.layers[layer] = key.new_empty(2, batch, heads, self.num_pixels, head_width)
        keys, values = self.layers[layer][:, :, :, : self.length + num_new]
        keys[:, :, self.length :] = key
        values[:, :, self.length :] = value
        return keys, values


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
        guidance_scale: float = 1.0,
        progress: Progress = iter,
    ) -> Tensor:
        """Sample palette indices of shape (num_images, height * width).

        `prefix`, (1, n) or (num_images, n), gives the first pixels, row by row, which are kept. `class_ids` is one
        class or one per image, for a class-conditional model; a `guidance_scale` over 1 makes the class show more.
        Pass `progress=tqdm` for a progress bar.
        """
        choose = ColorChooser(temperature, top_k, top_p, generator, guidance_scale)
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
        if class_ids is None and guidance_scale != 1:
            raise InputError("guidance_scale needs a class to guide towards")
        if guidance_scale != 1 and not self.config.class_dropout:
            raise InputError("guidance_scale needs a model that was trained with class_dropout")
        if class_ids is not None:
            class_ids = torch.as_tensor(class_ids, device=self.device).expand(num_images)
            if class_ids.min() < 0 or class_ids.max() >= self.config.num_labels:
                raise InputError(f"class_ids must run from 0 to {self.config.num_labels - 1}")

        with evaluation_mode(self):
            condition = None if class_ids is None else choose.doubled(self._condition(class_ids), is_condition=True)
            sampler = self.sampler or self._sample_pixels
            tokens = sampler(tokens, num_known, condition, choose, progress)
        return tokens[:, 1:].contiguous()

    def _reader(self: Any, run: Callable[..., Tensor] | None = None) -> Reader:
        """A decoding-step function with an empty cache. `run` replaces the blocks, if it is given."""
        cache = PixelCache(self.config.num_pixels)
        run = run or partial(run_blocks, self.igpt.blocks)

        def read(tokens: Tensor, positions: Tensor) -> Tensor:
            is_prefix = self.config.pixel_order == RASTER and len(positions) > 1
            hidden = run(tokens, cache=cache, causal=is_prefix, **rotary_angles(self.config, positions))
            cache.length += len(positions)
            return self.lm_head(self.igpt.norm(hidden))

        return read

    def _sample_pixels(
        self: Any,
        tokens: Tensor,
        num_known: int,
        condition: Tensor | None,
        choose: ColorChooser,
        progress: Progress,
        read: Reader | None = None,
    ) -> Tensor:
        """Complete `tokens`, (batch, 1 + pixels), which hold the start token and `num_known` pixels."""
        embeddings = self.igpt.embeddings
        read = read or self._reader()
        steps = decoding_steps(self.config, torch.arange(self.config.num_pixels))
        if self.config.pixel_order == RASTER:  # the known pixels are read in one pass
            steps = steps.clamp(min=num_known)
        order = steps.argsort(stable=True)
        step_sizes = steps.unique(return_counts=True)[1].tolist()
        # In each step, the pixels to sample come after any known ones.
        new_counts = [int((positions >= num_known).sum()) for positions in order.split(step_sizes)]
        order = order.to(tokens.device)
        step_positions = order.split(step_sizes)
        # Column 0 of `tokens` is the start token, which a source of -1 selects.
        step_columns = (embeddings.sources(order) + 1).split(step_sizes)
        for step in progress(range(len(step_sizes))):
            positions = step_positions[step]
            inputs = choose.doubled(embeddings(tokens[:, step_columns[step]], positions))
            if condition is not None:
                inputs = inputs + condition[:, None]
            logits = read(inputs, positions)
            num_new = new_counts[step]
            if num_new:
                tokens[:, positions[-num_new:] + 1] = choose(logits[:, -num_new:])
        return tokens
