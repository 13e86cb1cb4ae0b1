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

from .embeddings import Grid, init_with_sines, resize_positions
from .errors import InputError
from .layers import run_blocks
from .vit import PatchViTModel, PatchViTPreTrainedModel, vit_block
from .vit_config import PatchViTConfig, ViTLayersConfig

# As in the paper's decoder.
_HEAD_WIDTH = 32
_MAX_HEADS = 16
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
    """A copy with the decoder's sizes filled in. By default it is about two thirds as wide as the encoder."""
    config = copy.deepcopy(config)
    num_heads = min(_MAX_HEADS, max(1, config.hidden_size * 2 // 3 // _HEAD_WIDTH))
    width = config.decoder_hidden_size or num_heads * _HEAD_WIDTH
    config.decoder_hidden_size = width
    config.decoder_num_attention_heads = config.decoder_num_attention_heads or max(1, width // _HEAD_WIDTH)
    config.decoder_intermediate_size = config.decoder_intermediate_size or 4 * width
    return config


class PatchDecoder(nn.Module):
    def __init__(self, config: PatchViTConfig, grid: Grid) -> None:
        super().__init__()
        width = config.decoder_hidden_size
        assert width is not None  # `_with_decoder_sizes` has filled it in
        layers = ViTLayersConfig(
            hidden_size=width,
            num_hidden_layers=config.decoder_num_hidden_layers,
            num_attention_heads=config.decoder_num_attention_heads,
            intermediate_size=config.decoder_intermediate_size,
            hidden_act=config.hidden_act,
            layer_norm_eps=config.layer_norm_eps,
            qkv_bias=config.qkv_bias,
        )
        self.grid = grid
        self.embed = nn.Linear(config.hidden_size, width)
        self.mask_token = nn.Parameter(torch.empty(1, 1, width))
        self.positions = nn.Parameter(torch.empty(1, config.num_prefix_tokens + prod(grid), width))
        self.blocks = nn.ModuleList(vit_block(layers, index) for index in range(layers.num_hidden_layers))
        self.norm = nn.LayerNorm(width, config.layer_norm_eps)
        self.predict = nn.Linear(width, config.num_channels * config.patch_size**2)

    def initialize(self) -> None:
        initialization.normal_(self.mask_token, std=0.02)
        init_with_sines(self.positions, self.grid)

    def forward(self, encoded: Tensor, kept: Tensor, grid: Grid) -> Tensor:
        encoded = self.embed(encoded).to(self.mask_token.dtype)
        first_patch = encoded.shape[1] - kept.shape[1]
        prefix = encoded[:, :first_patch]
        visible = encoded[:, first_patch:]
        patches = self.mask_token.expand(encoded.shape[0], prod(grid), -1)
        patches = patches.scatter(1, kept[..., None].expand_as(visible), visible)
        hidden = torch.cat([prefix, patches], dim=1) + resize_positions(self.positions, self.grid, grid)
        hidden = run_blocks(self.blocks, hidden)
        return self.predict(self.norm(hidden[:, first_patch:]))


class PatchViTForMaskedImageModeling(PatchViTPreTrainedModel):
    """The loss is the squared error on the hidden patches, and needs no labels.

    Those are `bool_masked_pos`, (batch, patches), or else the `mask_ratio` of them whose `noise` is highest, as in
    transformers' MAE. With neither, they are random in training, and come from a fixed seed in evaluation.
    """

    _auto_class = "AutoModelForMaskedImageModeling"

    def __init__(self, config: PatchViTConfig) -> None:
        config = _with_decoder_sizes(config)
        super().__init__(config)
        self.vit = PatchViTModel(config)
        self.decoder = PatchDecoder(config, self.vit.embeddings.native_grid)
        self.post_init()

    def _traced_parts(self) -> list[nn.Module]:
        return []  # the encoder reads other patches in every call

    @torch.no_grad()
    def _adapt(self, wanted: PatchViTConfig) -> None:
        channels_changed = wanted.num_channels != self.config.num_channels
        super()._adapt(wanted)
        grid = self.vit.embeddings.native_grid
        decoder = self.decoder
        decoder.positions = nn.Parameter(resize_positions(decoder.positions, decoder.grid, grid))
        decoder.grid = grid
        if channels_changed:
            layer = nn.Linear(decoder.predict.in_features, wanted.num_channels * wanted.patch_size**2)
            decoder.predict = layer.to(self.device, self.dtype)
            self.untrained_keys |= {"decoder.predict.weight", "decoder.predict.bias"}

    def _export_inputs(self, encoded: dict[str, Tensor]) -> dict[str, Tensor]:
        pixel_values = encoded["pixel_values"]
        shape = len(pixel_values), prod(self.config.patch_grid(*pixel_values.shape[-2:]))
        return encoded | {"noise": torch.rand(shape, generator=torch.Generator().manual_seed(0))}

    def _choose_kept_patches(
        self, images: Tensor, num_patches: int, bool_masked_pos: Tensor | None, noise: Tensor | None
    ) -> Tensor:
        """The indices of the patches that the encoder reads, (batch, count)."""
        num_kept = max(1, int(num_patches * (1 - self.config.mask_ratio)))
        if bool_masked_pos is not None:
            noise = bool_masked_pos.float()
            num_kept = num_patches - int(bool_masked_pos[0].sum())
            if (noise.sum(1) != noise[0].sum()).any():
                raise InputError("bool_masked_pos must hide the same number of patches in each image")
        elif noise is None and self.training:
            noise = torch.rand(len(images), num_patches, device=images.device)
        elif noise is None:
            noise = torch.rand(1, num_patches, generator=torch.Generator().manual_seed(0), device="cpu")
            noise = noise.to(images.device)
        if noise.shape[1] != num_patches or not 0 < num_kept < num_patches:
            raise InputError(f"a mask must cover the image's {num_patches} patches, and hide some but not all")
        return noise.argsort(1)[:, :num_kept].expand(images.shape[0], -1)

    def _target_patches(self, pixel_values: Tensor) -> tuple[Tensor, Tensor | float, Tensor | float]:
        """The patches in the form of the logits, and the mean and deviation by which the loss normalises each."""
        rows, columns = self.config.patch_grid(*pixel_values.shape[-2:])
        side = self.config.patch_size
        cropped = pixel_values[..., : rows * side, : columns * side]
        cut = cropped.unflatten(3, (columns, side)).unflatten(2, (rows, side))
        patches = cut.permute(0, 2, 4, 3, 5, 1).flatten(3).flatten(1, 2).float()  # (batch, patches, values)
        if not self.config.norm_pix_loss:
            return patches, 0.0, 1.0
        deviation = (patches.var(-1, keepdim=True) + _EPSILON).sqrt()
        return patches, patches.mean(-1, keepdim=True), deviation

    @can_return_tuple
    def forward(
        self,
        pixel_values: Tensor,
        bool_masked_pos: Tensor | None = None,
        noise: Tensor | None = None,
        *,
        return_loss: bool = True,
        **kwargs: Any,
    ) -> MaskedPatchOutput:
        """Trainer looks for `return_loss` in the signature, to know that evaluation has a loss without labels."""
        grid = self.config.patch_grid(*pixel_values.shape[-2:])
        kept = self._choose_kept_patches(pixel_values, prod(grid), bool_masked_pos, noise)
        outputs = self.vit(pixel_values, kept_patches=kept, return_dict=True, **kwargs)
        logits = self.decoder(outputs.last_hidden_state, kept, grid)
        patches, mean, deviation = self._target_patches(pixel_values)
        patch_errors = (logits.float() - (patches - mean) / deviation).square().mean(-1)  # (batch, patches)
        mask = torch.ones_like(patch_errors).scatter(1, kept, 0.0)
        errors = (patch_errors * mask).sum(1) / mask.sum(1)
        return MaskedPatchOutput(
            loss=errors.mean() if return_loss else None,
            logits=logits,
            mask=mask.bool(),
            errors=errors,
            hidden_states=outputs.hidden_states,
            attentions=outputs.attentions,
        )

    def rebuild(self, pixel_values: Tensor, outputs: MaskedPatchOutput) -> tuple[Tensor, Tensor]:
        """The images with their hidden patches as predicted, and where those are, (batch, 1, height, width).

        Under `norm_pix_loss` the model predicts no patch's mean or contrast, so those are the true ones.
        """
        assert outputs.logits is not None and outputs.mask is not None
        _, mean, deviation = self._target_patches(pixel_values)
        side = self.config.patch_size

        def unpatchify(patches: Tensor) -> Tensor:
            by_channel = patches.unflatten(-1, (side * side, -1)).transpose(2, 3).flatten(2)
            return F.fold(by_channel.transpose(1, 2), pixel_values.shape[-2:], side, stride=side)

        is_hidden = unpatchify(outputs.mask[..., None].expand(-1, -1, side * side).float()).bool()
        predicted = unpatchify(outputs.logits.float() * deviation + mean)
        return predicted.where(is_hidden, pixel_values), is_hidden
