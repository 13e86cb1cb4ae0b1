"""The ViT as a semantic segmenter: a head on the patch tokens."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.modeling_outputs import SemanticSegmenterOutput
from transformers.utils import can_return_tuple

from .arguments import refuse_unused_arguments
from .embeddings import check_pixel_values
from .errors import InputError
from .layers import output_layer
from .losses import IGNORED, binary_mask_loss, dense_loss, dice_loss
from .tiles import blended_bands
from .vit import PatchViTModel, PatchViTPreTrainedModel
from .vit_config import PatchViTConfig
from .vit_unet import UNetDecoder


class ChannelLayerNorm(nn.LayerNorm):
    """LayerNorm over the channels of (batch, channels, height, width), so no pixel depends on the batch."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.movedim(1, -1)).movedim(-1, 1)


def _conv_block(convolution: nn.Conv2d | nn.ConvTranspose2d) -> nn.Sequential:
    return nn.Sequential(convolution, ChannelLayerNorm(convolution.out_channels), nn.GELU())


def _apply_per_position(layer: nn.Module, grid: Tensor) -> Tensor:
    return layer(grid.movedim(1, -1)).movedim(-1, 1).contiguous()


class ConvDecoder(nn.Module):
    """Enlarges the patch grid four times, and takes the edges that patches blur from the image itself."""

    width = 64

    def __init__(self, config: PatchViTConfig) -> None:
        super().__init__()
        self.enlarge = _conv_block(nn.ConvTranspose2d(config.hidden_size, 96, kernel_size=2, stride=2))
        self.detail = nn.Sequential(
            _conv_block(nn.Conv2d(config.num_channels, 32, kernel_size=4, stride=2, padding=1)),
            _conv_block(nn.Conv2d(32, 32, kernel_size=3, padding=1)),
        )
        self.fuse = _conv_block(nn.Conv2d(96 + 32, self.width, kernel_size=3, padding=1))

    def forward(self, grid: Tensor, pixel_values: Tensor) -> Tensor:
        rows, columns = grid.shape[-2:]
        enlarged = F.interpolate(self.enlarge(grid), scale_factor=2, mode="bilinear")  # (batch, 96, 4 rows, 4 columns)
        image = F.interpolate(pixel_values, (8 * rows, 8 * columns), mode="bilinear").to(grid.dtype)
        return self.fuse(torch.cat([enlarged, self.detail(image)], dim=1))


class PatchViTForSemanticSegmentation(PatchViTPreTrainedModel):
    """Logits are (batch, classes, height, width) at the size of the input. Labels may have any size.

    The `unet` head reads an input in overlapping tiles of `config.image_size`. The other heads read it whole.
    """

    _auto_class = "AutoModelForSemanticSegmentation"

    def __init__(self, config: PatchViTConfig) -> None:
        super().__init__(config)
        head = config.segmentation_head
        self.vit = PatchViTModel(config)
        self.unet = UNetDecoder(config) if head == "unet" else None
        # Not named `classifier`, or an image classifier's weights would load into it.
        self.segmenter = None if head == "unet" else output_layer(config.hidden_size, config.num_labels)
        self.decoder = ConvDecoder(config) if head == "conv" else None
        self.refiner = output_layer(ConvDecoder.width, config.num_labels) if head == "conv" else None
        self.post_init()

    @property
    def classifier(self) -> nn.Module:
        """The layers whose outputs are classes."""
        if self.unet is not None:
            return nn.ModuleList(self.unet.class_layers)
        return nn.ModuleList(filter(None, (self.segmenter, self.refiner)))

    def _traced_parts(self) -> list[nn.Module]:
        return list(filter(None, (self.vit, self.decoder, self.unet)))

    def _adapt(self, wanted: PatchViTConfig) -> None:
        channels_changed = wanted.num_channels != self.config.num_channels
        super()._adapt(wanted)
        if self.decoder is not None and channels_changed:
            self.decoder = ConvDecoder(self.config).apply(self._init_weights).to(self.device, self.dtype)
            self.reset_classifier()
        if self.unet is not None and channels_changed:
            self.unet = UNetDecoder(self.config).apply(self._init_weights).to(self.device, self.dtype)
            self.reset_classifier()

    def _mark_ignored(self, labels: Tensor) -> Tensor:
        labels = labels.long()
        return labels.masked_fill(labels == self.config.semantic_loss_ignore_index, IGNORED)

    def count_loss_pixels(self, batch: Mapping[str, Any]) -> Tensor:
        return (self._mark_ignored(batch["labels"]) != IGNORED).flatten(1).sum(1)

    @can_return_tuple
    def forward(
        self,
        pixel_values: Tensor,
        labels: Tensor | None = None,
        *,
        cached_tokens: Tensor | None = None,
        smoothing: float = 0.0,
        class_weights: Tensor | None = None,
        teacher_probabilities: Tensor | None = None,
        loss_denominator: Tensor | None = None,
        **kwargs: Any,
    ) -> SemanticSegmenterOutput:
        """`cached_tokens`, (tiles, layers, rows, columns, width), take the backbone's place for the `unet` head.

        They are the patch tokens of `config.dense_layers`, before any norm, for each tile of each image in turn.
        """
        backbone_outputs: Mapping[str, Any]
        if self.unet is None:
            if cached_tokens is not None:
                raise InputError("cached_tokens needs segmentation_head='unet'")
            logits, backbone_outputs = self._segment_whole(pixel_values, **kwargs)
        else:
            check_pixel_values(pixel_values, self.config.num_channels)
            backbone_outputs = self._requested_outputs(pixel_values, **kwargs)
            logits = self._segment_in_tiles(pixel_values, cached_tokens)
        loss = None
        if labels is not None:
            loss = self._loss(logits, labels, smoothing, class_weights, teacher_probabilities, loss_denominator)
        return SemanticSegmenterOutput(
            loss=loss,
            logits=logits,
            hidden_states=backbone_outputs.get("hidden_states"),
            attentions=backbone_outputs.get("attentions"),
        )

    def _segment_whole(self, pixel_values: Tensor, **kwargs: Any) -> tuple[Tensor, Mapping[str, Any]]:
        assert self.segmenter is not None
        config = self.config
        size = pixel_values.shape[-2:]
        covered = tuple(count * config.patch_size for count in config.patch_grid(*size))
        if covered != size:  # a partial patch needs its classes too
            pixel_values = F.interpolate(pixel_values, covered, mode="bilinear")
        outputs = self.vit(pixel_values, may_drop_patches=False, return_dict=True, **kwargs)
        tokens = outputs.last_hidden_state
        if config.norm_class_token_only:
            tokens = self.vit.norm(tokens)
        grid = self.vit.as_grid(tokens, pixel_values)
        coarse = _apply_per_position(self.segmenter, grid)  # (batch, classes, rows, columns)
        if self.decoder is not None and self.refiner is not None:
            # The decoder only corrects the patches' own logits, which learn rare classes much sooner.
            corrections = _apply_per_position(self.refiner, self.decoder(grid, pixel_values))
            coarse = corrections + F.interpolate(coarse, corrections.shape[-2:], mode="bilinear")
        return F.interpolate(coarse, size, mode="bilinear"), outputs

    def _requested_outputs(
        self,
        pixel_values: Tensor,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        **kwargs: Any,
    ) -> Mapping[str, Any]:
        """The backbone's hidden states and attentions, which take a pass of their own with the `unet` head."""
        refuse_unused_arguments(self, kwargs)
        if output_hidden_states is None:
            output_hidden_states = self.config.output_hidden_states
        if output_attentions is None:
            output_attentions = self.config.output_attentions
        if not output_hidden_states and not output_attentions:
            return {}
        if pixel_values.shape[-2:] != self.config.tile_size:
            raise InputError(
                f"hidden states and attentions need one tile of {self.config.tile_size} pixels, "
                f"not {tuple(pixel_values.shape[-2:])}; call the model's `vit` for those of another size"
            )
        options = {"output_hidden_states": output_hidden_states, "output_attentions": output_attentions}
        return self.vit(pixel_values, may_drop_patches=False, return_dict=True, **options)

    def _segment_in_tiles(self, pixel_values: Tensor, cached_tokens: Tensor | None) -> Tensor:
        tile_size = self.config.tile_size
        if cached_tokens is not None:  # a training crop is smaller than a tile
            rows, columns = cached_tokens.shape[2:4]
            tile_size = (rows * self.config.patch_size, columns * self.config.patch_size)
        if pixel_values.shape[-2:] == tile_size:
            return self._segment_tiles(pixel_values, cached_tokens)

        remaining_tokens = None if cached_tokens is None else iter(cached_tokens)

        def segment(tiles: Tensor) -> Tensor:
            tokens = None if remaining_tokens is None else torch.stack([next(remaining_tokens) for _ in tiles])
            return self._segment_tiles(tiles, tokens)

        logits = []
        for image in pixel_values:
            bands = blended_bands(segment, image, tile_size, self.config.tile_overlap)
            logits.append(torch.cat(list(bands), dim=1))
        return torch.stack(logits)

    def _segment_tiles(self, tiles: Tensor, tokens: Tensor | None) -> Tensor:
        assert self.unet is not None
        if tokens is None:
            grids = self.vit.features(tiles, self.config.dense_layers, form="grid", norm=False)
            tokens = torch.stack([grid.permute(0, 2, 3, 1) for grid in grids], dim=1)
        *earlier, last = tokens.to(self.dtype).unbind(1)  # each (batch, rows, columns, width)
        tokens = torch.stack([*earlier, self.vit.norm(last)], dim=1)
        return self.unet(tokens, tiles.to(self.dtype))

    def logit_bands(self, image: Tensor, encode: Callable[[Tensor], Tensor]) -> Iterator[Tensor]:
        """The `unet` head's logits for one image, as bands of rows from the top, so that they are never held whole.

        `image` is (channels, height, width), and may be bytes. `encode` turns a batch of its tiles into `pixel_values`.
        """

        def segment(tiles: Tensor) -> Tensor:
            return self(encode(tiles), return_dict=True).logits

        return blended_bands(segment, image, self.config.tile_size, self.config.tile_overlap)

    def _loss(
        self,
        logits: Tensor,
        labels: Tensor,
        smoothing: float,
        class_weights: Tensor | None,
        soft_labels: Tensor | None,
        denominator: Tensor | None,
    ) -> Tensor:
        """`soft_labels` are a teacher's probabilities, (batch, classes, height, width), at the size of the labels."""
        if labels.shape[-2:] != logits.shape[-2:]:
            logits = F.interpolate(logits, labels.shape[-2:], mode="bilinear")
        labels = self._mark_ignored(labels)
        if self.config.num_labels == 1:  # a softmax over one class would give no gradient
            return binary_mask_loss(logits, labels)
        loss = dense_loss(logits, labels, smoothing, class_weights, denominator)
        if self.config.dice_loss_weight:
            loss = loss + self.config.dice_loss_weight * dice_loss(logits, labels, IGNORED)
        if soft_labels is not None:
            loss = (loss + F.cross_entropy(logits.float(), soft_labels, class_weights)) / 2
        return loss
