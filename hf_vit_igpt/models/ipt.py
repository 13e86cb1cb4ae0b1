"""IPT (Chen et al., 2021): one transformer for several restorations, each with its own head, embedding and tail."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import initialization
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutputWithPooling, ImageSuperResolutionOutput
from transformers.utils import can_return_tuple

from .arguments import refuse_unused_arguments
from .base_model import VisionPreTrainedModel
from .embeddings import check_pixel_values, grid_to_tokens, sine_positions, tokens_to_grid
from .errors import InputError
from .ipt_config import IPTConfig, Restoration
from .layers import MLP, Attention, Block, BlockRunner, SelfAttention, with_std
from .tiles import blended_bands

_MEAN_COLOR = (0.4488, 0.4371, 0.4040)
_CONTRAST_TEMPERATURE = 0.07
# Norms rescale what a branch reads, so branches must start far smaller than the pixels that they are added to.
_BRANCH_STD = 1e-3


def _convolution(inputs: int, outputs: int, kernel: int, std: float | None = None) -> nn.Conv2d:
    return with_std(nn.Conv2d(inputs, outputs, kernel, padding="same"), std)


def _mlp(config: IPTConfig) -> MLP:
    mlp = MLP(config.hidden_size, config.intermediate_size or 0, "relu")
    with_std(mlp.fc2, _BRANCH_STD)
    return mlp


class Head(nn.Module):
    def __init__(self, config: IPTConfig) -> None:
        super().__init__()
        width = config.num_features
        self.stem = _convolution(config.num_channels, width, 3)
        self.units = nn.ModuleList(
            nn.Sequential(_convolution(width, width, 5), nn.ReLU(), _convolution(width, width, 5)) for _ in range(2)
        )

    def forward(self, pixels: Tensor) -> Tensor:
        features = self.stem(pixels)
        for unit in self.units:
            features = features + unit(features)
        return features


def _tail(config: IPTConfig, scale: int) -> nn.Sequential:
    width = config.num_features
    factors = {1: (), 2: (2,), 3: (3,), 4: (2, 2)}[scale]
    layers: list[nn.Module] = []
    for factor in factors:
        layers += [_convolution(width, width * factor**2, 3), nn.PixelShuffle(factor)]
    std = _BRANCH_STD if config.input_skip else None
    return nn.Sequential(*layers, _convolution(width, config.num_channels, 3, std))


class TokenTable(nn.Module):
    """A learned vector for each patch of a tile."""

    def __init__(self, config: IPTConfig, is_positions: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(config.num_tokens, config.hidden_size))
        self.side = config.tile_size // config.patch_size
        self.is_positions = is_positions

    def initialize(self) -> None:
        # Positions are added to the pixels' own features, which they must not drown.
        table = sine_positions(self.side, self.side, self.weight.shape[1])
        initialization.copy_(self.weight, table * (0.02 if self.is_positions else 1))


class DecoderBlock(GradientCheckpointingLayer):
    def __init__(self, config: IPTConfig) -> None:
        super().__init__()
        width = config.hidden_size
        self.norm1 = nn.LayerNorm(width)
        self.norm2 = nn.LayerNorm(width)
        self.norm3 = nn.LayerNorm(width)
        self.attention = Attention(width, config.num_attention_heads, bias=False, out_bias=False)
        self.cross_attention = Attention(width, config.num_attention_heads, bias=False, out_bias=False)
        for attention in (self.attention, self.cross_attention):
            with_std(attention.out, _BRANCH_STD)
        self.mlp = _mlp(config)

    def forward(self, hidden: Tensor, memory: Tensor, task: Tensor, explicit: bool) -> Tensor:
        normed = self.norm1(hidden)
        hidden = hidden + self.attention(normed + task, normed + task, normed, explicit=explicit)[0]
        hidden = hidden + self.cross_attention(self.norm2(hidden) + task, memory, memory, explicit=explicit)[0]
        return hidden + self.mlp(self.norm3(hidden))


def _encoder_block(config: IPTConfig) -> Block:
    width = config.hidden_size
    attention = SelfAttention(width, config.num_attention_heads, qkv_bias=False, out_bias=False, out_std=_BRANCH_STD)
    return Block(attention, _mlp(config), partial(nn.LayerNorm, width))


def _key(name: str) -> str:
    return f"for_{name}"  # a bare name such as `clear` would collide with ModuleDict's methods


class IPTPreTrainedModel(VisionPreTrainedModel):
    config_class = IPTConfig
    base_model_prefix = "ipt"
    main_input_name = "pixel_values"
    skips_parameters = True
    _no_split_modules = ["Block", "DecoderBlock"]
    _added_parts = ("heads", "task_embeddings")

    def _export_inputs(self, encoded: dict[str, Tensor]) -> dict[str, Tensor]:
        if len(self.config.restorations) > 1:
            raise InputError(
                f"a graph does one restoration: choose among {', '.join(self.config.restorations)} with --restoration"
            )
        return encoded

    def depth_groups(self) -> list[nn.Module]:
        return [*self.base_model.blocks, *self.base_model.decoder_blocks]


class IPTModel(IPTPreTrainedModel):
    """Reads one tile with values from 0 to 1, and resizes any other image to that. Each patch is a token."""

    _auto_class = "AutoModel"

    def __init__(self, config: IPTConfig) -> None:
        super().__init__(config)
        self.heads = nn.ModuleDict({_key(name): Head(config) for name in config.restorations})
        self.task_embeddings = nn.ModuleDict({_key(name): TokenTable(config) for name in config.restorations})
        self.mix = with_std(nn.Linear(config.hidden_size, config.hidden_size), _BRANCH_STD)
        self.positions = TokenTable(config, is_positions=True)
        self.blocks = nn.ModuleList(_encoder_block(config) for _ in range(config.num_hidden_layers))
        self.decoder_blocks = nn.ModuleList(DecoderBlock(config) for _ in range(config.num_decoder_layers))
        self.mlp = _mlp(config)
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        return self.heads

    def mean_color(self) -> Tensor:
        channels = _MEAN_COLOR if self.config.num_channels == 3 else _MEAN_COLOR[1:2]
        return torch.tensor(channels, device=self.device, dtype=self.dtype)[:, None, None]

    @can_return_tuple
    def forward(
        self,
        pixel_values: Tensor,
        restoration: str | None = None,
        *,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPooling:
        """The hidden states and attentions are the encoder's."""
        refuse_unused_arguments(self, kwargs)
        config = self.config
        check_pixel_values(pixel_values, config.num_channels)
        if pixel_values.shape[-2:] != (config.tile_size,) * 2:
            pixel_values = F.interpolate(pixel_values.float(), config.tile_size, mode="bilinear", antialias=True)
        key = _key(config.restoration(restoration).name)
        run = BlockRunner(self.config, output_hidden_states, output_attentions)
        features = self.heads[key](pixel_values.to(self.dtype) - self.mean_color())
        patches = grid_to_tokens(F.pixel_unshuffle(features, config.patch_size))  # (batch, tokens, width)
        embedded = patches + self.mix(patches) + self.positions.weight
        encoded = run(self.blocks, embedded)
        hidden = encoded
        for block in self.decoder_blocks:
            hidden = block(hidden, encoded, self.task_embeddings[key].weight, run.explicit)
        hidden = hidden + self.mlp(hidden) + patches
        return run.output(hidden, hidden.mean(1))


def contrastive_loss(tokens: Tensor) -> Tensor:
    """Among all the tokens of a batch, (batch, tokens, width), each should pick out those of its own image."""
    vectors = F.normalize(tokens.float().flatten(0, 1), dim=-1)
    images = torch.arange(len(tokens), device=tokens.device).repeat_interleave(tokens.shape[1])
    itself = torch.eye(len(vectors), dtype=torch.bool, device=tokens.device)
    similarities = vectors @ vectors.T / _CONTRAST_TEMPERATURE
    log_probabilities = similarities.masked_fill(itself, -torch.inf).log_softmax(-1)
    is_positive = (images[:, None] == images) & ~itself
    return -log_probabilities[is_positive].mean()


class IPTForImageRestoration(IPTPreTrainedModel):
    _auto_class = "AutoModelForImageToImage"
    main_outputs = ("reconstruction",)
    _inference_methods = ("_restore_tiles",)

    def __init__(self, config: IPTConfig) -> None:
        super().__init__(config)
        self.ipt = IPTModel(config)
        self.tails = nn.ModuleDict(
            {_key(name): _tail(config, Restoration.named(name).scale) for name in config.restorations}
        )
        self.post_init()

    def _traced_parts(self) -> list[nn.Module]:
        return [self.ipt, *self.tails.values()]

    def _restore_tiles(self, tiles: Tensor, restoration: Restoration, **options: Any) -> tuple[Tensor, Any]:
        config = self.config
        body = self.ipt(tiles, restoration.name, return_dict=True, **options)
        side = config.tile_size // config.patch_size
        features = F.pixel_shuffle(tokens_to_grid(body.last_hidden_state, (side, side)), config.patch_size)
        start = tiles if config.input_skip else self.ipt.mean_color()
        if config.input_skip and restoration.scale > 1:
            start = F.interpolate(tiles.float(), scale_factor=restoration.scale, mode="bicubic")
        return self.tails[_key(restoration.name)](features) + start.to(self.dtype), body

    def restored_bands(self, image: Tensor, restoration: str | None = None) -> Iterator[Tensor]:
        """One image's result as bands of rows from the top, so that it need never be held whole in floats."""
        config = self.config
        chosen = config.restoration(restoration)

        @torch.no_grad()
        def restore(tiles: Tensor) -> Tensor:
            restored, _ = self._restore_tiles(tiles, chosen)
            return restored

        return blended_bands(restore, image, (config.tile_size, config.tile_size), config.tile_overlap, chosen.scale)

    @can_return_tuple
    def forward(
        self,
        pixel_values: Tensor,
        restoration: str | None = None,
        labels: Tensor | None = None,
        *,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        **kwargs: Any,
    ) -> ImageSuperResolutionOutput:
        """`labels` are the clean tiles. Without them, in evaluation mode, images may have any size."""
        refuse_unused_arguments(self, kwargs)
        check_pixel_values(pixel_values, self.config.num_channels)
        output_options = {"output_hidden_states": output_hidden_states, "output_attentions": output_attentions}
        is_tile = pixel_values.shape[-2:] == (self.config.tile_size,) * 2
        if not is_tile:
            if self.training or labels is not None or any(output_options.values()):
                raise InputError(
                    f"training, labels and hidden states need tiles of {self.config.tile_size} pixels a side, "
                    f"not {tuple(pixel_values.shape[-2:])}"
                )
            whole = [torch.cat([*self.restored_bands(image, restoration)], dim=1) for image in pixel_values]
            return ImageSuperResolutionOutput(reconstruction=torch.stack(whole))
        restored, body = self._restore_tiles(pixel_values, self.config.restoration(restoration), **output_options)
        loss = None
        if labels is not None:
            if labels.shape != restored.shape:
                raise InputError(f"labels must have shape {tuple(restored.shape)}, not {tuple(labels.shape)}")
            loss = F.l1_loss(restored.float(), labels.float())
            if self.config.contrastive_loss_weight:
                # The paper's weight is for a difference where white is 255.
                loss = loss + self.config.contrastive_loss_weight / 255 * contrastive_loss(body.last_hidden_state)
        return ImageSuperResolutionOutput(
            loss=loss, reconstruction=restored, hidden_states=body.hidden_states, attentions=body.attentions
        )
