"""The vision transformer (Dosovitskiy et al., 2021), without a head."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.utils import can_return_tuple

from .backbone import BackboneMixin, check_form
from .base_model import VisionPreTrainedModel
from .layers import MLP, Block, BlockRunner, SelfAttention
from .vit_checkpoints import register_weight_names
from .vit_config import PatchViTConfig, ViTLayersConfig
from .vit_embeddings import PatchEmbeddings

register_weight_names(PatchViTConfig.model_type)


class PatchViTPreTrainedModel(VisionPreTrainedModel):
    config_class = PatchViTConfig
    base_model_prefix = "vit"
    main_input_name = "pixel_values"
    _keys_to_ignore_on_load_unexpected = [r"embeddings\.mask_token"]  # used only in DINOv2's pre-training
    _adaptable_fields = ("image_size", "num_channels")


def vit_block(config: ViTLayersConfig, index: int) -> Block:
    width = config.hidden_size
    return Block(
        SelfAttention(
            width, config.num_attention_heads, qkv_bias=config.qkv_bias, dropout=config.attention_probs_dropout_prob
        ),
        MLP(width, config.intermediate_size or 4 * width, config.hidden_act),
        partial(nn.LayerNorm, width, config.layer_norm_eps),
        dropout=config.hidden_dropout_prob,
        drop_path=config.drop_path_rate * index / max(1, config.num_hidden_layers - 1),
        layer_scale=config.layer_scale,
    )


class PatchViTModel(BackboneMixin, PatchViTPreTrainedModel):
    """Tokens come in the order class, registers, patches (row by row)."""

    _auto_class = "AutoModel"

    def __init__(self, config: PatchViTConfig) -> None:
        super().__init__(config)
        self.embeddings = PatchEmbeddings(config)
        self.blocks = nn.ModuleList(vit_block(config, index) for index in range(config.num_hidden_layers))
        self.norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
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
        pooled_only: bool = False,
        **kwargs: Any,
    ) -> BaseModelOutputWithPooling:
        """With `pooled_only`, `last_hidden_state` may lack the tokens that pooling does not read."""
        run = BlockRunner(self.config, output_hidden_states, output_attentions)
        num_needed = 1 if pooled_only and self.config.pooling == "cls" else None
        hidden = self._run(run, self.embeddings(pixel_values, may_drop_patches), num_needed=num_needed)
        tokens = self.norm(hidden)
        return run.output(tokens, self._pool(hidden, tokens, self.norm))

    def _pool(self, raw: Tensor, normed: Tensor, norm: nn.Module) -> Tensor:
        if self.config.pooling == "cls":
            return normed[:, 0]
        # Attention pooling has weights, which belong to the classifier; the bare backbone gives the mean.
        first_patch = self.config.num_prefix_tokens
        mean = norm(raw[:, first_patch:].mean(1)) if self.config.norm_after_pooling else normed[:, first_patch:].mean(1)
        return torch.cat([normed[:, 0], mean], dim=-1) if self.config.pooling == "cls_mean" else mean

    def as_grid(self, tokens: Tensor, pixel_values: Tensor) -> Tensor:
        """The patch tokens as (batch, width, rows, columns)."""
        grid = self.config.patch_grid(*pixel_values.shape[-2:])
        return tokens[:, self.config.num_prefix_tokens :].mT.unflatten(-1, grid)

    def features(
        self, pixel_values: Tensor, layers: Sequence[int] = (-1,), *, form: str = "tokens", norm: bool = True
    ) -> list[Tensor]:
        """Chosen layers as `tokens` (batch, tokens, width), a `grid` of patches, or `pooled` (batch, features)."""
        check_form(form)
        features = []
        for raw, layer_norm in self._raw_layers(self.embeddings(pixel_values), layers):
            layer_norm = layer_norm if norm else nn.Identity()
            tokens = layer_norm(raw)
            if form == "pooled":
                features.append(self._pool(raw, tokens, layer_norm))
            else:
                features.append(self.as_grid(tokens, pixel_values) if form == "grid" else tokens)
        return features
