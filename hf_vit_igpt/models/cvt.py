"""The convolutional vision transformer (Wu et al., 2021)."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.module_tracker import ModuleTracker
from transformers import initialization
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.utils import can_return_tuple

from .arguments import refuse_unused_arguments
from .base_config import VisionConfig
from .base_model import VisionPreTrainedModel
from .classifier import PooledClassifier
from .cvt_config import StagedCvTConfig
from .embeddings import ConvStem, check_pixel_values, grid_to_tokens, tokens_to_grid
from .layers import MLP, Attention, Block, BlockRunner, output_layer, with_std

_TRACKER = ModuleTracker()  # tells whether a backward pass is running


class LocalFilter(nn.Module):
    """A depthwise 3x3 convolution and a batch norm."""

    def __init__(self, width: int, stride: int) -> None:
        super().__init__()
        self.convolution = with_std(nn.Conv2d(width, width, 3, stride, 1, groups=width, bias=False), 0.1)
        self.normalization = nn.BatchNorm2d(width)

    def forward(self, grid: Tensor) -> Tensor:
        grid = self.convolution(grid)
        norm: Any = self.normalization
        # A frozen backbone must keep its statistics too, and a single value has none.
        uses_batch_statistics = norm.weight.requires_grad and self.training and grid[:, 0].numel() > 1
        if uses_batch_statistics and not _TRACKER.is_bw:
            grid = norm(grid)
        else:  # activation checkpointing runs this again in the backward pass, where the batch must not count twice
            mean = norm.running_mean.clone()
            variance = norm.running_var.clone()
            grid = F.batch_norm(grid, mean, variance, norm.weight, norm.bias, uses_batch_statistics, eps=norm.eps)
        return grid_to_tokens(grid)  # (batch, cells, width)


class ConvAttention(Attention):
    def __init__(self, config: VisionConfig, stage: int) -> None:
        width = config.hidden_sizes[stage]
        dropout = config.attention_probs_dropout_prob
        super().__init__(width, config.stage_heads[stage], bias=config.qkv_bias, dropout=dropout)
        self.query_filter = LocalFilter(width, stride=1)
        self.key_filter = LocalFilter(width, config.key_strides[stage])
        self.value_filter = LocalFilter(width, config.key_strides[stage])

    def forward(  # type: ignore[override]
        self, hidden: Tensor, shape: tuple[int, int], explicit: bool = False, num_queries: int | None = None
    ) -> tuple[Tensor, Tensor | None]:
        num_prefix = hidden.shape[1] - shape[0] * shape[1]
        grid = tokens_to_grid(hidden[:, num_prefix:], shape)

        def filter_tokens(local_filter: LocalFilter) -> Tensor:
            cells = local_filter(grid)
            return torch.cat([hidden[:, :num_prefix], cells], dim=1) if num_prefix else cells  # not the class token

        # CvT scales the scores by the whole width, and not by a head's.
        query = self.query(filter_tokens(self.query_filter)[:, :num_queries]) * self.num_heads**-0.5
        key = self.key(filter_tokens(self.key_filter))
        value = self.value(filter_tokens(self.value_filter))
        query, key, value = map(self._split_heads, (query, key, value))
        return self._attend(query, key, value, mask=None, causal=False, explicit=explicit)


def _patchify(config: VisionConfig, stage: int) -> nn.Conv2d:
    in_channels = config.hidden_sizes[stage - 1] if stage else config.num_channels
    size = config.patch_sizes[stage]
    layer = nn.Conv2d(
        in_channels, config.hidden_sizes[stage], size, config.patch_strides[stage], config.patch_paddings[stage]
    )
    return with_std(layer, (in_channels * size**2) ** -0.5)


class Stage(nn.Module):
    def __init__(self, config: VisionConfig, index: int) -> None:
        super().__init__()
        width = config.hidden_sizes[index]
        depth = config.depths[index]
        is_last = index == len(config.depths) - 1
        drop_path_rate = config.drop_path_rate if is_last else 0.0
        make_norm = partial(nn.LayerNorm, width, config.layer_norm_eps)
        self.patchify = _patchify(config, index) if index else nn.Identity()
        self.norm = make_norm()
        self.class_token = nn.Parameter(torch.empty(1, 1, width)) if is_last and config.pooling == "cls" else None
        self.dropout = nn.Dropout(config.hidden_dropout_prob)
        self.blocks = nn.ModuleList(
            Block(
                ConvAttention(config, index),
                MLP(width, config.intermediate_sizes[index], config.hidden_act),
                make_norm,
                dropout=config.hidden_dropout_prob,
                drop_path=drop_path_rate * number / max(1, depth - 1),
            )
            for number in range(depth)
        )

    def initialize(self) -> None:
        if self.class_token is not None:
            initialization.normal_(self.class_token, std=0.02)

    def forward(self, grid: Tensor, run: BlockRunner) -> tuple[Tensor, Tensor]:
        """The stage's tokens, and those of its cells as a grid again."""
        grid = self.patchify(grid)  # (batch, width, rows, columns)
        tokens = self.norm(grid_to_tokens(grid))
        if self.class_token is not None:
            tokens = torch.cat([self.class_token.expand(tokens.shape[0], -1, -1), tokens], dim=1)
        rows, columns = grid.shape[2:]
        tokens = run(self.blocks, self.dropout(tokens), shape=(rows, columns))
        return tokens, tokens_to_grid(tokens[:, -rows * columns :], (rows, columns))


class _Stem(ConvStem):
    def set_image_size(self, image_size: int | list[int]) -> None:
        self.config.image_size = image_size  # no tensor depends on it

    def forward(self, pixel_values: Tensor) -> Tensor:
        check_pixel_values(pixel_values, self.config.num_channels)
        self.config.check_size(*pixel_values.shape[2:])
        return self.patchify(pixel_values.to(self.patchify.weight.dtype))


class StagedCvTPreTrainedModel(VisionPreTrainedModel):
    config_class = StagedCvTConfig
    base_model_prefix = "cvt"
    main_input_name = "pixel_values"
    _input_embed_layer = "patchify"
    _adaptable_fields = ("image_size", "num_channels")

    def depth_groups(self) -> list[nn.Module]:
        groups = [self.base_model.embeddings]
        for stage in self.base_model.stages:
            groups += [stage, *stage.blocks[1:]]  # a later group takes its parameters from an earlier one
        return groups


class StagedCvTModel(StagedCvTPreTrainedModel):
    """The last stage's tokens, class token first. As in transformers, the final norm belongs to the classifier."""

    _auto_class = "AutoModel"

    def __init__(self, config: StagedCvTConfig) -> None:
        super().__init__(config)
        self.embeddings = _Stem(config, _patchify(config, 0))
        self.stages = nn.ModuleList(Stage(config, index) for index in range(len(config.depths)))
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        pixel_values: Tensor,
        *,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPooling:
        refuse_unused_arguments(self, kwargs)
        run = BlockRunner(self.config, output_hidden_states, output_attentions)
        grid = self.embeddings(pixel_values)
        for stage in self.stages:
            tokens, grid = stage(grid, run)
        return run.output(tokens, tokens[:, 0] if self.config.pooling == "cls" else tokens.mean(1))


class StagedCvTForImageClassification(PooledClassifier, StagedCvTPreTrainedModel):
    _auto_class = "AutoModelForImageClassification"

    def __init__(self, config: StagedCvTConfig) -> None:
        super().__init__(config)
        self.cvt = StagedCvTModel(config)
        self.head_norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.classifier = output_layer(config.hidden_size, config.num_labels)
        self.post_init()

    def _pooled(self, outputs: Any) -> Tensor:
        if self.config.pooling == "cls":
            return self.head_norm(outputs.pooler_output)
        return self.head_norm(outputs.last_hidden_state).mean(1)
