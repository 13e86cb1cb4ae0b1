"""A segmenter's resolution and its default recipe."""

import math
from collections.abc import Mapping
from dataclasses import asdict, replace
from statistics import fmean
from typing import Any

from datasets import Dataset, DatasetDict

from ...console import print_status
from ...hub.loading import ModelClass
from ...models.base_processor import VisionImageProcessor
from ...models.errors import InputError
from ...models.tiles import cover_with_tiles
from ..base.frozen_backbone import asks_to_tune_backbone, bypasses_token_cache
from ..base.inference import Model
from ..base.patch_budget import zoom_for_time_limit
from ..base.training import Duration, Recipe, TaskDefaults, TaskTraining
from .data import PATCHES_CROPPED_PER_IMAGE, SegmentationData, reads_tiles, without_crop
from .resolution import MAX_PATCHES, Resolution, choose_resolution, choose_tile_size, measure_masks

_BATCH_SIZE = 4
# A run on cached tokens:
_PASSES_OVER_EACH_PATCH = 20
_MIN_STEPS = 600
_MAX_STEPS = 2400
_NUM_EVALUATIONS = 4  # its epochs take seconds, which is too often


class SegmentationTraining(TaskTraining):
    def _chooses_resolution(self, head: str) -> bool:
        return head == "unet" and "image_size" not in self.request.config_fields

    def load_pretrained(self, model_class: ModelClass, source: str, config_fields: Mapping[str, Any]) -> Model:
        if self._chooses_resolution(config_fields["segmentation_head"]) and not self.request.is_resumed:
            # The position table stays whole until the tile is known, so that it is interpolated only once.
            config_fields = {name: value for name, value in config_fields.items() if name != "image_size"}
        return super().load_pretrained(model_class, source, config_fields)

    def adapt_to_data(self, model: Model, processor: VisionImageProcessor, splits: DatasetDict) -> VisionImageProcessor:
        config = model.config
        processor = without_crop(processor)
        given = self.request.task_options
        is_trained = self.request.is_pretrained and not model.untrained_keys
        if not self._chooses_resolution(config.segmentation_head):
            if given:
                raise InputError(f"{next(iter(given))} needs segmentation_head='unet', and does not go with image_size")
        elif given or not is_trained:  # a segmenter that goes on training keeps the scale that it knows
            processor = self._fit_resolution(model, processor, splits, is_trained)
        return processor

    adapt_preset_to_data = adapt_to_data

    def _fit_resolution(
        self, model: Model, processor: VisionImageProcessor, splits: DatasetDict, is_trained: bool
    ) -> VisionImageProcessor:
        config = model.config
        train = splits["train"]
        is_pretrained = self.request.is_pretrained
        sample = measure_masks(SegmentationData(config, processor), train)
        resolution = _resolution_of(processor, config.patch_size) if is_trained else None
        if resolution is None:
            num_images = len(train) if isinstance(train, Dataset) else None
            resolution = choose_resolution(sample, num_images, config.patch_size, is_pretrained)
        resolution = replace(resolution, **self.request.task_options)

        def scale_images(resolution: Resolution) -> tuple[VisionImageProcessor, list[tuple[int, int]]]:
            """The processor for that resolution, with the tile that suits it, and the sample's sizes there."""
            max_pixels = resolution.max_patches * config.patch_size**2
            settings = {"scale": resolution.image_scale, "max_pixels": max_pixels, "do_resize": True}
            scaler = processor.replace(**settings)
            sizes = [scaler.scaled_size(*size) for size in sample.sizes]
            tile_size = choose_tile_size(sizes, config.patch_size, config.tile_overlap, is_pretrained)
            return processor.replace(size=tile_size, **settings), sizes

        scaled, sizes = scale_images(resolution)
        if is_pretrained and not is_trained and not self.request.task_options:
            tile_size = _tile_size_of(scaled)
            num_tiles = fmean(len(cover_with_tiles(size, tile_size, config.tile_overlap)) for size in sizes)
            zoom = zoom_for_time_limit(self.request, model, splits, tile_size, num_tiles)
            scaled, sizes = scale_images(resolution.zoomed(zoom))
        model.base_model.embeddings.set_image_size(list(_tile_size_of(scaled)))

        least_scale = min(new[0] / old[0] for new, old in zip(sizes, sample.sizes, strict=True))
        if least_scale < 0.99:
            most_patches = math.ceil(max(map(math.prod, sample.sizes)) / config.patch_size**2)
            print_status(
                f"To fit a budget of patches, images are shrunk to as little as {least_scale:.2f} of their size. "
                f"The thinnest class is about {sample.thickness:.0f} pixels wide before that. "
                f"For their own resolution, give --image_scale 1 --max_patches {max(MAX_PATCHES, most_patches)}."
            )
        return scaled

    def describe_inputs(self, processor: VisionImageProcessor, recipe: Recipe) -> str:
        return f"The model sees {processor.describe_size()}."

    def choose_recipe(self, model: Model, processor: VisionImageProcessor, splits: DatasetDict) -> TaskDefaults:
        resolution = _resolution_of(processor, model.config.patch_size)
        options = {} if resolution is None else asdict(resolution)
        arguments: dict[str, Any] = {
            "per_device_train_batch_size": _BATCH_SIZE,
            "per_device_eval_batch_size": 4,
            "learning_rate": 1e-3,
            "weight_decay": 0.05,
            "auto_bf16": self.request.is_pretrained,
        }
        if not reads_tiles(model.config):
            arguments["min_crop_area"] = 0.6
        if not self.request.is_pretrained:
            return TaskDefaults(Duration(epochs=40, min_steps=1000), arguments, options)
        if not reads_tiles(model.config) or asks_to_tune_backbone(self.request):
            arguments.update(learning_rate=3e-5, layer_decay=0.8, head_learning_rate=2e-3)
            return TaskDefaults(Duration(epochs=5, min_steps=200), arguments, options)

        arguments.update(freeze_backbone=True, muon=True, learning_rate=3e-3)
        if bypasses_token_cache(self.request, self.data_class):  # each step then runs the backbone on whole tiles
            return TaskDefaults(Duration(epochs=5, min_steps=200), arguments, options)
        arguments.update(warmup_steps=0.05, eval_steps=1 / _NUM_EVALUATIONS)
        return TaskDefaults(Duration(epochs=2, min_steps=_count_steps(model, processor, splits)), arguments, options)


def _count_steps(model: Model, processor: VisionImageProcessor, splits: DatasetDict) -> int:
    """Cached tokens are never augmented, so a longer run on a small dataset would only learn them by heart."""
    train = splits["train"]
    if processor.scale is None:
        pixels_per_image = math.prod(model.config.tile_size)
    else:
        sizes = measure_masks(SegmentationData(model.config, processor), train).sizes
        pixels_per_image = fmean(math.prod(processor.scaled_size(*size)) for size in sizes)
    num_patches = len(train) * pixels_per_image / model.config.patch_size**2
    num_steps = round(_PASSES_OVER_EACH_PATCH * num_patches / (_BATCH_SIZE * PATCHES_CROPPED_PER_IMAGE))
    return min(max(num_steps, _MIN_STEPS), _MAX_STEPS)


def _tile_size_of(processor: VisionImageProcessor) -> tuple[int, int]:
    return processor.size["height"], processor.size["width"]


def _resolution_of(processor: VisionImageProcessor, patch_size: int) -> Resolution | None:
    """None if the processor gives every image one size."""
    if processor.scale is None:
        return None
    max_patches = MAX_PATCHES if processor.max_pixels is None else processor.max_pixels // patch_size**2
    return Resolution(image_scale=processor.scale, max_patches=max_patches)
