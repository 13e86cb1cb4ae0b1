"""The vision transformer (Dosovitskiy et al., 2021), without a head."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from transformers import initialization
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.utils import can_return_tuple

from .arguments import refuse_unused_arguments
from .backbone import BackboneMixin, check_form
from .base_config import height_and_width
from .base_model import VisionPreTrainedModel
from .embeddings import tokens_to_grid
from .errors import InputError
from .layers import MLP, Attention, Block, BlockRunner, GatedMLP, SelfAttention, run_blocks
from .salient_tokens import count_lower_blocks, draw_salient_tokens, take_tokens
from .vit_checkpoints import load_reshaped_tensors
from .vit_config import PatchViTConfig, ViTLayersConfig
from .vit_embeddings import PatchEmbeddings


class ReadsViTCheckpoints(VisionPreTrainedModel):
    base_model_prefix = "vit"
    main_input_name = "pixel_values"
    _keys_to_ignore_on_load_unexpected = [r"embeddings\.mask_token"]  # loaded only with `use_mask_token`
    _input_embed_layer = "patchify"
    _foreign_tensors = staticmethod(load_reshaped_tensors)  # type: ignore[assignment]


class PatchViTPreTrainedModel(ReadsViTCheckpoints):
    config_class = PatchViTConfig
    _adaptable_fields = ("image_size", "num_channels")
    _optional_keys = ("embeddings.mask_token",)

    @property
    def skips_parameters(self) -> bool:  # type: ignore[override]
        """The MAP head and CLIP's final norm serve only the pooled output, which some heads do not read."""
        return self.config.pooling == "map" or self.config.norm_class_token_only


def vit_block(config: ViTLayersConfig, index: int) -> Block:
    width = config.hidden_size
    make_norm = partial(nn.LayerNorm, eps=config.layer_norm_eps)
    mlp_class = GatedMLP if config.gated_mlp else MLP
    attention = SelfAttention(
        width,
        config.num_attention_heads,
        qkv_bias=config.qkv_bias,
        dropout=config.attention_probs_dropout_prob,
        make_qk_norm=make_norm if config.qk_norm else nn.Identity,
    )
    return Block(
        attention,
        mlp_class(width, config.intermediate_size or 4 * width, config.hidden_act),
        partial(make_norm, width),
        dropout=config.hidden_dropout_prob,
        drop_path=config.drop_path_rate * index / max(1, config.num_hidden_layers - 1),
        layer_scale=config.layer_scale,
    )


class MapHead(nn.Module):
    """SigLIP's multihead attention pooling: one learned query reads the patches, and an MLP follows."""

    def __init__(self, config: PatchViTConfig) -> None:
        super().__init__()
        width = config.hidden_size
        self.probe = nn.Parameter(torch.empty(1, 1, width))
        self.attention = Attention(width, config.num_attention_heads)
        self.norm = nn.LayerNorm(width, config.layer_norm_eps)
        self.mlp = MLP(width, config.intermediate_size or 4 * width, config.hidden_act)

    def initialize(self) -> None:
        initialization.normal_(self.probe, std=0.02)

    def forward(self, patches: Tensor) -> Tensor:
        queries = self.probe.expand(patches.shape[0], -1, -1)
        attended, _ = self.attention(queries, patches, patches)
        pooled = attended[:, 0]
        return pooled + self.mlp(self.norm(pooled))


class PatchViTModel(BackboneMixin, PatchViTPreTrainedModel):
    """Tokens come in the order class, registers, patches (row by row).

    As in transformers' ViT, `add_pooling_layer=False` leaves out `pooler_output`, and `use_mask_token=True` adds the
    learned token that replaces the patches in `bool_masked_pos`.
    """

    _auto_class = "AutoModel"
    # `optimize` sets this on its copy: a faster way from whole images to the tokens of some layers, before any norm.
    image_engine: Callable[..., list[Tensor]] | None = None

    def __init__(self, config: PatchViTConfig, add_pooling_layer: bool = True, use_mask_token: bool = False) -> None:
        super().__init__(config)
        self.embeddings = PatchEmbeddings(config, use_mask_token=use_mask_token)
        self.blocks = nn.ModuleList(vit_block(config, index) for index in range(config.num_hidden_layers))
        self.norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.has_pooling = add_pooling_layer
        self.map_head = MapHead(config) if add_pooling_layer and config.pooling == "map" else None
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        pixel_values: Tensor | None = None,
        bool_masked_pos: Tensor | None = None,
        *,
        attention_mask: Tensor | None = None,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        may_drop_patches: bool = True,
        kept_patches: Tensor | None = None,
        pooled_only: bool = False,
        cached_tokens: Tensor | None = None,
        cached_layer: int = 0,
        token_fraction: float = 1.0,
        **kwargs: Any,
    ) -> BaseModelOutputWithPooling:
        """`kept_patches`, (batch, count), holds the indices of the only patches to read.

        With `pooled_only`, `last_hidden_state` may lack the tokens that pooling does not read.

        `cached_tokens`, (batch, tokens, width), take the place of `pixel_values` of the config's size. They are the
        output of block `cached_layer`. With `token_fraction`, the upper blocks read only that fraction of the patches.
        """
        refuse_unused_arguments(self, kwargs)
        config = self.config
        if cached_tokens is not None:
            grid = config.patch_grid(*height_and_width(config.image_size))
            options = self.embeddings.block_options_for_grid(grid, cached_tokens.device)
            return self._forward_from(cached_layer, cached_tokens.to(self.dtype), token_fraction, options)
        if pixel_values is None:
            raise InputError("the model needs pixel_values")
        drops_patches = self.training and config.patch_dropout > 0 and may_drop_patches
        if drops_patches and kept_patches is None and attention_mask is None:
            kept_patches = self._choose_kept_patches(pixel_values)
        if token_fraction < 1:
            options = self.embeddings.block_options(pixel_values, kept_patches)
            return self._forward_from(0, self.embeddings(pixel_values, kept_patches), token_fraction, options)

        run = BlockRunner(config, output_hidden_states, output_attentions)
        reads_whole_image = kept_patches is None and bool_masked_pos is None and attention_mask is None
        if self.image_engine is not None and reads_whole_image and not run.runs_in_full:
            (raw,) = self.image_engine(pixel_values, [len(self.blocks)], pooled_only)
        else:
            tokens = self.embeddings(pixel_values, kept_patches, bool_masked_pos)
            options = self.embeddings.block_options(pixel_values, kept_patches)
            num_needed = config.num_pooled_tokens if pooled_only and not config.pools_patches else None
            if attention_mask is None:
                raw = self._run(run, tokens, num_needed=num_needed, **options)
            else:  # no inference engine takes a mask
                mask = _expand_attention_mask(attention_mask, tokens)
                raw = run(self.blocks, tokens, num_needed, mask=mask, **options)
        return self._output(run, raw)

    def _forward_from(
        self, layer: int, tokens: Tensor, token_fraction: float, options: dict[str, Any]
    ) -> BaseModelOutputWithPooling:
        """Run the blocks above `layer`. `options` are the blocks' keywords, with one row for each token."""
        first_upper_block = max(layer, count_lower_blocks(len(self.blocks)))
        tokens = run_blocks(self.blocks[layer:first_upper_block], tokens, **options)
        if token_fraction < 1:
            indices = draw_salient_tokens(tokens, self.config.num_prefix_tokens, token_fraction)
            tokens = take_tokens(tokens, indices)
            options = {name: take_tokens(values, indices) for name, values in options.items()}
        run = BlockRunner()
        return self._output(run, run(self.blocks[first_upper_block:], tokens, **options))

    def _output(self, run: BlockRunner, raw: Tensor) -> BaseModelOutputWithPooling:
        tokens = raw if self.config.norm_class_token_only else self.norm(raw)
        pooled = self._pool(raw, tokens, self.norm) if self.has_pooling else None
        return run.output(tokens, pooled)

    def _choose_kept_patches(self, pixel_values: Tensor) -> Tensor:
        """Patch dropout: a random subset of each image's patches, as (batch, count) indices."""
        num_patches = prod(self.config.patch_grid(*pixel_values.shape[-2:]))
        num_kept = max(1, round(num_patches * (1 - self.config.patch_dropout)))
        order = torch.rand(len(pixel_values), num_patches, device=pixel_values.device).argsort(1)
        return order[:, :num_kept]

    def _pool(self, raw: Tensor, tokens: Tensor, norm: nn.Module) -> Tensor:
        """`raw` is a block's output, and `tokens` is that output as `last_hidden_state` has it."""
        config = self.config
        first_patch = config.num_prefix_tokens
        if self.map_head is not None:
            return self.map_head(tokens[:, first_patch:])
        if config.norm_class_token_only:
            prefix = norm(raw[:, : config.num_pooled_tokens]).flatten(1)
        else:
            prefix = tokens[:, : config.num_pooled_tokens].flatten(1)
        if not config.pools_patches:
            return prefix
        # Attention pooling has weights, which belong to the classifier; the bare backbone gives the mean.
        mean = norm(raw[:, first_patch:].mean(1)) if config.norm_after_pooling else tokens[:, first_patch:].mean(1)
        return torch.cat([prefix, mean], dim=-1) if config.num_pooled_tokens else mean

    def as_grid(self, tokens: Tensor, pixel_values: Tensor) -> Tensor:
        """The patch tokens as (batch, width, rows, columns)."""
        grid = self.config.patch_grid(*pixel_values.shape[-2:])
        return tokens_to_grid(tokens[:, self.config.num_prefix_tokens :], grid)

    def features(
        self, pixel_values: Tensor, layers: Sequence[int] = (-1,), *, form: str = "tokens", norm: bool = True
    ) -> list[Tensor]:
        """Chosen layers as `tokens` (batch, tokens, width), a `grid` of patches, or `pooled` (batch, features)."""
        check_form(form)
        features = []
        for raw, next_norm in self._raw_layers_of_images(pixel_values, layers):
            layer_norm = next_norm if norm else nn.Identity()
            tokens = layer_norm(raw)
            if form == "pooled":
                features.append(self._pool(raw, raw if self.config.norm_class_token_only else tokens, layer_norm))
            elif form == "grid":
                features.append(self.as_grid(tokens, pixel_values))
            else:
                features.append(tokens)
        return features

    def _raw_layers_of_images(self, pixel_values: Tensor, layers: Sequence[int]) -> list[tuple[Tensor, nn.Module]]:
        if self.image_engine is None:
            options = self.embeddings.block_options(pixel_values)
            return self._raw_layers(self.embeddings(pixel_values), layers, **options)
        numbers = [self._layer_number(layer) for layer in layers]
        states = self.image_engine(pixel_values, numbers)
        return [(raw, self._norm_after(number)) for raw, number in zip(states, numbers, strict=True)]


def _expand_attention_mask(attention_mask: Tensor, tokens: Tensor) -> Tensor:
    """transformers' mask is 1 for each token that may be read, (batch, tokens), or is already four-dimensional."""
    if attention_mask.ndim == 4:
        return attention_mask.to(tokens.dtype) if attention_mask.is_floating_point() else attention_mask.bool()
    if attention_mask.shape != tokens.shape[:2]:
        expected = tuple(tokens.shape[:2])
        raise InputError(
            f"attention_mask must have shape (batch, tokens) = {expected}, not {tuple(attention_mask.shape)}"
        )
    return attention_mask.bool()[:, None, None]  # (batch, 1, 1, keys)
