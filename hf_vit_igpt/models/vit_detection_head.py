"""The layers of the ViT detector's head. Boxes here are (left, top, right, bottom), in patches."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import initialization

from .layers import with_std

FEATURE_WIDTH = 96  # of the map that the first boxes are predicted from
EDGE_WIDTH = 16  # of the finer map that their sides are corrected from
EVIDENCE_WIDTH = 64  # of the map that their classes are read from

_INITIAL_OBJECTNESS = -3.0  # most patches are the centre of no object
_INITIAL_HALF_SIDE = 3.0
_MAX_LOG_HALF_SIDE = 6.0
_POINTS_ALONG_SIDE = 9
_POINTS_ACROSS_SIDE = 5
_MIN_BAND = 0.25  # in patches, so that even a tiny box is read beyond its own cell
_POOLING_POWER = 8
_MIN_EVIDENCE = 0.02  # its eighth power is still far from the subnormal numbers, which are slow


class FeatureMaps(NamedTuple):
    features: Tensor  # (batch, rows, columns, FEATURE_WIDTH)
    edges: Tensor  # (batch, EDGE_WIDTH, 2 * rows, 2 * columns)
    evidence: Tensor  # (batch, rows, columns, EVIDENCE_WIDTH)
    novelty: Tensor  # (batch,): 1 for a typical training image, and more for one that is unlike them


def patch_centres(rows: int, columns: int, device: torch.device) -> Tensor:
    """(rows * columns, 2), as x and y."""
    y, x = torch.meshgrid(torch.arange(rows, device=device), torch.arange(columns, device=device), indexing="ij")
    return torch.stack([x, y], dim=-1).flatten(0, 1) + 0.5


class ConvBlock(nn.Module):
    """A convolution, a LayerNorm and a GELU on (batch, rows, columns, channels)."""

    def __init__(self, convolution: nn.Conv2d) -> None:
        super().__init__()
        self.convolution = convolution
        self.norm = nn.LayerNorm(convolution.out_channels)

    def forward(self, grid: Tensor) -> Tensor:
        convolved = self.convolution(grid.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return F.gelu(self.norm(convolved))


class Neck(nn.Module):
    """From the patch tokens of several layers, and from the pixels, to the maps that the rest of the head reads."""

    def __init__(self, num_token_features: int, num_channels: int, patch_size: int, dropout: float) -> None:
        super().__init__()
        self.token_mean = nn.Buffer(torch.zeros(num_token_features))
        self.token_std = nn.Buffer(torch.ones(num_token_features))
        self.typical_distance = nn.Buffer(torch.ones(()))
        self.projection = nn.Linear(num_token_features, FEATURE_WIDTH + EVIDENCE_WIDTH)
        self.norm = nn.LayerNorm(FEATURE_WIDTH)
        self.dropout = dropout
        self.context = nn.ModuleList(
            ConvBlock(nn.Conv2d(FEATURE_WIDTH, FEATURE_WIDTH, 3, padding=dilation, dilation=dilation))
            for dilation in (1, 2, 4)
        )
        self.quarters = nn.Linear(FEATURE_WIDTH, 4 * EDGE_WIDTH)
        self.cell_size = math.ceil(patch_size / 2)
        self.detail = ConvBlock(nn.Conv2d(num_channels, EDGE_WIDTH, self.cell_size, self.cell_size))
        self.fuse = ConvBlock(nn.Conv2d(2 * EDGE_WIDTH, EDGE_WIDTH, 3, padding=1))

    def initialize(self) -> None:
        initialization.zeros_(self.token_mean)
        initialization.ones_(self.token_std)
        initialization.ones_(self.typical_distance)

    @torch.no_grad()
    def fit_statistics(self, means: Tensor, variances: Tensor) -> None:
        """Both are (images, features), over each training image's patch tokens."""
        variance = variances.mean(0) + means.var(0, correction=0)
        self.token_mean.copy_(means.mean(0))
        self.token_std.copy_(variance.sqrt().clamp(min=0.01))
        distances = ((means - self.token_mean) / self.token_std).square().mean(1)
        self.typical_distance.copy_(distances.mean().clamp(min=1e-3))

    def forward(self, tokens: Tensor, pixel_values: Tensor) -> FeatureMaps:
        """`tokens` is (batch, rows, columns, features)."""
        # A few channels of a ViT's tokens are large and nearly constant. Standardised, the others are learned sooner.
        # Dividing the projection's weights, and not the tokens, saves a pass over them.
        weight = self.projection.weight / self.token_std
        projected = F.linear(tokens - self.token_mean.to(tokens.dtype), weight, self.projection.bias)
        distance = ((tokens.mean((1, 2)) - self.token_mean) / self.token_std).square().mean(1)

        features, evidence = projected.split([FEATURE_WIDTH, EVIDENCE_WIDTH], dim=-1)
        features = self.norm(features)
        if self.training:  # whole channels of the features, and whole patches of the evidence
            features = features * F.dropout(torch.ones_like(features[:, :1, :1]), self.dropout)
            evidence = evidence * (torch.rand_like(evidence[..., :1]) >= self.dropout)
        for block in self.context:
            features = features + block(features)
        edges = self._find_edges(features, pixel_values)
        return FeatureMaps(features, edges, F.gelu(evidence), distance / self.typical_distance)

    def _find_edges(self, features: Tensor, pixel_values: Tensor) -> Tensor:
        """A map with four cells for each patch. The pixels show where in a patch an object ends."""
        rows, columns = features.shape[1:3]
        size = (2 * rows * self.cell_size, 2 * columns * self.cell_size)
        if pixel_values.shape[-2:] != size:  # an odd patch size
            pixel_values = F.interpolate(pixel_values, size, mode="bilinear")
        enlarged = F.pixel_shuffle(self.quarters(features).permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1)
        detail = self.detail(pixel_values.permute(0, 2, 3, 1))
        return self.fuse(torch.cat([enlarged, detail.to(enlarged.dtype)], dim=-1)).permute(0, 3, 1, 2)


class BoxProposer(nn.Module):
    """Each patch proposes one box, and says how likely that is to be an object of any class."""

    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(FEATURE_WIDTH)
        self.linear = with_std(nn.Linear(FEATURE_WIDTH, 5), 0.01)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The objectness logits, (batch, patches), and the boxes, (batch, patches, 4)."""
        outputs = self.linear(self.norm(features)).flatten(1, 2).float()
        objectness, offsets, log_sizes = outputs.split([1, 2, 2], dim=-1)
        half_sides = _INITIAL_HALF_SIDE * log_sizes.clamp(max=_MAX_LOG_HALF_SIDE).exp()
        centres = patch_centres(features.shape[1], features.shape[2], features.device) + offsets * half_sides
        return objectness[..., 0] + _INITIAL_OBJECTNESS, torch.cat([centres - half_sides, centres + half_sides], dim=-1)


class SideRefiner(nn.Module):
    """Corrects each side of a box from a band of points along it. `band` is its reach, as a fraction of the box."""

    width = 64

    def __init__(self, band: float) -> None:
        super().__init__()
        self.band = band
        self.linear = nn.Linear(_POINTS_ACROSS_SIDE * EDGE_WIDTH, self.width)
        self.positions = nn.Parameter(torch.empty(4, _POINTS_ALONG_SIDE, self.width))
        self.readouts = nn.Parameter(torch.empty(4, self.width, 2))

    def initialize(self) -> None:
        initialization.zeros_(self.positions)
        initialization.normal_(self.readouts, std=0.01)

    def forward(self, edges: Tensor, boxes: Tensor) -> Tensor:
        """`boxes` is (batch, boxes, 4), and so is the result."""
        sizes = boxes[..., 2:] - boxes[..., :2]
        bands = self.band * sizes + _MIN_BAND
        inward = torch.cat([bands, -bands], dim=-1)
        profiles = self._sample_profiles(edges, boxes, inward)  # (batch, boxes, sides, along, across * channels)
        hidden = F.gelu(self.linear(profiles.to(edges.dtype)) + self.positions)
        shifts, attention = (hidden @ self.readouts).float().unbind(-1)  # (batch, boxes, sides, along)
        # An object may touch its box at one point only, so the points are weighed and not averaged.
        moved = boxes + inward * (shifts * attention.softmax(-1)).sum(-1)
        low, high = moved.chunk(2, dim=-1)
        return torch.cat([low.minimum(high), low.maximum(high)], dim=-1)

    def _sample_profiles(self, edges: Tensor, boxes: Tensor, inward: Tensor) -> Tensor:
        along = torch.linspace(0, 1, _POINTS_ALONG_SIDE, device=boxes.device)[:, None]
        across = torch.linspace(-1, 1, _POINTS_ACROSS_SIDE, device=boxes.device)
        left, top, right, bottom = boxes[..., None, None].unbind(2)
        along_x = left + along * (right - left)  # (batch, boxes, along, 1)
        along_y = top + along * (bottom - top)
        across_points = boxes[..., None, None] + inward[..., None, None] * across
        across_sides = across_points.unbind(2)  # each (batch, boxes, 1, across)
        sides = [
            (across_sides[0], along_y),
            (along_x, across_sides[1]),
            (across_sides[2], along_y),
            (along_x, across_sides[3]),
        ]
        # `grid_sample` has the map from -1 to 1, and the map has two cells for each patch.
        height, width = edges.shape[-2:]
        points = [torch.stack(torch.broadcast_tensors(4 * x / width - 1, 4 * y / height - 1), dim=-1) for x, y in sides]
        grid = torch.stack(points, dim=2).flatten(2, 4)  # (batch, boxes, sides * along * across, 2)
        sampled = F.grid_sample(edges.float(), grid, align_corners=False)  # (batch, channels, boxes, points)
        return sampled.permute(0, 2, 3, 1).flatten(2).unflatten(2, (4, _POINTS_ALONG_SIDE, -1))


def _coverage(starts: Tensor, ends: Tensor, length: int) -> Tensor:
    """For (batch, boxes) intervals, each patch's weight: 1 if its centre is inside, and 0 from a patch outside."""
    centres = torch.arange(length, device=starts.device) + 0.5
    distances = torch.maximum(starts[..., None] - centres, centres - ends[..., None])
    return (1 - distances).clamp(0, 1)


def pool_boxes(evidence: Tensor, boxes: Tensor) -> Tensor:
    """Generalised-mean pooling of (batch, rows, columns, width) within each box, as (batch, boxes, width).

    A high power comes close to the maximum, so a detail in one patch, such as a printed digit, decides the class of a
    large box, where a mean would drown it. Unlike the maximum, it is one matrix product for all boxes.
    """
    rows, columns = evidence.shape[1:3]
    with torch.autocast(evidence.device.type, enabled=False):  # the powers overflow float16
        row_weights = _coverage(boxes[..., 1], boxes[..., 3], rows) ** _POOLING_POWER
        column_weights = _coverage(boxes[..., 0], boxes[..., 2], columns) ** _POOLING_POWER
        weights = (row_weights[..., :, None] * column_weights[..., None, :]).flatten(2)  # (batch, boxes, patches)
        powers = evidence.float().flatten(1, 2).clamp(min=_MIN_EVIDENCE) ** _POOLING_POWER
        sums = (weights @ powers).clamp(min=_MIN_EVIDENCE**_POOLING_POWER)
    return (sums ** (1 / _POOLING_POWER)).to(evidence.dtype)
