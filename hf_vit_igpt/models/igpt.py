"""Image GPT (Chen et al., 2020), without a head."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import DynamicCache
from transformers.utils import ModelOutput, can_return_tuple

from .backbone import BackboneMixin, check_form
from .base_config import height_and_width
from .base_model import VisionPreTrainedModel
from .errors import InputError
from .igpt_config import CAUSAL, MASKED, WAVEFRONT, IGPTConfig
from .igpt_embeddings import PixelEmbeddings, rotary_angles, turns
from .layers import MLP, Block, BlockRunner, RMSNorm, SelfAttention

logger = logging.getLogger(__name__)


@dataclass
class IGPTModelOutput(ModelOutput):
    last_hidden_state: Tensor | None = None
    pooler_output: Tensor | None = None
    cache: Any = None
    hidden_states: tuple[Tensor, ...] | None = None
    attentions: tuple[Tensor, ...] | None = None


class IGPTPreTrainedModel(VisionPreTrainedModel):
    config_class = IGPTConfig
    base_model_prefix = "igpt"
    main_input_name = "input_ids"
    _keys_to_ignore_on_load_unexpected = [r"\.attn\.bias$", r"\.attn\.masked_bias$"]  # ImageGPT's stored causal masks

    def _warn_of_changed_meaning(self, saved: IGPTConfig) -> None:
        super()._warn_of_changed_meaning(saved)
        trained = saved.objective or CAUSAL
        wanted = self.config.objective or CAUSAL
        if trained != wanted:
            logger.warning(
                f"{self.name_or_path} was trained with the {trained} objective and is now used with the {wanted} one. "
                "Its outputs mean nothing until it is trained again."
            )


def _block(config: IGPTConfig, index: int) -> Block:
    width = config.hidden_size
    attention = SelfAttention(
        width,
        config.num_attention_heads,
        qkv_bias=config.bias,
        out_bias=config.bias,
        dropout=config.attention_probs_dropout_prob,
        qkv_std=width**-0.5,
        out_std=(width * config.num_hidden_layers) ** -0.5,
        cache_index=index,
    )
    mlp = MLP(width, config.intermediate_size or 4 * width, config.hidden_act, bias=config.bias, std=0.02)
    return Block(attention, mlp, partial(RMSNorm, width, config.layer_norm_eps), dropout=config.hidden_dropout_prob)


class IGPTModel(BackboneMixin, IGPTPreTrainedModel):
    """Under the causal objective, position i has seen the start token and the pixels of earlier turns.

    Under the masked objective it has seen every pixel but those in `bool_masked_pos`.
    """

    _auto_class = "AutoModel"

    def __init__(self, config: IGPTConfig) -> None:
        super().__init__(config)
        self.embeddings = PixelEmbeddings(config)
        self.blocks = nn.ModuleList(_block(config, index) for index in range(config.num_hidden_layers))
        self.norm = RMSNorm(config.hidden_size, config.layer_norm_eps)
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        return self.embeddings.colors

    @property
    def is_causal(self) -> bool:
        return self.config.objective != MASKED

    def check_pixels(self, input_ids: Tensor | None) -> Tensor:
        if input_ids is None or input_ids.is_floating_point() or input_ids.ndim != 2:
            raise InputError("iGPT takes input_ids, palette indices of shape (batch, pixels), from IGPTImageProcessor")
        # Reading values would stall an accelerator, where the embedding's own bounds check applies.
        readable = input_ids.is_cpu and input_ids.numel() and not torch.compiler.is_compiling()
        if readable and (input_ids.min() < 0 or input_ids.max() >= self.config.num_colors):
            raise InputError(
                f"input_ids must run from 0 to {self.config.num_colors - 1}; the model adds the start token"
            )
        return input_ids.long()

    def _previous_ids(self, input_ids: Tensor, cache: Any) -> Tensor:
        """What each position reads: the pixel before it. The cache carries that pixel from one chunk to the next."""
        first = torch.full_like(input_ids[:, :1], self.config.start_token_id)
        if cache is not None:
            first = cache.last_pixel if cache.get_seq_length() else first
            cache.last_pixel = input_ids[:, -1:]
        return torch.cat([first, input_ids[:, :-1]], dim=1)

    def _embed(
        self,
        input_ids: Tensor | None,
        previous_ids: Tensor | None = None,
        masked: Tensor | None = None,
        cache: Any = None,
    ) -> tuple[Tensor, dict[str, Any]]:
        """The tokens, and the options under which they attend."""
        config, pixels = self.config, self.check_pixels(input_ids) if previous_ids is None else previous_ids
        start, length = int(cache.get_seq_length()) if cache is not None else 0, pixels.shape[1]
        needs_whole = config.pixel_order == WAVEFRONT or (config.reads_neighbours and not self.is_causal)
        if start + length > config.num_pixels or (needs_whole and length < config.num_pixels):
            raise InputError(f"got {start + length} pixels, but this model's images have {config.num_pixels}")
        positions, hidden = torch.arange(start, start + length, device=pixels.device), None
        if self.is_causal and not config.reads_neighbours:
            ids = (self._previous_ids(pixels, cache) if previous_ids is None else previous_ids)[..., None]
        else:
            sources = self.embeddings.sources(positions)
            ids = self.embeddings.read(pixels, sources)
            hidden = None if masked is None else F.pad(masked.bool(), (0, 1))[..., sources]
        tokens, options = self.embeddings(ids, positions, hidden), rotary_angles(config, positions)
        if self.is_causal and config.pixel_order == WAVEFRONT:
            diagonals = turns(config, positions)
            return tokens, options | {"mask": diagonals <= diagonals[:, None]}
        if cache is None:
            return tokens, options | {"causal": self.is_causal}
        # With earlier keys in the cache, SDPA's own causal flag would align the mask to the wrong corner.
        num_keys, _ = cache.get_mask_sizes(length, 0)
        sees_all_keys = num_keys == start + 1
        mask = None if sees_all_keys else torch.arange(num_keys, device=pixels.device) <= positions[:, None]
        return tokens, options | {"mask": mask, "cache": cache}

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        bool_masked_pos: Tensor | None = None,
        *,
        previous_ids: Tensor | None = None,
        condition: Tensor | None = None,
        cache: Any = None,
        use_cache: bool = False,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        **kwargs: Any,
    ) -> IGPTModelOutput:
        """Decoding passes `previous_ids`, which are shifted already. `condition` (batch, width) joins every token."""
        if self.is_causal and bool_masked_pos is not None:
            raise InputError("bool_masked_pos needs a model with the masked objective; this one is causal")
        is_decoding = use_cache or cache is not None or previous_ids is not None
        if is_decoding and not self.is_causal:
            raise InputError("a model with the masked objective reads whole images, and has no cache")
        if is_decoding and self.config.reads_neighbours:
            raise InputError("a model that reads neighbours keeps a cache only inside `sample` and `generate`")
        if use_cache and cache is None:
            cache = DynamicCache()
        tokens, options = self._embed(input_ids, previous_ids, bool_masked_pos, cache)
        if condition is not None:
            tokens = tokens + condition[:, None]
        run = BlockRunner(self.config, output_hidden_states, output_attentions)
        hidden = self.norm(self._run(run, tokens, **options))
        pooled = self._pool(hidden) if hidden.shape[1] == self.config.num_pixels else None
        return IGPTModelOutput(hidden, pooled, cache, run.hidden_states, run.attentions)

    def _as_grid(self, tokens: Tensor) -> Tensor:
        return tokens.mT.unflatten(-1, height_and_width(self.config.image_size))  # (batch, width, rows, columns)

    def _pool(self, tokens: Tensor) -> Tensor:
        if self.config.pooling_grid == 1:
            return tokens.mean(1)
        return F.adaptive_avg_pool2d(self._as_grid(tokens), self.config.pooling_grid).flatten(1)

    def features(
        self, input_ids: Tensor, layers: Sequence[int] = (-1,), *, form: str = "tokens", norm: bool = True
    ) -> list[Tensor]:
        """Chosen layers as `tokens` (batch, pixels, width), a `grid` of pixels, or `pooled` (batch, features)."""
        check_form(form)
        shapes: dict[str, Any] = {"tokens": nn.Identity(), "grid": self._as_grid, "pooled": self._pool}
        tokens, options = self._embed(input_ids)
        states = self._raw_layers(tokens, layers, **options)
        return [shapes[form](layer_norm(raw) if norm else raw) for raw, layer_norm in states]
