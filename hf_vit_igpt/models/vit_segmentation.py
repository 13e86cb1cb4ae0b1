"""The ViT as a semantic segmenter: a head on the patch tokens."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.modeling_outputs import SemanticSegmenterOutput
from transformers.utils import can_return_tuple

from .layers import output_layer
from .losses import IGNORED, binary_mask_loss, dense_loss, dice_loss
from .vit import PatchViTModel, PatchViTPreTrainedModel
from .vit_config import PatchViTConfig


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
    """Logits are (batch, classes, height, width) at the size of the input. Labels may have any size."""

    _auto_class = "AutoModelForSemanticSegmentation"

    def __init__(self, config: PatchViTConfig) -> None:
        super().__init__(config)
        self.vit = PatchViTModel(config)
        # Not named `classifier`, or an image classifier's weights would load into it.
        self.segmenter = output_layer(config.hidden_size, config.num_labels)
        self.decoder = ConvDecoder(config) if config.segmentation_head == "conv" else None
        self.refiner = None if self.decoder is None else output_layer(ConvDecoder.width, config.num_labels)
        self.post_init()

    @property
    def classifier(self) -> nn.Module:
        """The layers whose outputs are classes."""
        return nn.ModuleList(filter(None, (self.segmenter, self.refiner)))

    def _traced_parts(self) -> list[nn.Module]:
        return list(filter(None, (self.vit, self.decoder)))

    def _adapt(self, wanted: PatchViTConfig) -> None:
        channels_changed = wanted.num_channels != self.config.num_channels
        super()._adapt(wanted)
        if self.decoder is not None and channels_changed:
            self.decoder = ConvDecoder(self.config).apply(self._init_weights).to(self.device, self.dtype)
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
        smoothing: float = 0.0,
        class_weights: Tensor | None = None,
        teacher_probabilities: Tensor | None = None,
        loss_denominator: Tensor | None = None,
        **kwargs: Any,
    ) -> SemanticSegmenterOutput:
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
        logits = F.interpolate(coarse, size, mode="bilinear")
        loss = None
        if labels is not None:
            loss = self._loss(logits, labels, smoothing, class_weights, teacher_probabilities, loss_denominator)
        return SemanticSegmenterOutput(
            loss=loss, logits=logits, hidden_states=outputs.hidden_states, attentions=outputs.attentions
        )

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
