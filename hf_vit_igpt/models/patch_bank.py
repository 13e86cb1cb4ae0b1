"""Anomaly detection by each patch token's distance to its nearest neighbours in a memory bank of good images.

The memory bank is PatchCore's (Roth et al., 2022). The ViT's tokens and the image's score are AnomalyDINO's (Damm et
al., 2024).
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import initialization
from transformers.utils import ModelOutput, can_return_tuple

from .calibration import Float32Buffers
from .embeddings import Grid, check_pixel_values
from .patch_bank_config import PatchBankConfig
from .vit import PatchViTModel, PatchViTPreTrainedModel

THRESHOLD = 1.0  # of scores, which are distances divided by the calibrated one
_NUM_SECTIONS = 64  # of the bank
_SECTIONS_AT_ONCE = 8  # so that the similarities take little memory


def whole_patch_grid(height: float, width: float, patch_size: int) -> Grid:
    return max(1, round(height / patch_size)), max(1, round(width / patch_size))


def resize_to_whole_patches(pixel_values: Tensor, patch_size: int) -> Tensor:
    """A processor that keeps each image's shape may leave a partial patch, in which a defect could lie."""
    height, width = map(int, pixel_values.shape[-2:])  # a tracer gives sizes as tensors
    num_rows, num_columns = whole_patch_grid(height, width, patch_size)
    size = (num_rows * patch_size, num_columns * patch_size)
    return pixel_values if size == (height, width) else F.interpolate(pixel_values, size, mode="bilinear")


def describe_patches(tokens: Tensor, grid: Grid, position_scale: Tensor | float) -> Tensor:
    """From patch tokens, (..., patches, width), to the vectors that are compared, (..., patches, width + 2).

    Each is the token's unit vector and then its scaled position. The distance between two of them is half the
    squared Euclidean one, which is the tokens' cosine distance plus a penalty for lying apart.
    """
    num_rows, num_columns = map(int, grid)
    side = math.sqrt(num_rows * num_columns)
    rows = (torch.arange(num_rows, device=tokens.device) - (num_rows - 1) / 2) / side
    columns = (torch.arange(num_columns, device=tokens.device) - (num_columns - 1) / 2) / side
    positions = torch.stack(torch.meshgrid(rows, columns, indexing="ij"), dim=-1).flatten(0, 1)  # (patches, 2)
    positions = (positions * position_scale).expand(*tokens.shape[:-1], 2)
    return torch.cat([F.normalize(tokens.float(), dim=-1), positions], dim=-1)


def neighbor_distances(patches: Tensor, bank: Tensor, count: int, is_excluded: Tensor | None = None) -> Tensor:
    """The mean distance from each of (patches, features) to `count` neighbours in `bank`, as (patches,).

    The bank is in the order of its images, and each of its sections gives its nearest row. The neighbours therefore
    come from several images, and one odd image cannot vouch for a defect. `is_excluded` marks rows to pass over.
    """
    section_size = math.ceil(int(bank.shape[0]) / _NUM_SECTIONS)
    rows_at_once = section_size * _SECTIONS_AT_ONCE
    with torch.autocast(patches.device.type, enabled=False):  # half precision is too coarse for small distances
        offsets = -0.5 * torch.linalg.vector_norm(bank, dim=1).square()
        if is_excluded is not None:
            offsets = offsets.masked_fill(is_excluded, -torch.inf)
        best_by_section = []
        for rows, row_offsets in zip(bank.split(rows_at_once), offsets.split(rows_at_once), strict=True):
            closeness = F.linear(patches, rows, row_offsets)  # (patches, rows)
            shortfall = -int(rows.shape[0]) % section_size
            if shortfall:
                closeness = F.pad(closeness, (0, shortfall), value=-torch.inf)
            best_by_section.append(closeness.unflatten(1, (-1, section_size)).amax(2))
        best = torch.cat(best_by_section, dim=1).float()  # (patches, sections)
        best = best.topk(min(count, int(best.shape[1])), dim=1).values
        if is_excluded is not None:
            best = best[:, best[0].isfinite()]  # whole sections may be excluded
        return (0.5 * patches.float().square().sum(1) - best.mean(1)).clamp(min=0)


def count_top(num_values: int, fraction: float) -> int:
    return max(1, round(fraction * num_values))


def mean_of_top(values: Tensor, fraction: float) -> Tensor:
    """The mean of the largest `fraction` of the last axis, and of at least one value."""
    count = count_top(int(values.shape[-1]), fraction)
    return values.topk(count, dim=-1).values.mean(-1)


class MemoryBank(Float32Buffers):
    """Patches of good images, as `describe_patches` gives them, and the distance at which an image is anomalous."""

    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.patches: Tensor = nn.Buffer(torch.empty(size, width + 2, dtype=torch.float32))
        self.position_scale: Tensor = nn.Buffer(torch.empty((), dtype=torch.float32))
        self.distance_threshold: Tensor = nn.Buffer(torch.empty((), dtype=torch.float32))

    def initialize(self) -> None:
        """A bank that was never filled holds random patches."""
        initialization.normal_(self.patches, std=self.patches.shape[1] ** -0.5)
        initialization.zeros_(self.position_scale)
        initialization.ones_(self.distance_threshold)

    def forward(self, tokens: Tensor, grid: Grid, num_neighbors: int) -> Tensor:
        """From patch tokens, (batch, patches, width), to their scores, (batch, patches)."""
        patches = describe_patches(tokens, grid, self.position_scale)
        distances = neighbor_distances(patches.flatten(0, 1), self.patches, num_neighbors)
        return distances.view(-1, tokens.shape[1]) / self.distance_threshold


@dataclass
class AnomalyOutput(ModelOutput):
    scores: Tensor | None = None  # (batch,); over 1 is anomalous
    patch_scores: Tensor | None = None  # the heat map, (batch, rows, columns), on the same scale
    is_anomalous: Tensor | None = None  # (batch,)
    last_hidden_state: Tensor | None = None
    pooler_output: Tensor | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    attentions: tuple[Tensor, ...] | None = None


class PatchBankForAnomalyDetection(PatchViTPreTrainedModel):
    """It takes no gradient steps: `train("anomaly", ...)` fills its memory bank and sets its threshold."""

    _auto_class = "AutoModel"  # transformers has no Auto class for this task
    config_class = PatchBankConfig
    main_outputs = ("scores", "patch_scores")

    def __init__(self, config: PatchBankConfig) -> None:
        super().__init__(config)
        self.vit = PatchViTModel(config)
        self.bank = MemoryBank(config.bank_size, config.hidden_size)
        self.post_init()

    def set_bank(self, patches: Tensor, position_scale: float, distance_threshold: float) -> None:
        device = self._buffer_device
        self.bank.patches = patches.to(device, torch.float32).contiguous()
        self.bank.position_scale = torch.tensor(position_scale, dtype=torch.float32, device=device)
        self.bank.distance_threshold = torch.tensor(distance_threshold, dtype=torch.float32, device=device)
        self.config.bank_size = len(patches)
        self.untrained_keys = frozenset()

    @can_return_tuple
    def forward(self, pixel_values: Tensor, **kwargs: Any) -> AnomalyOutput:
        config = self.config
        check_pixel_values(pixel_values, config.num_channels)
        pixel_values = resize_to_whole_patches(pixel_values, config.patch_size)
        grid = config.patch_grid(*pixel_values.shape[-2:])
        kwargs.pop("pooled_only", None)  # the bank reads every token
        outputs = self.vit(pixel_values, may_drop_patches=False, return_dict=True, **kwargs)
        patch_tokens = outputs.last_hidden_state[:, config.num_prefix_tokens :]
        patch_scores = self.bank(patch_tokens, grid, config.num_neighbors)
        scores = mean_of_top(patch_scores, config.top_fraction)
        return AnomalyOutput(
            scores=scores,
            patch_scores=patch_scores.unflatten(1, grid),
            is_anomalous=scores > THRESHOLD,
            last_hidden_state=outputs.last_hidden_state,
            pooler_output=outputs.pooler_output,
            hidden_states=outputs.hidden_states,
            attentions=outputs.attentions,
        )
