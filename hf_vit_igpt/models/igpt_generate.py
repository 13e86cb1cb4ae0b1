"""transformers' `generate()` for a model that adds its own start token and stops at the last pixel."""

import copy
from typing import Any

import torch
from torch import Tensor

from .errors import InputError


class PixelGenerationMixin:
    config: Any
    generation_config: Any
    device: torch.device

    def generate(self, inputs: Tensor | None = None, generation_config: Any = None, **kwargs: Any) -> Any:
        """Continue the pixels in `inputs`, or start from nothing; lengths count the tokens that are returned.

        Unless told otherwise it samples from the whole distribution, to the end of the image. Input that begins with
        the start token, as ImageGPT's does, is returned with it.
        """
        prefix = kwargs.pop("input_ids", inputs)
        kwargs.pop("attention_mask", None)  # images are never padded
        if prefix is None:
            num_images = len(kwargs["class_ids"]) if kwargs.get("class_ids") is not None else 1
            prefix = torch.empty(num_images, 0, dtype=torch.long, device=self.device)
        start = prefix.new_full((len(prefix), 1), self.config.start_token_id)
        num_added = 0 if torch.equal(prefix[:, :1], start) else 1
        tokens = torch.cat([start, prefix], dim=1) if num_added else prefix

        settings = copy.deepcopy(generation_config or self.generation_config)
        if settings.do_sample is None:
            settings.do_sample = True
        kwargs = settings.update(**kwargs)
        limits = [1 + self.config.num_pixels - tokens.shape[1]]
        if settings.max_new_tokens is not None:
            limits.append(settings.max_new_tokens)
        elif settings.max_length is not None:
            limits.append(settings.max_length - prefix.shape[1])
        if min(limits) < 1:
            raise InputError(f"nothing is left to generate after {prefix.shape[1]} tokens")
        settings.max_new_tokens, settings.max_length = min(limits), None
        if settings.do_sample and settings.top_k is None:
            settings.top_k = 0  # transformers would keep only the 50 likeliest colours

        output = super().generate(tokens, settings, **kwargs)  # type: ignore[misc]
        if isinstance(output, Tensor):
            return output[:, num_added:]
        output.sequences = output.sequences[:, num_added:]
        return output

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, cache: Any = None, class_ids: Tensor | None = None, **kwargs: Any
    ) -> dict[str, Any]:
        num_read = 0 if cache is None else int(cache.get_seq_length())
        outputs = {name: value for name, value in kwargs.items() if name.startswith("output_")}
        return {"previous_ids": input_ids[:, num_read:], "cache": cache, "class_ids": class_ids, **outputs}
