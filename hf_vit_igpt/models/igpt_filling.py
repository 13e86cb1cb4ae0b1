"""Filling a region of an image with the masked model."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .base_config import height_and_width
from .errors import InputError
from .evaluation import evaluation_mode
from .igpt_choosers import ColorChooser
from .igpt_sampling import Progress


class FillingMixin:
    def fill(
        self: Any,
        input_ids: Tensor,
        bool_masked_pos: Tensor,
        *,
        num_steps: int = 64,
        num_refinements: int = 64,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        generator: torch.Generator | None = None,
        progress: Progress = iter,
    ) -> Tensor:
        """Inpaint the pixels where `bool_masked_pos`, (1, pixels) or (batch, pixels), is true, and keep the rest.

        The region is filled from its edge inwards, in `num_steps` passes. A hole is unlike the scattered masks of
        training, so each of `num_refinements` further passes resamples a scattered fraction of it.
        """
        choose = ColorChooser(temperature, top_k, top_p, generator)
        pixels = self.igpt.check_pixels(input_ids).to(self.device)
        if pixels.shape[1] != self.config.num_pixels or bool_masked_pos.shape[-1] != self.config.num_pixels:
            raise InputError(f"input_ids and bool_masked_pos must each cover all {self.config.num_pixels} pixels")
        if num_steps < 1 or num_refinements < 0:
            raise InputError(
                f"num_steps={num_steps} must be at least 1 and num_refinements={num_refinements} at least 0"
            )
        region = bool_masked_pos.to(self.device, torch.bool).expand_as(pixels)
        largest = int(region.sum(1).max())
        per_step = max(1, math.ceil(largest / num_steps))
        num_filling_steps = math.ceil(largest / per_step)
        size = height_and_width(self.config.image_size)

        unknown = region
        with evaluation_mode(self):
            for step in progress(range(num_filling_steps + num_refinements)):
                if step < num_filling_steps:
                    known = (~unknown).float().unflatten(1, size)  # (batch, height, width)
                    neighbours = F.avg_pool2d(known, 3, stride=1, padding=1, count_include_pad=False).flatten(1)
                    priority = (neighbours + choose.uniform(pixels) / 10).masked_fill(~unknown, -1)
                    sampled = torch.zeros_like(unknown).scatter(1, priority.topk(per_step).indices, True) & unknown
                else:
                    sampled = region & (choose.uniform(pixels) < self.config.mask_ratio)
                logits = self(pixels, bool_masked_pos=unknown | sampled, return_dict=True).logits
                pixels = pixels.masked_scatter(sampled, choose(logits[sampled]))
                unknown = unknown & ~sampled
        return pixels
