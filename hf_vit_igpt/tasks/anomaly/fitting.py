"""Filling the memory bank, and scoring each training image as if it were new."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from ...data.rows import Example, ImageRows
from ...hardware import has_fast_bf16
from ...models.base_processor import VisionImageProcessor
from ...models.embeddings import Grid
from ...models.errors import InputError
from ...models.patch_bank import (
    PatchBankForAnomalyDetection,
    count_top,
    describe_patches,
    mean_of_top,
    neighbor_distances,
    resize_to_whole_patches,
    whole_patch_grid,
)
from ..base.tokens import TokenSource
from .coreset import CoresetBuilder, Patches
from .threshold import find_relatives

# In units of a good image's score. At 4, a match that lies half the image away costs as much again as that score.
_POSITION_WEIGHTS = (1, 2, 4, 8)
_MAX_RISE_FROM_POSITIONS = 1.02  # of good images' scores
_NUM_ALIGNMENT_IMAGES = 12
_ALIGNMENT_IMAGES_PER_QUERY = 3
_BF16_MARGIN = 0.03  # bf16 rounds a distance by less than half of this


@dataclass(frozen=True)
class WholeImage:
    """The token cache's view of an image: as the model sees it in a prediction."""

    patch_size: int

    def render(self, processor: VisionImageProcessor, pixels: Tensor) -> Tensor:
        pixel_values = processor.encode([processor.resize_and_crop(pixels)])["pixel_values"]
        return resize_to_whole_patches(pixel_values, self.patch_size)[0]

    def views_of(self, example: Example) -> list[Self]:
        return [self]


def position_scale(weight: float) -> float:
    return (2 * weight) ** 0.5


class BankFitter:
    """The passes over the training images' cached tokens. An image's number is its place among the good ones."""

    def __init__(
        self,
        model: PatchBankForAnomalyDetection,
        processor: VisionImageProcessor,
        cache: TokenSource,
        rows: ImageRows,
        good_rows: np.ndarray,
        groups: np.ndarray,
    ) -> None:
        self.model = model
        self.processor = processor
        self.cache = cache
        self.rows = rows
        self.good_rows = good_rows
        self.groups = groups  # of the good images
        self.view = WholeImage(model.config.patch_size)

    def _grid(self, image: Any) -> Grid:
        size = self.processor.output_size or self.view.render(self.processor, self.processor.read(image)).shape[-2:]
        height, width = size
        return whole_patch_grid(height, width, self.view.patch_size)

    def _read_patches(self, row: int, position_weight: float) -> tuple[Tensor, Grid]:
        image = self.rows[int(row)].image
        (raw,) = self.cache.get(image, self.view)
        tokens = self.model.vit.norm(raw[self.model.config.num_prefix_tokens :].to(self.model.device, torch.float32))
        grid = self._grid(image)
        return describe_patches(tokens, grid, position_scale(position_weight)), grid

    def _good_patches(self, image: int, position_weight: float) -> Patches:
        vectors, _ = self._read_patches(self.good_rows[image], position_weight)
        return Patches(vectors, torch.full((len(vectors),), image))

    def choose_position_weight(self) -> float:
        """How much a match must pay for lying elsewhere: as much as hardly raises the scores of good images.

        That is much for aligned parts, where it finds a part in the wrong place, and little for a loose object.
        """
        _, first_of_each_group = np.unique(self.groups, return_index=True)
        spread = np.linspace(0, len(first_of_each_group) - 1, _NUM_ALIGNMENT_IMAGES).round().astype(int)
        sample = np.sort(first_of_each_group)[np.unique(spread)].tolist()
        unplaced_score = self._mean_score(sample, 0.0)
        chosen = 0.0
        for multiple in _POSITION_WEIGHTS:
            weight = multiple * unplaced_score
            if not self._mean_score(sample, weight) <= _MAX_RISE_FROM_POSITIONS * unplaced_score:
                break
            chosen = weight
        return chosen

    def _mean_score(self, sample: Sequence[int], position_weight: float) -> float:
        """That of a few images of the sample, each against all the others."""
        parts = [self._good_patches(image, position_weight) for image in sample]
        bank = Patches.join(parts)
        scores = []
        for image, part in list(zip(sample, parts, strict=True))[::_ALIGNMENT_IMAGES_PER_QUERY]:
            is_own = (bank.images == image).to(bank.vectors.device)
            distances = neighbor_distances(part.vectors, bank.vectors, 1, is_own)
            scores.append(float(mean_of_top(distances, self.model.config.top_fraction)))
        return float(np.mean(scores))

    def build_bank(self, size: int, position_weight: float, seed: int) -> Patches:
        builder = CoresetBuilder(size, seed)
        for image in _with_progress(range(len(self.good_rows)), "Filling the memory bank"):
            builder.add(self._good_patches(image, position_weight))
        return builder.reduce()

    def _find_excluded(self, row: int, bank: Patches) -> Tensor | None:
        """The bank's patches from the relatives of a good image. A defect is not in the bank, and is scored as is."""
        image = int(np.searchsorted(self.good_rows, row))
        if image == len(self.good_rows) or self.good_rows[image] != row:
            return None
        is_excluded = torch.from_numpy(find_relatives(self.groups, image))[bank.images]
        if is_excluded.all():
            raise InputError(
                f"the {len(is_excluded):,} patches of the bank all come from related images, which therefore cannot "
                "be scored without them; raise bank_size"
            )
        return is_excluded.to(bank.vectors.device)

    def measure_row(self, row: int, bank: Patches, position_weight: float) -> Tensor:
        """The distances of a training image's patches, (rows, columns), as if the image were new."""
        vectors, grid = self._read_patches(row, position_weight)
        is_excluded = self._find_excluded(row, bank)
        return neighbor_distances(vectors, bank.vectors, self.model.config.num_neighbors, is_excluded).view(grid).cpu()

    def score_rows(self, bank: Patches, position_weight: float) -> np.ndarray:
        """The distance of each training image, good or not, as if it were new."""
        config = self.model.config
        is_rough_faster = bank.vectors.is_cpu and has_fast_bf16(on_cpu=True)
        rough_bank = bank.vectors.bfloat16()
        scores = []
        for row in _with_progress(range(len(self.rows)), "Scoring the training images"):
            vectors, _ = self._read_patches(row, position_weight)
            is_excluded = self._find_excluded(row, bank)
            count = count_top(len(vectors), config.top_fraction)
            if is_rough_faster:  # only the farthest patches count, so only those that may be need an exact distance
                rough = neighbor_distances(vectors.bfloat16(), rough_bank, config.num_neighbors, is_excluded)
                vectors = vectors[rough >= rough.topk(count).values[-1] - _BF16_MARGIN]
            distances = neighbor_distances(vectors, bank.vectors, config.num_neighbors, is_excluded)
            scores.append(float(distances.topk(count).values.mean()))
        return np.array(scores)


def _with_progress(numbers: range, title: str) -> Iterable[int]:
    return tqdm(numbers, title, unit="image", leave=False, delay=2, disable=None)
