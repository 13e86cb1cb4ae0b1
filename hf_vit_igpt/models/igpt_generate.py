"""transformers' `generate()` for a model that adds its own start token and stops at the last pixel."""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin

from .errors import InputError
from .igpt import IGPTModel, check_attention_mask

# Arguments of `forward` that transformers would accept here, and that no decoding step would get.
_FORWARD_ONLY_ARGUMENTS = ("inputs_embeds", "position_ids", "is_causal", "labels", "smoothing")
# The arguments that transformers' `generate` takes by position after the generation config.
_POSITIONAL_ARGUMENTS = tuple(inspect.signature(GenerationMixin.generate).parameters)[3:-1]
# The settings that `sample` follows.
_SAMPLING_SETTINGS = {"do_sample", "temperature", "top_k", "top_p", "num_return_sequences", "max_new_tokens"}
# The settings that cannot change the returned pixels. No image ends early, so none is padded.
_HARMLESS_SETTINGS = {
    "bos_token_id",
    "pad_token_id",
    "decoder_start_token_id",
    "min_length",
    "min_new_tokens",
    "use_cache",
    "cache_implementation",
    "max_cache_len",
    "compile_config",
    "disable_compile",
    "renormalize_logits",
    # These two apply to beam search, which is refused.
    "early_stopping",
    "length_penalty",
    # These need `return_dict_in_generate`, which is refused.
    "output_attentions",
    "output_hidden_states",
    "output_logits",
    "output_scores",
    "guidance_scale",  # `generate` has refused every value but 1
    "transformers_version",
}


class PixelGenerationMixin:
    config: Any
    generation_config: Any
    device: torch.device
    igpt: IGPTModel

    def generate(self, inputs: Tensor | None = None, generation_config: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Continue the pixels in `inputs`, or start from nothing. Lengths count the tokens that are returned.

        By default it samples from the whole distribution, to the end of the image. Input that begins with the start
        token, as ImageGPT's does, is returned with it. A model with neighbour embeddings runs `sample`, and refuses
        the settings that `sample` lacks.
        """
        kwargs.update(zip(_POSITIONAL_ARGUMENTS, args, strict=False))
        for name in _FORWARD_ONLY_ARGUMENTS:
            if kwargs.get(name) is not None:
                raise InputError(f"iGPT's generate does not support the argument {name}")
        prefix = kwargs.pop("input_ids", inputs)
        if prefix is None:
            num_images = 1 if kwargs.get("class_ids") is None else len(kwargs["class_ids"])
            prefix = torch.empty(num_images, 0, dtype=torch.long, device=self.device)
        attention_mask = kwargs.pop("attention_mask", None)
        check_attention_mask(attention_mask)
        if attention_mask is not None and attention_mask.shape[1] > prefix.shape[1]:
            raise InputError("attention_mask is longer than the input; pass the whole prefix, even with a cache")
        start = prefix.new_full((len(prefix), 1), self.config.start_token_id)
        tokens = prefix if torch.equal(prefix[:, :1], start) else torch.cat([start, prefix], dim=1)
        num_added = tokens.shape[1] - prefix.shape[1]
        self.igpt.check_pixels(tokens[:, 1:])

        settings = self._merge_generation_configs(generation_config)
        kwargs = settings.update(**kwargs)
        if settings.guidance_scale not in (None, 1):
            raise InputError("iGPT's generate does not support guidance_scale; pass it to `sample`")
        if settings.do_sample and settings.top_k is None:
            settings.top_k = 0  # transformers would keep only the 50 likeliest colours
        settings.prefill_chunk_size = None  # it only saves memory, and a decoding step here needs the whole prefix
        self._limit_lengths(settings, prefix.shape[1], num_added)

        if self.config.reads_neighbours:
            return self._generate_by_sampling(tokens, settings, **kwargs)[:, num_added:]
        output = super().generate(tokens, settings, **kwargs)  # type: ignore[misc]
        if isinstance(output, Tensor):
            return output[:, num_added:]
        output.sequences = output.sequences[:, num_added:]
        return output

    def _merge_generation_configs(self, given: GenerationConfig | None) -> GenerationConfig:
        """As in transformers, the model's own generation config fills what the given one leaves unset."""
        settings = copy.deepcopy(given or self.generation_config)
        for name, value in vars(self.generation_config).items():
            if getattr(settings, name, None) is None:
                setattr(settings, name, value)
        if settings.do_sample is None:
            settings.do_sample = True
        return settings

    def _limit_lengths(self, settings: GenerationConfig, prefix_length: int, num_added: int) -> None:
        """Stop at the last pixel, and do not count a start token that was added to the prefix."""
        num_new = 1 + self.config.num_pixels - num_added - prefix_length
        if settings.max_new_tokens is not None:
            num_new = min(num_new, settings.max_new_tokens)
        elif settings.max_length is not None:
            num_new = min(num_new, settings.max_length - prefix_length)
        if num_new < 1:
            raise InputError(f"nothing is left to generate after {prefix_length} tokens")
        settings.max_new_tokens = num_new
        settings.max_length = None
        if settings.min_length:
            settings.min_length += num_added

    def _generate_by_sampling(
        self: Any, tokens: Tensor, settings: GenerationConfig, class_ids: Tensor | None = None, **others: Any
    ) -> Tensor:
        _refuse_what_sample_lacks(settings.to_dict() | others)
        repeats = settings.num_return_sequences or 1
        temperature = 1.0 if settings.temperature is None else settings.temperature
        tokens = tokens.repeat_interleave(repeats, dim=0)
        pixels = self.sample(
            len(tokens),
            prefix=tokens[:, 1:],
            temperature=temperature if settings.do_sample else 0.0,
            top_k=settings.top_k or None,
            top_p=settings.top_p,
            class_ids=None if class_ids is None else class_ids.repeat_interleave(repeats),
        )
        length = tokens.shape[1] + settings.max_new_tokens
        return torch.cat([tokens[:, :1], pixels], dim=1)[:, :length]

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, cache: Any = None, class_ids: Tensor | None = None, **kwargs: Any
    ) -> dict[str, Any]:
        if cache is None:
            cache = kwargs.get("past_key_values")  # its name in older releases of transformers
        num_cached = 0 if cache is None else int(cache.get_seq_length())
        outputs = {name: value for name, value in kwargs.items() if name.startswith("output_")}
        return {"previous_ids": input_ids[:, num_cached:], "cache": cache, "class_ids": class_ids, **outputs}


def _refuse_what_sample_lacks(settings: dict[str, Any]) -> None:
    neutral_values = GenerationConfig._get_default_generation_params()
    for name, value in settings.items():
        if name in _SAMPLING_SETTINGS | _HARMLESS_SETTINGS or name.startswith("_"):
            continue
        is_unset = value is None or value is False or (isinstance(value, list) and not value)
        is_neutral = isinstance(value, int | float) and value == neutral_values.get(name)
        if not (is_unset or is_neutral):
            raise InputError(f"{name} needs transformers' own decoding, which cannot run a model that reads neighbours")
