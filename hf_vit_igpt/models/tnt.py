"""Transformer in Transformer (Han et al., 2021): a small transformer over each patch's words feeds a ViT."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import initialization
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.utils import can_return_tuple

from .arguments import refuse_unused_arguments
from .base_model import VisionPreTrainedModel
from .classifier import PooledClassifier
from .embeddings import GridEmbeddings, check_pixel_values, grid_to_tokens
from .layers import MLP, Block, BlockRunner, SelfAttention, output_layer, with_std
from .tnt_config import TNTConfig

_WORD_SIZE = 7


def _cut_into_tiles(grid: Tensor, side: int) -> Tensor:
    """(batch, channels, height, width) as (batch * tiles, channels, side, side)."""
    return grid.unflatten(3, (-1, side)).unflatten(2, (-1, side)).permute(0, 2, 4, 1, 3, 5).flatten(0, 2)


class WordsToPatch(nn.Module):
    """From (batch * patches, words, inner width) to (batch * patches, width)."""

    def __init__(self, config: TNTConfig, bias: bool, by_word: bool = False) -> None:
        super().__init__()
        self.by_word = by_word  # whether each word is normalised alone, as in timm's first TNT
        joined = config.words_per_side**2 * config.inner_hidden_size
        self.norm1 = nn.LayerNorm(config.inner_hidden_size if by_word else joined, config.layer_norm_eps)
        self.linear = nn.Linear(joined, config.hidden_size, bias=bias)
        self.norm2 = nn.Identity() if by_word else nn.LayerNorm(config.hidden_size, config.layer_norm_eps)

    def forward(self, words: Tensor) -> Tensor:
        joined = self.norm1(words).flatten(1) if self.by_word else self.norm1(words.flatten(1))
        return self.norm2(self.linear(joined))


class WordEmbeddings(GridEmbeddings):
    def __init__(self, config: TNTConfig) -> None:
        width = config.inner_hidden_size
        patchify = nn.Conv2d(config.num_channels, width, _WORD_SIZE, config.word_stride, _WORD_SIZE // 2)
        super().__init__(config, with_std(patchify, (config.num_channels * _WORD_SIZE**2) ** -0.5))
        self.word_positions = nn.Parameter(torch.empty(1, config.words_per_side**2, width))
        self.to_patch = WordsToPatch(config, bias=True)

    def initialize(self) -> None:
        super().initialize()
        initialization.normal_(self.word_positions, std=0.02)

    def forward(self, pixel_values: Tensor) -> tuple[Tensor, Tensor]:
        config = self.config
        check_pixel_values(pixel_values, config.num_channels)
        positions = self.positions_for(config.patch_grid(*pixel_values.shape[-2:]))
        pixels = pixel_values.to(positions.dtype)
        if config.legacy_layout:  # words see across the borders of their patch
            grids = _cut_into_tiles(self.patchify(pixels), config.words_per_side)
        else:
            grids = self.patchify(_cut_into_tiles(pixels, config.patch_size))
        words = grid_to_tokens(grids) + self.word_positions  # (batch * patches, words, inner width)
        patches = self.to_patch(words).unflatten(0, (-1, positions.shape[1] - 1))  # (batch, patches, width)
        tokens = torch.cat([self.class_token.expand(patches.shape[0], -1, -1), patches], dim=1)
        return words, self.dropout(tokens + positions)


def _block(config: TNTConfig, width: int, num_heads: int, inner: int | None, index: int) -> Block:
    return Block(
        SelfAttention(width, num_heads, qkv_bias=config.qkv_bias, dropout=config.attention_probs_dropout_prob),
        MLP(width, inner or 4 * width, config.hidden_act),
        partial(nn.LayerNorm, width, config.layer_norm_eps),
        dropout=config.hidden_dropout_prob,
        drop_path=config.drop_path_rate * index / max(1, config.num_hidden_layers - 1),
    )


class NestedBlock(nn.Module):
    def __init__(self, config: TNTConfig, index: int) -> None:
        super().__init__()
        self.inner = _block(
            config, config.inner_hidden_size, config.num_inner_heads, 4 * config.inner_hidden_size, index
        )
        self.to_patch = WordsToPatch(config, bias=config.legacy_layout, by_word=config.legacy_layout)
        self.outer = _block(config, config.hidden_size, config.num_attention_heads, config.intermediate_size, index)

    def forward(self, words: Tensor, tokens: Tensor, **options: Any) -> tuple[Tensor, Tensor, Tensor | None]:
        words, _ = self.inner(words, explicit=options["explicit"])
        patches = tokens[:, 1:] + self.to_patch(words).unflatten(0, (-1, tokens.shape[1] - 1))
        tokens, weights = self.outer(torch.cat([tokens[:, :1], patches], dim=1), **options)
        return words, tokens, weights


class TNTPreTrainedModel(VisionPreTrainedModel):
    config_class = TNTConfig
    base_model_prefix = "tnt"
    main_input_name = "pixel_values"
    _input_embed_layer = "patchify"
    _no_split_modules = ["NestedBlock"]
    _adaptable_fields = ("image_size", "num_channels")


class TNTModel(TNTPreTrainedModel):
    """Outputs are the outer transformer's: the class token, then the patches row by row."""

    _auto_class = "AutoModel"

    def __init__(self, config: TNTConfig) -> None:
        super().__init__(config)
        self.embeddings = WordEmbeddings(config)
        self.blocks = nn.ModuleList(NestedBlock(config, index) for index in range(config.num_hidden_layers))
        self.norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        pixel_values: Tensor,
        *,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        pooled_only: bool = False,
        **kwargs: Any,
    ) -> BaseModelOutputWithPooling:
        """With `pooled_only`, `last_hidden_state` may lack the tokens that pooling does not read."""
        refuse_unused_arguments(self, kwargs)
        run = BlockRunner(self.config, output_hidden_states, output_attentions)
        words, tokens = self.embeddings(pixel_values)

        def step(block: nn.Module, tokens: Tensor, **options: Any) -> tuple[Tensor, Tensor | None]:
            nonlocal words
            words, tokens, weights = block(words, tokens, **options)
            return tokens, weights

        pools_class_token = self.config.pooling == "cls"
        steps = [partial(step, block) for block in self.blocks]
        num_needed = 1 if pooled_only and pools_class_token else None
        tokens = self.norm(run(steps, tokens, num_needed))
        return run.output(tokens, tokens[:, 0] if pools_class_token else tokens[:, 1:].mean(1))


class TNTForImageClassification(PooledClassifier, TNTPreTrainedModel):
    _auto_class = "AutoModelForImageClassification"
    _classifier_fields = ("pooling", "num_hidden_layers")

    def __init__(self, config: TNTConfig) -> None:
        super().__init__(config)
        self.tnt = TNTModel(config)
        self.classifier = output_layer(config.hidden_size, config.num_labels)
        self.post_init()
