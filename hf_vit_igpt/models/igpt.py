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
from transformers.utils.deprecation import deprecate_kwarg

from .arguments import refuse_unused_arguments
from .backbone import BackboneMixin, check_form
from .base_config import height_and_width
from .base_model import VisionPreTrainedModel
from .embeddings import tokens_to_grid
from .errors import InputError
from .igpt_config import CAUSAL, MASKED, WAVEFRONT, IGPTConfig
from .igpt_embeddings import PixelEmbeddings
from .igpt_neighbourhood import ColorEmbeddings
from .igpt_order import Size, decoding_steps, rotary_angles
from .igpt_windows import WindowAttention, window_options
from .layers import MLP, Block, BlockRunner, RMSNorm, SelfAttention

logger = logging.getLogger(__name__)

# Takes the cache under its earlier name too, exactly as stock models do.
accepts_past_key_values = deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")


class OutputWithCache(ModelOutput):
    cache: Any

    @property
    def past_key_values(self) -> Any:
        """The cache under its earlier name, which stock outputs keep too."""
        return self.cache


@dataclass
class IGPTModelOutput(OutputWithCache):
    last_hidden_state: Tensor | None = None
    pooler_output: Tensor | None = None
    cache: Any = None
    hidden_states: tuple[Tensor, ...] | None = None
    attentions: tuple[Tensor, ...] | None = None


def check_attention_mask(attention_mask: Tensor | None) -> None:
    if attention_mask is not None and (attention_mask.ndim != 2 or not attention_mask.all()):
        raise InputError("attention_mask must be all ones, as iGPT's images have no padding")


def _check_position_ids(position_ids: Tensor | None, positions: Tensor) -> None:
    if position_ids is not None and (position_ids.shape[-1] != len(positions) or (position_ids != positions).any()):
        raise InputError("position_ids must count the pixels in order, as they do by default")


class IGPTPreTrainedModel(VisionPreTrainedModel):
    config_class = IGPTConfig
    base_model_prefix = "igpt"
    main_input_name = "input_ids"
    _keys_to_ignore_on_load_unexpected = [r"\.attn\.bias$", r"\.attn\.masked_bias$"]  # ImageGPT's stored causal masks
    _input_embed_layer = "colors"

    def get_input_embeddings(self) -> nn.Module:
        if self.config.full_color:  # it has no table of ids
            return self.base_model.embeddings.projection
        return super().get_input_embeddings()

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> nn.Embedding:
        raise InputError("resize_token_embeddings does not apply to iGPT, whose tokens are its palette's colours")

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
    make_attention: Any = SelfAttention
    if config.attention_window is not None:
        make_attention = partial(WindowAttention, side=config.attention_window)
    attention = make_attention(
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
    """Under the causal objective, position i has seen the start token and the pixels that are decoded before it.

    Under the masked objective it has seen every pixel but those in `bool_masked_pos`.
    """

    _auto_class = "AutoModel"

    def __init__(self, config: IGPTConfig) -> None:
        super().__init__(config)
        self.embeddings: Any = ColorEmbeddings(config) if config.full_color else PixelEmbeddings(config)
        self.blocks = nn.ModuleList(_block(config, index) for index in range(config.num_hidden_layers))
        self.norm = RMSNorm(config.hidden_size, config.layer_norm_eps)
        self.post_init()

    @property
    def is_causal(self) -> bool:
        return self.config.objective != MASKED

    def check_pixels(self, input_ids: Tensor | None) -> Tensor:
        if input_ids is None or input_ids.is_floating_point() or input_ids.ndim != 2:
            raise InputError(
                "iGPT takes input_ids, palette indices or packed colours of shape (batch, pixels), from "
                "IGPTImageProcessor"
            )
        # Reading values would stall an accelerator, where the embedding's own bounds check applies.
        can_read = input_ids.is_cpu and input_ids.numel() > 0 and not torch.compiler.is_compiling()
        if can_read and (input_ids.min() < 0 or input_ids.max() >= self.config.vocab_size):
            raise InputError(
                f"input_ids must run from 0 to {self.config.vocab_size - 1}; the model adds the start token"
            )
        return input_ids.long()

    def _check_arguments(self, bool_masked_pos: Tensor | None, inputs_embeds: Tensor | None, uses_cache: bool) -> None:
        if self.is_causal and bool_masked_pos is not None:
            raise InputError("bool_masked_pos needs a model with the masked objective; this one is causal")
        if uses_cache and not self.is_causal:
            raise InputError("a masked model reads whole images, so it takes no use_cache, cache or past_key_values")
        if uses_cache and self.config.reads_neighbours:
            raise InputError(
                "a model that reads neighbours takes no use_cache, cache or past_key_values; "
                "it keeps a cache only inside `sample` and `generate`"
            )
        if inputs_embeds is not None and self.config.reads_neighbours:
            raise InputError(
                "a model that reads neighbours embeds each pixel several ways, so it takes no inputs_embeds"
            )

    def check_size(self, image_sizes: Any = None) -> Size:
        """The height and width of a batch's images: the model's own, or `image_sizes`, (2,) or (batch, 2)."""
        own_size = height_and_width(self.config.image_size)
        if image_sizes is None:
            return own_size
        sizes = torch.atleast_2d(torch.as_tensor(image_sizes)).unique(dim=0).tolist()
        if len(sizes) != 1:
            raise InputError(f"the images of a batch must have one size, not {sizes}")
        size = height_and_width(sizes[0])
        if size != own_size and self.config.attention_window is None:
            raise InputError(f"this model's images are {own_size[0]}x{own_size[1]}; other sizes need attention_window")
        return size

    def neighbour_ids(self, pixels: Tensor, size: Size) -> Tensor:
        """What each position reads, (batch, positions, neighbours). The start token stands for the image's outside."""
        sources = self.embeddings.sources(torch.arange(pixels.shape[1], device=pixels.device), size)
        return F.pad(pixels, (0, 1), value=self.config.start_token_id)[:, sources.transpose(0, 1)].transpose(1, 2)

    def _positions(self, pixels: Tensor, size: Size, cache: Any = None) -> Tensor:
        """The positions of `pixels`, (batch, count, ...), which follow those in the cache."""
        config = self.config
        start = 0 if cache is None else int(cache.get_seq_length())
        end = start + pixels.shape[1]
        num_pixels = size[0] * size[1]
        reads_later_rows = config.pixel_order == WAVEFRONT or (config.reads_neighbours and not self.is_causal)
        needs_whole_image = reads_later_rows or config.attention_window is not None
        if end > num_pixels or (needs_whole_image and end < num_pixels):
            raise InputError(f"got {end} pixels, but this model's images have {num_pixels}")
        return torch.arange(start, end, device=pixels.device)

    def _embed_ids(self, input_ids: Tensor, positions: Tensor, size: Size, bool_masked_pos: Tensor | None) -> Tensor:
        neighbour_ids = self.neighbour_ids(input_ids, size)
        if bool_masked_pos is None:
            return self.embeddings(neighbour_ids, positions)
        sources = self.embeddings.sources(positions, size)
        is_hidden = F.pad(bool_masked_pos.bool(), (0, 1))[..., sources]  # what lies outside is never hidden
        return self.embeddings(neighbour_ids, positions, is_hidden)

    def _embed_vectors(self, colors: Tensor, positions: Tensor, bool_masked_pos: Tensor | None, cache: Any) -> Tensor:
        """The same from the pixels' own embeddings, (batch, count, width), for a model without neighbours."""
        if self.is_causal:
            colors = self._shift_right(colors, cache)
        elif bool_masked_pos is not None:
            colors = colors.masked_fill(bool_masked_pos.bool()[..., None], 0.0)
        return colors + self.embeddings.positions(positions)

    def _shift_right(self, colors: Tensor, cache: Any) -> Tensor:
        """Each position reads the pixel before it. The cache carries that pixel from one chunk to the next."""
        num_cached = 0 if cache is None else int(cache.get_seq_length())
        if num_cached == 0:
            start_ids = torch.full((len(colors), 1), self.config.start_token_id, device=colors.device)
            first = self.embeddings.colors(start_ids)
        elif getattr(cache, "num_pixels_seen", None) == num_cached and cache.keys_seen is cache.layers[0].keys:
            first = cache.last_pixel
        else:
            raise InputError(
                "the cache must be the one that the last call of `forward` returned, and not cropped or reordered"
            )
        if cache is not None:
            cache.last_pixel = colors[:, -1:].detach()
            cache.num_pixels_seen = num_cached + colors.shape[1]
        return torch.cat([first, colors[:, :-1]], dim=1)

    def _block_options(self, tokens: Tensor, positions: Tensor, size: Size, cache: Any = None) -> dict[str, Any]:
        """The keyword arguments of the blocks: rotary angles, and what each position may attend to."""
        if self.config.attention_window is not None:
            return window_options(self.config, size, tokens.shape[0], tokens.device)
        options = rotary_angles(self.config, positions, size)
        if self.is_causal and self.config.pixel_order == WAVEFRONT:
            diagonals = decoding_steps(self.config, positions, size)
            return options | {"mask": diagonals <= diagonals[:, None]}
        if cache is None:
            return options | {"causal": self.is_causal}
        # With earlier keys in the cache, SDPA's own causal flag would align the mask to the wrong corner.
        num_keys, _ = cache.get_mask_sizes(len(positions), 0)
        sees_all_keys = num_keys == int(cache.get_seq_length()) + 1
        mask = None if sees_all_keys else torch.arange(num_keys, device=positions.device) <= positions[:, None]
        return options | {"mask": mask, "cache": cache}

    @can_return_tuple
    @accepts_past_key_values
    def forward(
        self,
        input_ids: Tensor | None = None,
        bool_masked_pos: Tensor | None = None,
        *,
        image_sizes: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        previous_ids: Tensor | None = None,
        condition: Tensor | None = None,
        cache: Any = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        **kwargs: Any,
    ) -> IGPTModelOutput:
        """`inputs_embeds` stands for `get_input_embeddings()(input_ids)`, so the model shifts it too.

        `generate` passes `previous_ids`, which are shifted already. `condition`, (batch, width), joins every token.
        `image_sizes` gives the height and width of images that lack the model's own size.
        """
        if input_ids is not None and inputs_embeds is not None:
            raise InputError("pass either input_ids or inputs_embeds, not both")
        if previous_ids is not None:
            pixels = previous_ids
        elif inputs_embeds is not None:
            pixels = inputs_embeds
        else:
            pixels = self.check_pixels(input_ids)
        refuse_unused_arguments(self, kwargs)
        check_attention_mask(attention_mask)
        if use_cache and cache is None:
            cache = DynamicCache()
        self._check_arguments(bool_masked_pos, inputs_embeds, uses_cache=cache is not None or previous_ids is not None)
        size = self.check_size(image_sizes)
        positions = self._positions(pixels, size, cache)
        _check_position_ids(position_ids, positions)

        if previous_ids is not None:
            tokens = self.embeddings(previous_ids[..., None], positions)
        elif inputs_embeds is not None:
            tokens = self._embed_vectors(inputs_embeds, positions, bool_masked_pos, cache)
        elif cache is not None:
            tokens = self._embed_vectors(self.embeddings.colors(pixels), positions, None, cache)
        else:
            tokens = self._embed_ids(pixels, positions, size, bool_masked_pos)
        if condition is not None:
            tokens = tokens + condition[:, None]
        run = BlockRunner(self.config, output_hidden_states, output_attentions)
        hidden = self.norm(self._run(run, tokens, **self._block_options(tokens, positions, size, cache)))
        if cache is not None and previous_ids is None:
            cache.keys_seen = cache.layers[0].keys  # reordering its rows replaces this tensor, but not `last_pixel`
        return IGPTModelOutput(
            last_hidden_state=hidden,
            pooler_output=self._pool(hidden, size) if hidden.shape[1] == size[0] * size[1] else None,
            cache=cache,
            hidden_states=run.hidden_states,
            attentions=run.attentions,
        )

    def _pool(self, tokens: Tensor, size: Size) -> Tensor:
        if self.config.pooling_grid == 1:
            return tokens.mean(1)
        return F.adaptive_avg_pool2d(tokens_to_grid(tokens, size), self.config.pooling_grid).flatten(1)

    def features(
        self,
        input_ids: Tensor,
        layers: Sequence[int] = (-1,),
        *,
        form: str = "tokens",
        norm: bool = True,
        image_sizes: Tensor | None = None,
    ) -> list[Tensor]:
        """Chosen layers as `tokens` (batch, pixels, width), a `grid` of pixels, or `pooled` (batch, features)."""
        check_form(form)
        pixels = self.check_pixels(input_ids)
        size = self.check_size(image_sizes)
        positions = self._positions(pixels, size)
        embedded = self._embed_ids(pixels, positions, size, None)
        features = []
        for raw, next_norm in self._raw_layers(embedded, layers, **self._block_options(embedded, positions, size)):
            tokens = next_norm(raw) if norm else raw
            if form == "pooled":
                features.append(self._pool(tokens, size))
            elif form == "grid":
                features.append(tokens_to_grid(tokens, size))
            else:
                features.append(tokens)
        return features
