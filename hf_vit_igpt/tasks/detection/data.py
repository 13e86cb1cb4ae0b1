"""A detector's batches: whole images or tiles of them, with their boxes and perhaps their cached tokens."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from datasets import Dataset, DatasetDict, IterableDataset
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ...data.augmentation import Augmentation, BoxAugmenter
from ...data.classes import model_ids, warn_of_untrained_classes
from ...data.image_keys import path_or_key
from ...data.label_maps import LabelMap
from ...data.objects import BOX_FORMATS, object_classes, object_counts
from ...data.rows import Example, ImageRows, ObjectRows, seeded
from ...models.base_config import VisionConfig
from ...models.base_model import VisionPreTrainedModel
from ...models.base_processor import VisionImageProcessor
from ...models.box_geometry import box_scale, centre_and_size, cut_to_tile
from ...models.detr_config import QueryDETRConfig
from ...models.errors import InputError
from ...models.losses import IGNORED
from ...models.tiles import Tile, cover_with_tiles
from ...models.vit_config import PatchViTConfig
from ..base.data import REFERENCES, Batch, TaskData
from ..base.options import FLIPS
from ..base.tile_views import TileView, draw_flips, image_size_of, possible_flips

logger = logging.getLogger(__name__)

TILES_PER_IMAGE = 2  # in a training step
_EMPTY_TILE_WEIGHT = 0.25  # the odds of drawing a tile without objects, against one with them
_MAX_BYTES_KEPT = 2e9  # of decoded images


class _Objects(NamedTuple):
    classes: Tensor
    boxes: Tensor  # (objects, 4): corners, as fractions of the image
    is_crowd: Tensor

    def as_labels(self, is_visible: Tensor | bool = True) -> Tensor:
        """The rows that a model trains on, (objects, 5)."""
        rows = torch.column_stack([self.classes, centre_and_size(self.boxes)])
        return rows[~self.is_crowd & is_visible]


def _get_classes(dataset: Dataset) -> list[str]:
    if isinstance(dataset, IterableDataset):
        raise InputError("streaming does not apply to the detection task")
    if "objects" not in dataset.features:
        raise InputError(
            "the images have no boxes: give COCO, VOC, YOLO or a labelling tool's files, or an objects column"
        )
    names = object_classes(dataset)
    if names is None:
        raise InputError(
            f"an objects column does not say how it gives boxes; set box_format to {', '.join(BOX_FORMATS)}"
        )
    return names


def pad_rows(rows: Sequence[Tensor]) -> Tensor:
    """At least one row each, since a tensor with an empty axis upsets Trainer's gathering."""
    return pad_sequence([*rows, rows[0].new_zeros(1, rows[0].shape[1])], True, IGNORED)[:-1]


def is_vit(config: VisionConfig | None) -> bool:
    return isinstance(config, PatchViTConfig)


def trains_on_tiles(config: VisionConfig) -> bool:
    return is_vit(config) and config.detection_tiles == "always"


def whole_view_processor(config: VisionConfig, processor: VisionImageProcessor) -> VisionImageProcessor:
    """The processor that resizes any image to one view of a ViT."""
    if not is_vit(config):
        return processor
    return processor.replace(size=config.tile_size, do_resize=True, do_center_crop=False)


def _flip_boxes(boxes: Tensor, axes: Sequence[int]) -> Tensor:
    """`axes` are those of the image: -1 mirrors it, and -2 turns it upside down."""
    left, top, right, bottom = boxes.unbind(1)
    if -1 in axes:
        left, right = 1 - right, 1 - left
    if -2 in axes:
        top, bottom = 1 - bottom, 1 - top
    return torch.stack([left, top, right, bottom], dim=1)


class DetectionData(TaskData):
    data_options = {"target": "boxes"}
    augmenter_class = BoxAugmenter
    augmenter: BoxAugmenter
    cached_augmentations = FLIPS

    def __init__(
        self, config: VisionConfig, processor: VisionImageProcessor, augmentation: Augmentation | None = None
    ) -> None:
        if processor.do_center_crop:
            raise InputError("this processor crops the centre, so boxes would not follow it; give it a plain size")
        super().__init__(config, whole_view_processor(config, processor), augmentation)  # it augments one view
        self.processor = processor
        self._kept: dict[str | int, tuple[Tensor, tuple[int, int]]] = {}
        self._num_bytes_kept = 0

    @classmethod
    def config_for(
        cls, data: DatasetDict, label_map: LabelMap | None, overrides: dict[str, Any], start: VisionConfig | None
    ) -> dict[str, Any]:
        names = _get_classes(data["train"])
        warn_of_untrained_classes(data)
        fields: dict[str, Any] = {"id2label": overrides.get("id2label") or dict(enumerate(names))}
        if isinstance(start, QueryDETRConfig):
            # The published checkpoints have this loss off, though they were trained with it.
            fields["auxiliary_loss"] = overrides.get("auxiliary_loss", True)
        elif start is not None and start.task == "detection":
            # A LoRA checkpoint is resumed on top of its base model, which knows neither of these.
            fields |= {name: overrides.get(name, getattr(start, name)) for name in ("image_size", "detection_tiles")}
        return fields

    def can_score(self, dataset: Dataset) -> bool:
        return "objects" in dataset.features and any(False in objects["crowd"] for objects in dataset["objects"][:])

    def rows(self, dataset: Dataset) -> ImageRows:
        ids = model_ids(_get_classes(dataset), self.config, sorted(object_counts(dataset)))
        most = max(objects["crowd"].count(False) for objects in dataset["objects"][:])
        if isinstance(self.config, QueryDETRConfig) and most > self.config.num_queries:
            logger.warning(
                f"An image has {most} objects, but the model finds at most num_queries={self.config.num_queries}."
            )
        return ObjectRows(dataset, ids)

    def collate(self, examples: Sequence[Example]) -> Batch:
        if not examples[0].training:
            return self._collate_for_scoring(examples)
        if self.token_cache is not None:
            return self._collate_cached(examples)
        return self._collate_augmented(examples)

    def _objects(self, example: Example, size: Sequence[int]) -> _Objects:
        objects = example.objects or {}
        return _Objects(
            classes=torch.tensor(objects["label"]),
            boxes=torch.tensor(objects["xyxy"]).view(-1, 4) / box_scale(size),
            is_crowd=torch.tensor(objects["crowd"], dtype=torch.bool),
        )

    def _collate_for_scoring(self, examples: Sequence[Example]) -> Batch:
        images, labels, references = [], [], []
        for example in examples:
            image, size = self._read_resized(example)
            objects = self._objects(example, size)
            images.append(image)
            labels.append(objects.as_labels())
            references.append(torch.column_stack(objects))
        batch = {**self.processor.encode(images), "labels": pad_rows(labels), REFERENCES: pad_rows(references)}
        if self.token_cache is not None:
            views = [self._views(image.shape[-2:], [()]) for image in images]
            if all(views):
                pairs = [(example.image, view) for example, own in zip(examples, views, strict=True) for view in own]
                batch["cached_tokens"] = torch.stack(self.token_cache.get_many(pairs))
        return batch

    def _read_resized(self, example: Example) -> tuple[Tensor, tuple[int, int]]:
        """The image as the processor resizes it, and its own size.

        Decoding a photo takes longer than a step on its cached tokens, so as many as fit then stay in memory.
        """
        key = None
        if self.token_cache is not None:
            key = path_or_key(example.image)
            if key in self._kept:
                return self._kept[key]
        pixels = self.processor.read(example.image)
        image = self.processor.resize_and_crop(pixels)
        result = image, (pixels.shape[-2], pixels.shape[-1])
        if key is not None and self._num_bytes_kept + image.nbytes <= _MAX_BYTES_KEPT:
            self._kept[key] = result
            self._num_bytes_kept += image.nbytes
        return result

    # Tiles

    def tiles(self, size: Sequence[int]) -> list[Tile]:
        return cover_with_tiles((size[0], size[1]), self.config.tile_size, self.config.tile_overlap)

    def _draw_tiles(self, image: Tensor, objects: _Objects) -> list[tuple[Tile, _Objects]]:
        """The tiles of a resized image that one step trains on, each with its objects."""
        candidates = []
        for tile in self.tiles(image.shape[-2:]):
            boxes, is_visible = cut_to_tile(objects.boxes, image.shape[-2:], tile)
            candidates.append((tile, _Objects(*(column[is_visible] for column in objects._replace(boxes=boxes)))))
        odds = torch.tensor([1.0 if len(inside.classes) else _EMPTY_TILE_WEIGHT for _, inside in candidates])
        chosen = torch.multinomial(odds, TILES_PER_IMAGE, replacement=len(candidates) < TILES_PER_IMAGE)
        return [candidates[index] for index in chosen.tolist()]

    # Training from pixels

    def _collate_augmented(self, examples: Sequence[Example]) -> Batch:
        images, labels = [], []
        for example in examples:
            with seeded(example.seed):
                for pixels, objects in self._read_for_augmenting(example):
                    image, boxes, is_visible = self.augmenter.with_boxes(pixels, objects.boxes)
                    images.append(image)
                    labels.append(objects._replace(boxes=boxes).as_labels(is_visible))
        return {**self.processor.encode(images), "labels": pad_rows(labels)}

    def _read_for_augmenting(self, example: Example) -> list[tuple[Tensor, _Objects]]:
        """The whole image, or a few of its tiles."""
        if not trains_on_tiles(self.config):
            pixels = self.processor.read(example.image)
            return [(pixels, self._objects(example, pixels.shape[-2:]))]
        image, size = self._read_resized(example)
        return [(tile.cut(image), objects) for tile, objects in self._draw_tiles(image, self._objects(example, size))]

    # Training from cached tokens

    def token_layers(self, model: VisionPreTrainedModel) -> tuple[int, ...]:
        if not is_vit(self.config):
            return ()
        is_scaled = self.processor.do_resize and self.processor.scale is not None
        return self.config.dense_layers if is_scaled or self.processor.output_size == self.config.tile_size else ()

    def resized_size(self, image: Any) -> tuple[int, int]:
        return self.processor.output_size or self.processor.scaled_size(*image_size_of(image, self.processor))

    def token_views(self, example: Example) -> list[TileView]:
        flips = possible_flips(self.augmenter.settings) if example.training else [()]
        return self._views(self.resized_size(example.image), flips)

    def _views(self, size: Sequence[int], flips: Sequence[tuple[int, ...]]) -> list[TileView]:
        """Empty for an image so large that only the model can decide how to read it."""
        if not trains_on_tiles(self.config) and tuple(size) != self.config.tile_size:
            return []
        return [TileView(tile, axes) for tile in self.tiles(size) for axes in flips]

    def _collate_cached(self, examples: Sequence[Example]) -> Batch:
        assert self.token_cache is not None
        images, labels, pairs = [], [], []
        for example in examples:
            image, size = self._read_resized(example)
            if not self._views(image.shape[-2:], [()]):
                return self._collate_augmented(examples)
            objects = self._objects(example, size)
            with seeded(example.seed):
                parts = [(Tile(0, 0, *self.config.tile_size), objects)]
                if trains_on_tiles(self.config):
                    parts = self._draw_tiles(image, objects)
                flips = draw_flips(self.augmenter.settings)
            for tile, inside in parts:
                images.append(tile.cut(image).flip(flips))
                labels.append(inside._replace(boxes=_flip_boxes(inside.boxes, flips)).as_labels())
                pairs.append((example.image, TileView(tile, flips)))
        tokens = torch.stack(self.token_cache.get_many(pairs))
        return {**self.processor.encode(images), "labels": pad_rows(labels), "cached_tokens": tokens}
