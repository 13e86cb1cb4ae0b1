"""A segmenter's batches: whole images, tiles of them, or crops of tiles with their cached tokens."""

import logging
from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch
from datasets import Dataset, DatasetDict
from torch import Tensor

from ...data.augmentation import Augmentation
from ...data.image_keys import path_or_key
from ...data.label_maps import LabelMap
from ...data.labels import format_list
from ...data.mask_encoding import MaskEncoding, MaskStatistics, find_mask_encoding, iterate_masks, summarize_masks
from ...data.masks import BLACK_AND_WHITE, UNLABELLED_ID, UNUSED, are_ids, check_mask_size, name_mask, read_class_ids
from ...data.rows import TEACHER, Example, ImageRows, seeded
from ...models.base_config import VisionConfig
from ...models.base_model import VisionPreTrainedModel
from ...models.base_processor import VisionImageProcessor, resize_mask
from ...models.errors import InputError
from ...models.losses import IGNORED
from ...models.tiles import Tile, cover_with_tiles
from ...models.vit_segmentation import PatchViTForSemanticSegmentation
from ..base.data import REFERENCES, Batch, TaskData
from ..base.options import FLIPS
from ..base.tile_views import TileView, draw_flips, image_size_of, possible_flips
from .crops import ScaledExample, place_window

logger = logging.getLogger(__name__)

_NO_MASKS = "the images have no masks: put images/ and masks/ folders side by side, or name the column with mask_column"
_MASKS_CHECKED_FIRST = 50
_CROP_SIDE = 8  # patches
_CROPS_PER_IMAGE = 2
PATCHES_CROPPED_PER_IMAGE = _CROPS_PER_IMAGE * _CROP_SIDE**2
_MAX_BYTES_KEPT = 2e9  # of decoded images and masks


def reads_tiles(config: VisionConfig) -> bool:
    return config.segmentation_head == "unet"


def _choose_head(start: VisionConfig | None) -> str:
    """A model that is a segmenter already keeps its head."""
    if start is None:
        return "unet"
    is_segmenter = start.task == "segmentation" or PatchViTForSemanticSegmentation.__name__ in (
        start.architectures or ()
    )
    return start.segmentation_head if is_segmenter else "unet"


def without_crop(processor: VisionImageProcessor) -> VisionImageProcessor:
    """A mask must cover the whole image. Changed in place, so that the saved processor agrees."""
    if processor.do_center_crop:
        processor.size = processor.crop_size
        processor.do_resize = True
        processor.do_center_crop = False
    return processor


def _are_black_and_white(dataset: Dataset) -> bool:
    """A few masks are enough to rule it out."""
    first = MaskStatistics(summarize_masks(islice(iterate_masks(dataset), _MASKS_CHECKED_FIRST)))
    if first.values.counts.keys() - {0} and not first.is_black_and_white:
        return False
    return MaskStatistics(summarize_masks(iterate_masks(dataset), len(dataset))).is_black_and_white


class SegmentationData(TaskData):
    data_options = {"target": "masks"}
    renumbers_classes = False
    cached_augmentations = FLIPS

    def __init__(
        self, config: VisionConfig, processor: VisionImageProcessor, augmentation: Augmentation | None = None
    ) -> None:
        processor = without_crop(processor)
        augmented = processor
        if reads_tiles(config) and processor.output_size is None:  # augmentation then applies to one tile
            augmented = processor.replace(size=config.tile_size, do_resize=True)
        super().__init__(config, augmented, augmentation)
        self.processor = processor
        self._kept: dict[tuple[str | int, str | int], ScaledExample] = {}
        self._num_bytes_kept = 0

    @classmethod
    def config_for(
        cls, data: DatasetDict, label_map: LabelMap | None, overrides: dict[str, Any], start: VisionConfig | None
    ) -> dict[str, Any]:
        if "mask" not in data["train"].features:
            raise InputError(_NO_MASKS)
        ignored = getattr(start, "semantic_loss_ignore_index", UNLABELLED_ID)
        ignored = overrides.get("semantic_loss_ignore_index", ignored)
        given_names = overrides.get("id2label")
        if given_names and (label_map is None or all(key.isdecimal() for key in label_map.names)):
            label_map = LabelMap("class_names", {str(index): name for index, name in given_names.items()}, is_sure=True)
        if values := overrides.get("mask_values"):
            encoding = MaskEncoding(names=values, values=values)
        else:
            encoding = find_mask_encoding(data, label_map, ignored)
        if given_names and not are_ids(encoding.values):
            if len(given_names) != len(encoding.names):
                found = format_list(encoding.values or ())
                raise InputError(f"class_names has {len(given_names)} names, but the masks have {found}")
            encoding = MaskEncoding(names=list(given_names.values()), values=encoding.values)
        if meanings := encoding.meanings():
            logger.warning(f"In the masks, {', '.join(f'{value} is {name}' for name, value in meanings.items())}.")
        fields: dict[str, Any] = {"id2label": dict(enumerate(encoding.names)), "mask_values": encoding.values}
        fields["segmentation_head"] = overrides.get("segmentation_head") or _choose_head(start)
        if ignored == UNLABELLED_ID < len(encoding.names) and (encoding.values or encoding.names)[ignored] != UNUSED:
            fields["semantic_loss_ignore_index"] = IGNORED  # 255 is a class, so no pixel is unlabelled
        return fields

    def check_label_map(self, label_map: LabelMap) -> None:
        values = self.config.mask_values or map(str, range(self.config.num_labels))
        label_map = label_map.with_background(self.config.num_labels - 1)
        for index, (value, name) in enumerate(zip(values, self.config.class_names, strict=False)):
            if name not in (label_map.names.get(value, name), value, f"LABEL_{index}"):
                raise InputError(
                    f"in {label_map.place} the masks' id {value} means {label_map.names[value]!r}, "
                    f"but the model's means {name!r}"
                )

    def can_score(self, dataset: Dataset) -> bool:
        return "mask" in dataset.features

    def rows(self, dataset: Dataset) -> ImageRows:
        if not self.can_score(dataset):
            raise InputError(_NO_MASKS)
        if getattr(self.processor, "do_reduce_labels", False):
            raise InputError(
                "the processor has do_reduce_labels=True, but a dataset's masks are read by the model's mask_values; "
                "turn it off, and give masks that hold the model's own class ids"
            )
        config = self.config
        may_be_white = config.mask_values is None and config.num_labels == 2 and isinstance(dataset, Dataset)
        if may_be_white and _are_black_and_white(dataset):
            logger.warning(f"The masks are black and white, so white is read as {config.class_names[1]!r}.")
            config.mask_values = BLACK_AND_WHITE
        return ImageRows(dataset)

    def read_ids(self, mask: Any) -> Tensor:
        return read_class_ids(
            mask, self.config.mask_values, self.config.num_labels, self.config.semantic_loss_ignore_index
        )

    def class_frequencies(self, rows: ImageRows) -> Tensor:
        count = self.config.num_labels
        masks = map(self.read_ids, iterate_masks(rows.source))
        areas = torch.stack([ids[(ids >= 0) & (ids < count)].bincount(minlength=count) for ids in masks]).sum(0)
        return areas / areas.sum()

    def read(self, example: Example) -> tuple[Tensor, Tensor]:
        pixels = self.processor.read(example.image)
        if example.mask is None and example.soft_labels is not None:
            return pixels, torch.full(pixels.shape[-2:], self.config.semantic_loss_ignore_index)
        mask = self.read_ids(example.mask)
        check_mask_size(name_mask(example.mask), mask.shape, pixels.shape[-2:])
        return pixels, mask

    def collate(self, examples: Sequence[Example]) -> Batch:
        if not examples[0].training:
            return self._collate_for_scoring(examples)
        if self.token_cache is not None:
            return self._collate_cached_crops(examples)
        return self._collate_augmented(examples)

    def _as_batch(self, images: Sequence[Tensor], labels: Sequence[Tensor], soft_labels: Sequence[Tensor]) -> Batch:
        batch: Batch = {**self.processor.encode(images), "labels": torch.stack(list(labels)).long()}
        if soft_labels:
            batch[TEACHER] = torch.stack(list(soft_labels))
        return batch

    def _collate_for_scoring(self, examples: Sequence[Example]) -> Batch:
        images, labels, whole_masks = [], [], []
        for example in examples:
            pixels, mask = self.read(example)
            image = self.processor.resize_and_crop(pixels)
            images.append(image if reads_tiles(self.config) else self.config.resize_to_patches(image))
            labels.append(self.processor.resize_and_crop_mask(mask))
            whole_masks.append(mask)
        batch = self._as_batch(images, labels, soft_labels=()) | {REFERENCES: whole_masks}
        if self.token_cache is not None:
            pairs = [(example.image, view) for example in examples for view in self.token_views(example)]
            batch["cached_tokens"] = torch.stack(self._cached_grids(pairs))
        return batch

    # Training from pixels

    def _collate_augmented(self, examples: Sequence[Example]) -> Batch:
        images, labels, soft_labels = [], [], []
        for example in examples:
            pixels, mask, map_indices = self._read_for_augmenting(example)
            with seeded(example.seed):
                image, label = self.augmenter(pixels, mask)
            assert label is not None
            images.append(self.config.resize_to_patches(image))
            labels.append(label)
            if example.soft_labels is not None:
                with seeded(example.seed):  # the same seed crops and flips the teacher's map as it did the image
                    _, map_indices = self.augmenter(pixels, map_indices)
                soft_labels.append(example.soft_labels.flatten(1)[:, map_indices])  # (classes, height, width)
        return self._as_batch(images, labels, soft_labels)

    def _read_for_augmenting(self, example: Example) -> tuple[Tensor, Tensor, Tensor | None]:
        """The whole image or a random tile of it: its pixels, its class ids and its `_index_soft_labels`."""
        if self.augmenter.processor is self.processor:
            pixels, mask = self.read(example)
            return pixels, mask, _index_soft_labels(example, pixels)
        scaled = self._read_scaled(example)
        height, width = scaled.mask.shape
        tile_height, tile_width = self.config.tile_size
        with seeded(example.seed + 1):  # the augmenter takes the seed itself
            y, x = scaled.draw_point()
            tile = Tile(
                place_window(y, tile_height, height), place_window(x, tile_width, width), tile_height, tile_width
            )
        map_indices = _index_soft_labels(example, scaled.pixels)
        if map_indices is not None:
            map_indices = tile.cut(map_indices[None])[0]
        return tile.cut(scaled.pixels), scaled.cut_mask(tile), map_indices

    def _read_scaled(self, example: Example) -> ScaledExample:
        pixels, mask = self.read(example)
        return ScaledExample(
            self.processor.resize_and_crop(pixels),
            self.processor.resize_and_crop_mask(mask),
            patch_size=self.config.patch_size,
            ignored=self.config.semantic_loss_ignore_index,
        )

    # Training from cached tokens

    def token_layers(self, model: VisionPreTrainedModel) -> tuple[int, ...]:
        has_known_sizes = self.processor.output_size or (self.processor.do_resize and self.processor.scale)
        return self.config.dense_layers if reads_tiles(self.config) and has_known_sizes else ()

    def token_views(self, example: Example) -> list[TileView]:
        size = self.processor.output_size or self.processor.scaled_size(*image_size_of(example.image, self.processor))
        flips = possible_flips(self.augmenter.settings) if example.training else [()]
        return [TileView(tile, axes) for tile in self._tiles(size) for axes in flips]

    def _tiles(self, size: Sequence[int]) -> list[Tile]:
        return cover_with_tiles((size[0], size[1]), self.config.tile_size, self.config.tile_overlap)

    def _cached_grids(self, pairs: Sequence[tuple[Any, TileView]]) -> list[Tensor]:
        """Each view's patch tokens, (layers, rows, columns, width)."""
        assert self.token_cache is not None
        grid = self.config.patch_grid(*self.config.tile_size)
        first_patch = self.config.num_prefix_tokens
        return [tokens[:, first_patch:].unflatten(1, grid) for tokens in self.token_cache.get_many(pairs)]

    def _read_scaled_once(self, example: Example) -> ScaledExample:
        """Decoding an image takes longer than a step on its crops, so as many as fit stay in memory."""
        key = (path_or_key(example.image), path_or_key(example.mask))
        if key in self._kept:
            return self._kept[key]
        scaled = self._read_scaled(example)
        if self._num_bytes_kept + scaled.num_bytes <= _MAX_BYTES_KEPT:
            self._kept[key] = scaled
            self._num_bytes_kept += scaled.num_bytes
        return scaled

    def _collate_cached_crops(self, examples: Sequence[Example]) -> Batch:
        patch_size = self.config.patch_size
        crop_grid = [min(_CROP_SIDE, side) for side in self.config.patch_grid(*self.config.tile_size)]
        images, labels, soft_labels, tokens = [], [], [], []
        for example in examples:
            scaled = self._read_scaled_once(example)
            tiles = self._tiles(scaled.mask.shape)
            map_indices = _index_soft_labels(example, scaled.pixels)
            with seeded(example.seed):
                flips = draw_flips(self.augmenter.settings)
                crops = [scaled.draw_crop(tiles, crop_grid[0], crop_grid[1]) for _ in range(_CROPS_PER_IMAGE)]
            grids = self._cached_grids([(example.image, TileView(tile, flips)) for tile, _ in crops])
            for (tile, crop), grid in zip(crops, grids, strict=True):
                tokens.append(TileView(tile, flips).crop_tokens(grid, crop, patch_size))
                images.append(crop.cut(scaled.pixels).flip(flips))
                labels.append(scaled.cut_mask(crop).flip(flips))
                if example.soft_labels is not None and map_indices is not None:
                    crop_indices = crop.cut(map_indices[None])[0].flip(flips)
                    soft_labels.append(example.soft_labels.flatten(1)[:, crop_indices])
        return self._as_batch(images, labels, soft_labels) | {"cached_tokens": torch.stack(tokens)}


def _index_soft_labels(example: Example, pixels: Tensor) -> Tensor | None:
    """For each pixel, its index in the teacher's flattened map. That can be cropped and flipped like a mask."""
    if example.soft_labels is None:
        return None
    indices = torch.arange(example.soft_labels[0].numel()).view_as(example.soft_labels[0])
    return resize_mask(indices, (pixels.shape[1], pixels.shape[2]))
