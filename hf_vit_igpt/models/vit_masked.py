"""The ViT as a masked autoencoder (He et al., 2021): it reads some patches, and a small decoder rebuilds the rest."""

import copy
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import initialization
from transformers.utils import ModelOutput, can_return_tuple

from .embeddings import Grid, resized_positions, start_from_sines
from .errors import InputError
from .layers import run_blocks
from .vit import PatchViTModel, PatchViTPreTrainedModel, vit_block
from .vit_config import PatchViTConfig, ViTLayersConfig

_HEAD_WIDTH, _MAX_HEADS = 32, 16  # of the paper's decoder
_EPSILON = 1e-6


@dataclass
class MaskedPatchOutput(ModelOutput):
    loss: Tensor | None = None
    logits: Tensor | None = None  # (batch, patches, a patch's rows * columns * channels)
    mask: Tensor | None = None  # (batch, patches), true where a patch was hidden
    errors: Tensor | None = None  # (batch,), each image's loss
    hidden_states: tuple[Tensor, ...] | None = None
    attentions: tuple[Tensor, ...] | None = None


def _with_decoder_sizes(config: PatchViTConfig) -> PatchViTConfig:
    """Unless it is told, the decoder is about two thirds as wide as the encoder."""
    config = copy.deepcopy(config)
    num_heads = min(_MAX_HEADS, max(1, config.hidden_size * 2 // 3 // _HEAD_WIDTH))
    width = config.decoder_hidden_size = config.decoder_hidden_size or num_heads * _HEAD_WIDTH
    config.decoder_num_attention_heads = config.decoder_num_attention_heads or max(1, width // _HEAD_WIDTH)
    config.decoder_intermediate_size = config.decoder_intermediate_size or 4 * width
    return config


class PatchDecoder(nn.Module):
    def __init__(self, config: PatchViTConfig, grid: Grid) -> None:
        super().__init__()
        sizes = ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")
        shared = {name: getattr(config, name) for name in ("hidden_act", "layer_norm_eps", "qkv_bias")}
        layers = ViTLayersConfig(**{name: getattr(config, f"decoder_{name}") for name in sizes}, **shared)
        width, self.grid = layers.hidden_size, grid
        self.embed = nn.Linear(config.hidden_size, width)
        self.mask_token = nn.Parameter(torch.empty(1, 1, width))
        self.positions = nn.Parameter(torch.empty(1, config.num_prefix_tokens + prod(grid), width))
        self.blocks = nn.ModuleList(vit_block(layers, index) for index in range(layers.num_hidden_layers))
        self.norm = nn.LayerNorm(width, config.layer_norm_eps)
        self.predict = nn.Linear(width, config.num_channels * config.patch_size**2)

    def initialize(self) -> None:
        initialization.normal_(self.mask_token, std=0.02)
        start_from_sines(self.positions, self.grid)

    def forward(self, encoded: Tensor, kept: Tensor, grid: Grid) -> Tensor:
        encoded, first = self.embed(encoded).to(self.mask_token.dtype), encoded.shape[1] - kept.shape[1]
        patches = self.mask_token.expand(encoded.shape[0], prod(grid), -1)
        patches = patches.scatter(1, kept[..., None].expand_as(encoded[:, first:]), encoded[:, first:])
        hidden = torch.cat([encoded[:, :first], patches], dim=1) + resized_positions(self.positions, self.grid, grid)
        return self.predict(self.norm(run_blocks(self.blocks, hidden)[:, first:]))


class PatchViTForMaskedImageModeling(PatchViTPreTrainedModel):
    """The loss is the squared error on the hidden patches, and needs no labels.

    Those are `bool_masked_pos`, (batch, patches), or else the `mask_ratio` of them whose `noise` is highest, as in
    transformers' MAE. With neither, they are random in training, and come from a fixed seed in evaluation.
    """

    _auto_class = "AutoModelForMaskedImageModeling"

    def __init__(self, config: PatchViTConfig) -> None:
        super().__init__(config := _with_decoder_sizes(config))
        self.vit = PatchViTModel(config)
        self.decoder = PatchDecoder(config, self.vit.embeddings.native_grid)
        self.post_init()

    def _traced_parts(self) -> list[nn.Module]:
        return []  # the encoder reads other patches in every call

    @torch.no_grad()
    def _adapt(self, wanted: PatchViTConfig) -> None:
        channels_changed, decoder = wanted.num_channels != self.config.num_channels, self.decoder
        super()._adapt(wanted)
        grid = self.vit.embeddings.native_grid
        decoder.positions, decoder.grid = nn.Parameter(resized_positions(decoder.positions, decoder.grid, grid)), grid
        if channels_changed:
            layer = nn.Linear(decoder.predict.in_features, wanted.num_channels * wanted.patch_size**2)
            decoder.predict = layer.to(self.device, self.dtype)
            self.untrained_keys |= {"decoder.predict.weight", "decoder.predict.bias"}

    def _export_inputs(self, encoded: dict[str, Tensor]) -> dict[str, Tensor]:
        pixel_values = encoded["pixel_values"]
        shape = len(pixel_values), prod(self.config.patch_grid(*pixel_values.shape[-2:]))
        return encoded | {"noise": torch.rand(shape, generator=torch.Generator().manual_seed(0))}

    def _kept(self, images: Tensor, count: int, bool_masked_pos: Tensor | None, noise: Tensor | None) -> Tensor:
        num_kept = max(1, int(count * (1 - self.config.mask_ratio)))
        if bool_masked_pos is not None:
            noise, num_kept = bool_masked_pos.float(), count - int(bool_masked_pos[0].sum())
            if (noise.sum(1) != noise[0].sum()).any():
                raise InputError("bool_masked_pos must hide the same number of patches in each image")
        elif noise is None and self.training:
            noise = torch.rand(len(images), count, device=images.device)
        elif noise is None:
            noise = torch.rand(1, count, generator=torch.Generator().manual_seed(0)).to(images.device)
        if noise.shape[1] != count or not 0 < num_kept < count:
            raise InputError(f"a mask must cover the image's {count} patches, and hide some but not all")
        return noise.argsort(1)[:, :num_kept].expand(images.shape[0], -1)

    def _patches(self, pixel_values: Tensor) -> tuple[Tensor, Tensor | float, Tensor | float]:
        """In the form of the logits, with the mean and the deviation that the loss takes out of each."""
        (rows, columns), side = self.config.patch_grid(*pixel_values.shape[-2:]), self.config.patch_size
        cut = (
            pixel_values[..., : rows * side, : columns * side].unflatten(3, (columns, side)).unflatten(2, (rows, side))
        )
        patches = cut.permute(0, 2, 4, 3, 5, 1).flatten(3).flatten(1, 2).float()  # (batch, patches, values)
        if not self.config.norm_pix_loss:
            return patches, 0.0, 1.0
        return patches, patches.mean(-1, keepdim=True), (patches.var(-1, keepdim=True) + _EPSILON).sqrt()

    @can_return_tuple
    def forward(
        self, pixel_values: Tensor, bool_masked_pos: Tensor | None = None, noise: Tensor | None = None, **kwargs: Any
    ) -> MaskedPatchOutput:
        grid = self.config.patch_grid(*pixel_values.shape[-2:])
        kept = self._kept(pixel_values, prod(grid), bool_masked_pos, noise)
        outputs = self.vit(pixel_values, kept_patches=kept, return_dict=True, **kwargs)
        logits = self.decoder(outputs.last_hidden_state, kept, grid)
        patches, mean, deviation = self._patches(pixel_values)
        mask = torch.ones_like(patches[..., 0]).scatter(1, kept, 0.0)
        errors = ((logits.float() - (patches - mean) / deviation).square().mean(-1) * mask).sum(1) / mask.sum(1)
        return MaskedPatchOutput(errors.mean(), logits, mask.bool(), errors, outputs.hidden_states, outputs.attentions)

    def rebuild(self, pixel_values: Tensor, outputs: MaskedPatchOutput) -> tuple[Tensor, Tensor]:
        """The images with their hidden patches as predicted, and where those are, (batch, 1, height, width).

        Under `norm_pix_loss` the model predicts no patch's mean or contrast, so those are the true ones.
        """
        assert outputs.logits is not None and outputs.mask is not None
        (_, mean, deviation), side = self._patches(pixel_values), self.config.patch_size

        def as_images(patches: Tensor) -> Tensor:
            by_channel = patches.unflatten(-1, (side * side, -1)).mT.flatten(2)
            return F.fold(by_channel.mT, pixel_values.shape[-2:], side, stride=side)

        hidden = as_images(outputs.mask[..., None].expand(-1, -1, side * side).float()).bool()
        return as_images(outputs.logits.float() * deviation + mean).where(hidden, pixel_values), hidden
