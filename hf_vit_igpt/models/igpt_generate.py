"""transformers' `generate()` for a model that adds its own start token and stops at the last pixel."""

import copy
from typing import Any

import torch
from torch import Tensor

from .errors import InputError

_SAMPLING_SETTINGS = {
    *("do_sample", "temperature", "top_k", "top_p", "num_return_sequences", "max_new_tokens", "max_length"),
    *("use_cache", "_from_model_config"),
}


class PixelGenerationMixin:
    config: Any
    generation_config: Any
    device: torch.device

    def generate(self, inputs: Tensor | None = None, generation_config: Any = None, **kwargs: Any) -> Any:
        """Continue the pixels in `inputs`, or start from nothing; lengths count the tokens that are returned.

        Unless told otherwise it samples from the whole distribution, to the end of the image. Input that begins with
        the start token, as ImageGPT's does, is returned with it. A model that reads neighbours runs `sample`, and
        refuses the settings that that lacks.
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

        if self.config.reads_neighbours:
            return self._generate_by_sampling(tokens, settings, **kwargs)[:, num_added:]
        output = super().generate(tokens, settings, **kwargs)  # type: ignore[misc]
        if isinstance(output, Tensor):
            return output[:, num_added:]
        output.sequences = output.sequences[:, num_added:]
        return output

    def _generate_by_sampling(self: Any, tokens: Tensor, settings: Any, class_ids: Any = None, **others: Any) -> Tensor:
        own = self.generation_config.to_dict()
        changed = {name for name, value in settings.to_dict().items() if value != own.get(name)}
        if refused := sorted((changed | others.keys()) - _SAMPLING_SETTINGS):
            raise InputError(
                f"{refused[0]} needs transformers' own decoding, which cannot run a model that reads neighbours"
            )
        repeats, temperature = settings.num_return_sequences or 1, settings.temperature
        tokens = tokens.repeat_interleave(repeats, dim=0)
        pixels = self.sample(
            len(tokens),
            prefix=tokens[:, 1:],
            temperature=(1.0 if temperature is None else temperature) * settings.do_sample,
            top_k=settings.top_k or None,
            top_p=settings.top_p,
            class_ids=None if class_ids is None else class_ids.repeat_interleave(repeats),
        )
        return torch.cat([tokens[:, :1], pixels], dim=1)[:, : tokens.shape[1] + settings.max_new_tokens]

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, cache: Any = None, class_ids: Tensor | None = None, **kwargs: Any
    ) -> dict[str, Any]:
        cache = kwargs.get("past_key_values") if cache is None else cache  # its name in older releases
        num_read = 0 if cache is None else int(cache.get_seq_length())
        outputs = {name: value for name, value in kwargs.items() if name.startswith("output_")}
        return {"previous_ids": input_ids[:, num_read:], "cache": cache, "class_ids": class_ids, **outputs}
