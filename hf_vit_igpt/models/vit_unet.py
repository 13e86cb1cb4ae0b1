"""The segmenter's `unet` head: a light decoder of patch tokens, with skip connections from the pixels."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .layers import output_layer, with_std
from .vit_config import PatchViTConfig

_MAX_PATCH_WIDTH = 128
_CELL_WIDTH = 48
_BLOCK_WIDTH = 24
_CELL_SIDE = 4  # pixels, roughly


def _conv_relu(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Sequential:
    """It has no norm, which on a CPU would take as long as the convolution."""
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, padding=1)
    return nn.Sequential(with_std(convolution, math.sqrt(2 / (kernel**2 * inputs))), nn.ReLU(inplace=True))


def _per_position(layer: nn.Module, grid: Tensor) -> Tensor:
    """Apply a layer to the channels of (batch, channels, height, width), which are last in memory."""
    return layer(grid.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def _resize(grid: Tensor, like: Tensor) -> Tensor:
    return F.interpolate(grid, like.shape[-2:], mode="bilinear")


class UNetDecoder(nn.Module):
    """Works on three grids: patches, cells of about 4x4 pixels, and blocks of 2x2 pixels.

    The tokens say what is there, and the pixels say exactly where. Each grid adds a correction to the logits of the
    coarser one, whose rare classes are learned much sooner.
    """

    def __init__(self, config: PatchViTConfig) -> None:
        super().__init__()
        width = min(config.hidden_size, _MAX_PATCH_WIDTH)
        self.cells_per_side = math.ceil(config.patch_size / _CELL_SIDE)  # of a patch
        self.dropout = nn.Dropout2d(config.segmentation_dropout)
        self.project = nn.Linear(len(config.dense_layers) * config.hidden_size, width)
        self.mix_patches = _conv_relu(width, width)
        self.norm = nn.LayerNorm(width)
        self.split_patches = nn.Linear(width, self.cells_per_side**2 * _CELL_WIDTH)

        self.pixels_to_blocks = _conv_relu(config.num_channels, _BLOCK_WIDTH, kernel=4, stride=2)
        self.find_edges = _conv_relu(_BLOCK_WIDTH, _BLOCK_WIDTH)
        self.blocks_to_cells = _conv_relu(_BLOCK_WIDTH, _CELL_WIDTH)
        self.mix_cells = _conv_relu(_CELL_WIDTH, _CELL_WIDTH)
        self.cells_to_blocks = nn.Linear(_CELL_WIDTH, _BLOCK_WIDTH)
        self.mix_blocks = nn.Sequential(_conv_relu(_BLOCK_WIDTH, _BLOCK_WIDTH), _conv_relu(_BLOCK_WIDTH, _BLOCK_WIDTH))

        self.classify_patches = output_layer(width, config.num_labels)
        self.classify_cells = output_layer(_CELL_WIDTH, config.num_labels)
        self.classify_pixels = output_layer(_BLOCK_WIDTH, 4 * config.num_labels)

    @property
    def class_layers(self) -> list[nn.Module]:
        return [self.classify_patches, self.classify_cells, self.classify_pixels]

    @property
    def hidden_layers(self) -> list[nn.Module]:
        """Those that Muon trains."""
        ends = (self.pixels_to_blocks, *self.class_layers)
        return [layer for layer in self.children() if layer not in ends]

    def forward(self, tokens: Tensor, pixel_values: Tensor) -> Tensor:
        """From `tokens`, (batch, layers, rows, columns, width), and their pixels to (batch, classes, height, width)."""
        tokens = F.layer_norm(tokens, tokens.shape[-1:])
        stacked = torch.cat(tokens.unbind(1), dim=-1).permute(0, 3, 1, 2)  # (batch, layers * width, rows, columns)
        patches = _per_position(self.project, self.dropout(stacked))
        patches = patches + self.mix_patches(patches)
        patches = F.gelu(_per_position(self.norm, patches))

        height, width = pixel_values.shape[-2:]
        pixels = F.pad(pixel_values, (0, width % 2, 0, height % 2))  # whole blocks
        blocks = self.pixels_to_blocks(pixels.contiguous(memory_format=torch.channels_last))
        blocks = blocks + self.find_edges(blocks)
        cells = F.pixel_shuffle(_per_position(self.split_patches, patches), self.cells_per_side)
        cells = self.mix_cells(cells + self.blocks_to_cells(_resize(blocks, cells)))
        blocks = blocks + self.mix_blocks(blocks + _resize(_per_position(self.cells_to_blocks, cells), blocks))

        logits = _per_position(self.classify_patches, patches)
        logits = _resize(logits, cells) + _per_position(self.classify_cells, cells)
        logits = _resize(logits, blocks)  # (batch, classes, rows of blocks, columns of blocks)
        corrections = _per_position(self.classify_pixels, blocks).unflatten(1, (4, -1))  # for each pixel of a block
        logits = (logits[:, None] + corrections).unflatten(1, (2, 2))
        # The loss is several times as fast with each class in a plane of its own, as this copy leaves them.
        logits = logits.permute(0, 3, 4, 1, 5, 2).flatten(4, 5).flatten(2, 3)
        return logits[..., :height, :width].contiguous()
