"""A detector's resolution, its default recipe, and its threshold."""

import logging
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from datasets import Dataset, DatasetDict

from ...console import print_status
from ...data.rows import ImageRows, sample_dataset
from ...hub.loading import ModelClass
from ...models.base_config import VisionConfig
from ...models.base_processor import VisionImageProcessor
from ...models.errors import InputError
from ...models.evaluation import evaluation_mode
from ...models.vit_detection import PatchViTForObjectDetection
from ..base.data import REFERENCES
from ..base.features import map_batches
from ..base.frozen_backbone import asks_to_tune_backbone, bypasses_token_cache
from ..base.inference import Model
from ..base.patch_budget import zoom_for_time_limit
from ..base.training import Duration, InitialModel, Recipe, TaskDefaults, TaskResults, TaskTraining
from . import resolution
from .data import TILES_PER_IMAGE, DetectionData, is_vit, trains_on_tiles
from .inference import DetectionInference, run_detector
from .operating_point import choose_operating_point
from .resolution import Size

logger = logging.getLogger(__name__)

_NUM_EVALUATIONS = 4  # of a run on cached tokens, whose epochs take seconds
_VIEWS_FOR_STATISTICS = 24
_MAX_IMAGES_FOR_THRESHOLD = 500
_TRAINING_IMAGES_FOR_THRESHOLD = 64


class DetectionTraining(TaskTraining):
    def load_pretrained(self, model_class: ModelClass, source: str, config_fields: Mapping[str, Any]) -> Model:
        chooses_size = "image_size" not in self.request.config_fields and not self.request.is_resumed
        if model_class is PatchViTForObjectDetection and chooses_size:
            # The position table stays whole until the size is known, so that it is interpolated only once.
            config_fields = {name: value for name, value in config_fields.items() if name != "image_size"}
        return super().load_pretrained(model_class, source, config_fields)

    # The resolution

    def adapt_to_data(self, model: Model, processor: VisionImageProcessor, splits: DatasetDict) -> VisionImageProcessor:
        if not is_vit(model.config):
            if self.request.task_options:
                raise InputError("image_scale does not apply to DETR, which reads no tiles")
            return processor

        config = model.config
        sizes = resolution.measure_boxes(splits["train"], processor)
        has_new_head = self.request.is_pretrained and "neck.token_mean" in model.untrained_keys
        chooses_size = has_new_head and "image_size" not in self.request.config_fields
        view_size = config.tile_size
        if chooses_size:
            view_size = resolution.choose_view_size(sizes, config.patch_size, len(splits["train"]))
        tile_scale = self._choose_tiling(config, sizes, view_size)
        if chooses_size:
            if "image_scale" not in self.request.task_options:
                view_size, tile_scale = self._fit_time_limit(model, splits, sizes, view_size, tile_scale)
            model.base_model.embeddings.set_image_size(list(view_size))

        processor = processor.replace(size=view_size, do_resize=True, do_center_crop=False)
        if tile_scale is not None:
            processor = processor.replace(scale=tile_scale)
        elif config.detection_tiles == "auto":
            processor = processor.replace(**resolution.whole_image_settings(sizes, view_size))
        print_status(resolution.describe_small_boxes(sizes, view_size, tile_scale))
        if has_new_head:
            self._fit_token_statistics(model.to(self.request.device), processor, splits["train"])
        return processor

    adapt_preset_to_data = adapt_to_data

    def describe_inputs(self, processor: VisionImageProcessor, recipe: Recipe) -> str:
        return f"The model sees {processor.describe_size()}."

    def _choose_tiling(self, config: VisionConfig, sizes: resolution.BoxSizes, view_size: Size) -> float | None:
        """Set `config.detection_tiles`. Returns the images' scale in tiles, or None if they are read whole."""
        given_scale = self.request.task_options.get("image_scale")
        if "detection_tiles" not in self.request.config_fields:
            needs_tiles = given_scale is not None or resolution.needs_tiles(sizes, view_size, config.patch_size)
            config.detection_tiles = "always" if needs_tiles else "auto"
        elif given_scale is not None and not trains_on_tiles(config):
            raise InputError(f"image_scale is for tiles, and does not go with detection_tiles={config.detection_tiles}")
        if not trains_on_tiles(config):
            return None
        return given_scale or resolution.choose_tile_scale(sizes, view_size, config.patch_size, config.tile_overlap)

    def _fit_time_limit(
        self, model: Model, splits: DatasetDict, sizes: resolution.BoxSizes, view_size: Size, tile_scale: float | None
    ) -> tuple[Size, float | None]:
        """The view and the scale shrink together, so that an image keeps its number of tiles."""
        config = model.config
        num_views = 1.0
        if tile_scale is not None:
            num_views = resolution.count_tiles(sizes, view_size, tile_scale, config.tile_overlap)
        zoom = zoom_for_time_limit(self.request, model, splits, view_size, num_views)
        if zoom == 1:
            return view_size, tile_scale
        rows, columns = (max(2, round(zoom * side)) for side in config.patch_grid(*view_size))
        smaller = (rows * config.patch_size, columns * config.patch_size)
        if tile_scale is not None:
            tile_scale = resolution.fill_tiles(sizes, smaller, zoom * tile_scale, config.tile_overlap)
        return smaller, tile_scale

    def _fit_token_statistics(self, model: Model, processor: VisionImageProcessor, train: Dataset) -> None:
        task_data = DetectionData(model.config, processor)
        rows = ImageRows(sample_dataset(train, _VIEWS_FOR_STATISTICS))
        examples = [rows[row] for row in range(len(rows))]
        pairs = [(example.image, view) for example in examples for view in task_data.token_views(example)]
        chosen = np.random.default_rng(0).permutation(len(pairs))[:_VIEWS_FOR_STATISTICS]
        cache = self.request.open_token_cache(model.base_model, processor, model.config.dense_layers)
        means, variances = [], []
        for tokens in cache.get_many([pairs[index] for index in chosen]):
            with evaluation_mode(model):
                features = model.patch_features(tokens.to(model.device, model.dtype).split(1))
            variance, mean = torch.var_mean(features.flatten(0, 2), dim=0)
            means.append(mean)
            variances.append(variance)
        model.neck.fit_statistics(torch.stack(means), torch.stack(variances))

    # The recipe

    def choose_recipe(self, model: Model, processor: VisionImageProcessor, splits: DatasetDict) -> TaskDefaults:
        if is_vit(model.config):
            return self._choose_vit_recipe(model, processor, splits["train"])
        return self._choose_detr_recipe(model)

    def _choose_vit_recipe(self, model: Model, processor: VisionImageProcessor, train: Dataset) -> TaskDefaults:
        is_pretrained = self.request.is_pretrained
        is_tiled = trains_on_tiles(model.config)
        arguments: dict[str, Any] = {
            "per_device_train_batch_size": 1 if is_tiled else 2,
            "per_device_eval_batch_size": 4,
            "learning_rate": 1e-3,
            "weight_decay": 0.05,
            "adam_beta2": 0.99,
            "warmup_steps": 0.05,
            "auto_bf16": is_pretrained,
            "eval_steps": 1 / _NUM_EVALUATIONS,
        }
        options = {"image_scale": processor.scale} if is_tiled else {}
        epochs_per_pass = 1.0  # in which each view is seen once
        if is_tiled:
            task_data = DetectionData(model.config, processor)
            rows = ImageRows(sample_dataset(train, _VIEWS_FOR_STATISTICS))
            num_tiles = np.mean([len(task_data.token_views(rows[row])) for row in range(len(rows))])
            epochs_per_pass = float(num_tiles) / TILES_PER_IMAGE

        def duration(num_passes: int, min_steps: int) -> Duration:
            return Duration(epochs=math.ceil(num_passes * epochs_per_pass), min_steps=min_steps)

        if not is_pretrained:
            return TaskDefaults(duration(100, min_steps=5000), arguments, options)
        tunes_backbone = asks_to_tune_backbone(self.request)
        if tunes_backbone:
            arguments.update(learning_rate=3e-5, layer_decay=0.8, head_learning_rate=3e-3)
        else:
            arguments.update(freeze_backbone=True, learning_rate=3e-3)
        if tunes_backbone or bypasses_token_cache(self.request, self.data_class):  # each step then runs the backbone
            return TaskDefaults(duration(8, min_steps=600), arguments, options)
        return TaskDefaults(duration(8, min_steps=1200), arguments, options)

    def _choose_detr_recipe(self, model: Model) -> TaskDefaults:
        is_pretrained = self.request.is_pretrained
        # The presets with bottleneck blocks start from ImageNet weights, frozen or not.
        has_trained_resnet = (
            is_pretrained or model.config.num_frozen_stages > 0 or model.config.resnet_block == "bottleneck"
        )
        arguments: dict[str, Any] = {
            "per_device_train_batch_size": 2 if is_pretrained else 4,
            "per_device_eval_batch_size": 4,
            "learning_rate": 1e-4 if has_trained_resnet else 5e-4,
            "weight_decay": 1e-4,
            "max_grad_norm": 0.1,
        }
        if has_trained_resnet:
            arguments["backbone_learning_rate"] = 1e-5
        if not is_pretrained:
            return TaskDefaults(Duration(epochs=100, min_steps=5000), arguments)
        arguments["head_learning_rate"] = 5e-4
        return TaskDefaults(Duration(epochs=10, min_steps=2000), arguments)

    # The threshold

    def _images_for_threshold(self, splits: DatasetDict) -> Dataset:
        if "validation" in splits:
            return sample_dataset(splits["validation"], _MAX_IMAGES_FOR_THRESHOLD)
        return sample_dataset(splits["train"], _TRAINING_IMAGES_FOR_THRESHOLD)

    def _has_cached_tokens(self, model: Model, recipe: Recipe) -> bool:
        is_frozen = bool(recipe.training_arguments.get("freeze_backbone"))
        return is_vit(model.config) and is_frozen and not recipe.training_arguments.get("lora_rank")

    def num_images_to_finalize(self, initial: InitialModel, splits: DatasetDict, recipe: Recipe) -> float:
        num_images = len(self._images_for_threshold(splits))
        return 0.2 * num_images if self._has_cached_tokens(initial.model, recipe) else num_images  # the head alone

    def finalize(
        self, model: Model, initial: InitialModel, splits: DatasetDict, recipe: Recipe, out_of_fold: Any
    ) -> TaskResults:
        """The processor, which turns the model's outputs into objects, gets the threshold."""
        processor = initial.processor
        processor.threshold = processor.nms_iou = None
        dataset = self._images_for_threshold(splits)
        task_data = DetectionData(model.config, processor)
        if not task_data.can_score(dataset):
            return TaskResults()
        num_workers = self.request.num_workers
        layers = task_data.token_layers(model)
        if layers and self._has_cached_tokens(model, recipe):
            task_data.token_cache = self.request.open_token_cache(model.base_model, processor, layers)
            num_workers = 0

        outputs, references = [], []
        for batch_outputs, batch_references in map_batches(
            model,
            task_data.rows(dataset),
            collate=task_data.collate,
            forward=lambda batch: (run_detector(model, batch), batch[REFERENCES]),
            title="Choosing the threshold",
            batch_size=DetectionInference(model.config, processor).batch_size(4),
            num_workers=num_workers,
        ):
            outputs.append(send_to_device(batch_outputs, "cpu"))
            references += batch_references.tolist()
        point = choose_operating_point(outputs, references, model.config.class_names, processor.detection_nms_iou)
        processor.threshold = point.threshold
        processor.nms_iou = point.nms_iou

        split = "validation" if "validation" in splits else "training"
        if point.threshold is None:
            logger.warning(f"No threshold finds an object in the {split} images, so it stays 0.5. Train for longer.")
        else:
            print_status(f"A threshold of {point.threshold:g} gives the best F1 score on the {split} images.")
        return TaskResults(values={"threshold": processor.detection_threshold, "nms_iou": point.nms_iou})
