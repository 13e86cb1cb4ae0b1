"""The vision transformer (Dosovitskiy et al., 2021), without a head."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from transformers import initialization
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.utils import can_return_tuple

from .backbone import BackboneMixin, check_form
from .base_model import VisionPreTrainedModel
from .layers import MLP, Attention, Block, BlockRunner, GatedMLP, SelfAttention
from .vit_checkpoints import load_reshaped_tensors
from .vit_config import PatchViTConfig, ViTLayersConfig
from .vit_embeddings import PatchEmbeddings


class ReadsViTCheckpoints(VisionPreTrainedModel):
    base_model_prefix = "vit"
    main_input_name = "pixel_values"
    _keys_to_ignore_on_load_unexpected = [r"embeddings\.mask_token"]  # used only in DINO's pre-training
    _foreign_tensors = staticmethod(load_reshaped_tensors)  # type: ignore[assignment]


class PatchViTPreTrainedModel(ReadsViTCheckpoints):
    config_class = PatchViTConfig
    _adaptable_fields = ("image_size", "num_channels")

    @property
    def skips_parameters(self) -> bool:  # type: ignore[override]
        """A head that reads patches has no use for what only the backbone's own pooling needs."""
        return self.config.pooling == "map" or self.config.norm_class_token_only


def vit_block(config: ViTLayersConfig, index: int) -> Block:
    width, make_norm = config.hidden_size, partial(nn.LayerNorm, eps=config.layer_norm_eps)
    attention = SelfAttention(
        width,
        config.num_attention_heads,
        qkv_bias=config.qkv_bias,
        dropout=config.attention_probs_dropout_prob,
        make_qk_norm=make_norm if config.qk_norm else nn.Identity,
    )
    return Block(
        attention,
        (GatedMLP if config.gated_mlp else MLP)(width, config.intermediate_size or 4 * width, config.hidden_act),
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
        pooled = self.attention(self.probe.expand(patches.shape[0], -1, -1), patches, patches)[0][:, 0]
        return pooled + self.mlp(self.norm(pooled))


class PatchViTModel(BackboneMixin, PatchViTPreTrainedModel):
    """Tokens come in the order class, registers, patches (row by row)."""

    _auto_class = "AutoModel"

    def __init__(self, config: PatchViTConfig) -> None:
        super().__init__(config)
        self.embeddings = PatchEmbeddings(config)
        self.blocks = nn.ModuleList(vit_block(config, index) for index in range(config.num_hidden_layers))
        self.norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.map_head = MapHead(config) if config.pooling == "map" else None
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        return self.embeddings.patchify

    @can_return_tuple
    def forward(
        self,
        pixel_values: Tensor,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        *,
        may_drop_patches: bool = True,
        kept_patches: Tensor | None = None,
        pooled_only: bool = False,
        **kwargs: Any,
    ) -> BaseModelOutputWithPooling:
        """`kept_patches`, (batch, count), numbers the only patches to read.

        With `pooled_only`, `last_hidden_state` may lack the tokens that pooling does not read.
        """
        config, kept = self.config, kept_patches
        if kept is None and may_drop_patches and self.training and config.patch_dropout:
            count = prod(config.patch_grid(*pixel_values.shape[-2:]))
            order = torch.rand(len(pixel_values), count, device=pixel_values.device).argsort(1)
            kept = order[:, : max(1, round(count * (1 - config.patch_dropout)))]
        run = BlockRunner(config, output_hidden_states, output_attentions)
        num_needed = config.num_pooled_tokens if pooled_only and not config.pools_patches else None
        tokens, options = self.embeddings(pixel_values, kept), self.embeddings.block_options(pixel_values, kept)
        raw = self._run(run, tokens, num_needed=num_needed, **options)
        tokens = raw if config.norm_class_token_only else self.norm(raw)
        return run.output(tokens, self._pool(raw, tokens, self.norm))

    def _pool(self, raw: Tensor, tokens: Tensor, norm: nn.Module) -> Tensor:
        config, first_patch = self.config, self.config.num_prefix_tokens
        if self.map_head is not None:
            return self.map_head(tokens[:, first_patch:])
        first = (
            norm(raw[:, : config.num_pooled_tokens]).flatten(1)
            if config.norm_class_token_only
            else tokens[:, : config.num_pooled_tokens].flatten(1)
        )
        if not config.pools_patches:
            return first
        # Attention pooling has weights, which belong to the classifier; the bare backbone gives the mean.
        mean = norm(raw[:, first_patch:].mean(1)) if config.norm_after_pooling else tokens[:, first_patch:].mean(1)
        return torch.cat([first, mean], dim=-1) if config.num_pooled_tokens else mean

    def as_grid(self, tokens: Tensor, pixel_values: Tensor) -> Tensor:
        """The patch tokens as (batch, width, rows, columns)."""
        grid = self.config.patch_grid(*pixel_values.shape[-2:])
        return tokens[:, self.config.num_prefix_tokens :].mT.unflatten(-1, grid)

    def features(
        self, pixel_values: Tensor, layers: Sequence[int] = (-1,), *, form: str = "tokens", norm: bool = True
    ) -> list[Tensor]:
        """Chosen layers as `tokens` (batch, tokens, width), a `grid` of patches, or `pooled` (batch, features)."""
        check_form(form)
        features, options = [], self.embeddings.block_options(pixel_values)
        for raw, layer_norm in self._raw_layers(self.embeddings(pixel_values), layers, **options):
            layer_norm = layer_norm if norm else nn.Identity()
            tokens = layer_norm(raw)
            if form == "pooled":
                features.append(self._pool(raw, raw if self.config.norm_class_token_only else tokens, layer_norm))
            else:
                features.append(self.as_grid(tokens, pixel_values) if form == "grid" else tokens)
        return features
