"""The cached sampler: a pixel or a diagonal at a time, from a palette or in full colour."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .base_config import height_and_width
from .errors import InputError
from .evaluation import evaluation_mode
from .igpt_choosers import ColorChooser, MixtureChooser
from .igpt_config import RASTER, IGPTConfig
from .igpt_decoder import Decoder, TorchDecoder
from .igpt_order import Size, decoding_steps

# Wraps the steps of a loop, as tqdm does.
Progress = Callable[[range], Iterable[int]]


def _plan_steps(config: IGPTConfig, size: Size, num_known: int) -> tuple[Tensor, list[int], list[int]]:
    """All positions in decoding order; how many each step has; and how many of those, its last ones, are new."""
    steps = decoding_steps(config, torch.arange(size[0] * size[1]), size)
    if config.pixel_order == RASTER and config.attention_window is None:  # the known pixels are read in one pass
        steps = steps.clamp(min=num_known)
    order = steps.argsort(stable=True)
    step_sizes = steps.unique(return_counts=True)[1].tolist()
    new_counts = [int(is_new.sum()) for is_new in (order >= num_known).split(step_sizes)]
    return order, step_sizes, new_counts


class SamplingMixin:
    # `optimize` sets this on its copy: a faster back end than the plain blocks.
    sampling_decoder: Decoder | None = None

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
        image_size: int | Sequence[int] | None = None,
        progress: Progress = iter,
    ) -> Tensor:
        """Sample ids of shape (num_images, height * width), which the processor's `decode` turns into images.

        `prefix`, (1, n) or (num_images, n), gives the first pixels, row by row, which are kept. `class_ids` is one
        class or one per image, for a class-conditional model; a `guidance_scale` over 1 makes the class show more.
        A model with `attention_window` takes any `image_size`. Pass `progress=tqdm` for a progress bar.
        """
        chooser = ColorChooser(temperature, top_k, top_p, generator, guidance_scale)
        choose = MixtureChooser(self.config, chooser) if self.config.full_color else chooser
        size = self.igpt.check_size(None if image_size is None else height_and_width(image_size))
        num_pixels = size[0] * size[1]
        if num_images < 1:
            raise InputError(f"num_images={num_images} must be at least 1")
        # The last column stays the start token, which a source of -1 selects.
        pixels = torch.full((num_images, num_pixels + 1), self.config.start_token_id, device=self.device)
        num_known = 0
        if prefix is not None:
            prefix = self.igpt.check_pixels(prefix)
            num_known = prefix.shape[1]
            if len(prefix) not in (1, num_images) or num_known > num_pixels:
                expected = f"(1, n) or ({num_images}, n) with n at most {num_pixels}"
                raise InputError(f"prefix must have shape {expected}, not {tuple(prefix.shape)}")
            pixels[:, :num_known] = prefix

        with evaluation_mode(self):
            condition = self._sampling_condition(class_ids, num_images, guidance_scale)
            if num_known < num_pixels:
                self._decode(pixels, size, num_known, condition, choose, progress)
        return pixels[:, :-1].contiguous()

    def _sampling_condition(self: Any, class_ids: Any, num_images: int, guidance_scale: float) -> Tensor | None:
        """What joins every token, (rows, 1, width). Guidance has two rows an image: its class, and later zeros."""
        if class_ids is None and guidance_scale != 1:
            raise InputError("guidance_scale needs a class to guide towards")
        if guidance_scale != 1 and not self.config.class_dropout:
            raise InputError("guidance_scale needs a model that was trained with class_dropout")
        if class_ids is None:
            return None
        class_ids = torch.as_tensor(class_ids, device=self.device).expand(num_images)
        if class_ids.min() < 0 or class_ids.max() >= self.config.num_labels:
            raise InputError(f"class_ids must run from 0 to {self.config.num_labels - 1}")
        condition = self._condition(class_ids)[:, None]
        return condition if guidance_scale == 1 else torch.cat([condition, torch.zeros_like(condition)])

    def _decode(
        self: Any,
        pixels: Tensor,
        size: Size,
        num_known: int,
        condition: Tensor | None,
        choose: Callable[[Tensor], Tensor],
        progress: Progress = iter,
    ) -> None:
        """Fill in `pixels` after the first `num_known`. `choose` turns the logits of a step's new pixels into ids."""
        backbone = self.igpt
        order, step_sizes, new_counts = _plan_steps(self.config, size, num_known)
        order = order.to(pixels.device)
        step_positions = order.split(step_sizes)
        step_sources = backbone.embeddings.sources(order, size).split(step_sizes)
        num_rows = len(pixels) if condition is None else len(condition)

        decoder = self.sampling_decoder or TorchDecoder(self.config, backbone.blocks)
        with decoder(num_rows, size) as run_blocks:
            for step in progress(range(len(step_sizes))):
                positions = step_positions[step]
                neighbour_ids = pixels[:, step_sources[step]]  # (images, positions, neighbours)
                tokens = backbone.embeddings(neighbour_ids, positions)
                if condition is not None:
                    tokens = tokens.repeat(num_rows // len(pixels), 1, 1) + condition
                hidden = run_blocks(tokens, positions)
                if new_counts[step]:
                    new = slice(-new_counts[step], None)
                    head_inputs = [neighbour_ids[:, new]] if self.config.full_color else []
                    pixels[:, positions[new]] = choose(self.lm_head(backbone.norm(hidden[:, new]), *head_inputs))
