"""How a model with one prediction for each image takes part in `train()`.

The `head` method fits a linear probe to the frozen backbone. The `finetune` method takes gradient steps first, and then
fits the probe to the new features. Held-out predictions calibrate the model and its out-of-distribution detector.
"""

import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from datasets import Dataset, DatasetDict, IterableDataset

from ...data.rows import sample_dataset, sample_rows
from ...distributed import world_size
from ...models.base_processor import VisionImageProcessor
from ...models.errors import InputError, UnusedOptionError
from ...models.vit_processor import PatchViTImageProcessor
from ...speed.calibration import sample_pixel_values
from ..base.held_out import HeldOutPredictions, Predictions
from ..base.inference import Model
from ..base.options import is_on, is_step_argument
from ..base.training import InitialModel, Recipe, TaskCosts, TaskDefaults, TaskResults, TaskTraining
from .data import ImageLevelData
from .features import Features, LinearHead, extract_features
from .ood import cross_validate_similarities, fit_ood_detector, measure_similarities
from .recipe import FINETUNE, HEAD, NUM_FOLDS, step_defaults

_MAX_REFIT_IMAGES = 10_000  # a refit stays near the trained head, which has learned from the others too
_MAX_VALIDATION_IMAGES = 2000
# How many training images the out-of-distribution detector is fitted to, where the head needs no features.
_MIN_OOD_IMAGES = 256
_MAX_OOD_IMAGES = 4000
_OOD_IMAGES_PER_OUTPUT = 6

_NUM_IMAGES_TIMED = 8
_STEP_COST = 3.75  # in forward passes of the same tokens: the backward pass is about two, and the optimizer the rest


class ImageLevelTraining(TaskTraining):
    """A task adds `fit_head` and `calibrate`, and optionally `task_defaults`."""

    supports_folds = True
    data_class: type[ImageLevelData]

    # Of all training images, by the model before any step. Every fold that takes no steps shares them.
    _initial_features: Features | None = None

    # What is particular to a task

    def task_defaults(self, model: Model, processor: VisionImageProcessor) -> dict[str, Any]:
        """Training arguments beside the shared ones, such as those of the loss."""
        return {}

    def fit_head(self, model: Model, train: Features, recipe: Recipe, is_fine_tuned: bool) -> LinearHead:
        """A linear head for `model.classifier`. It should stay near the present one where `train` says little."""
        raise NotImplementedError

    def calibrate(self, model: Model, held_out: HeldOutPredictions | None, recipe: Recipe) -> TaskResults:
        """Fit the temperature, the intervals or the like to the rows that are `is_unseen`, and give them to `model`."""
        raise NotImplementedError

    # Before training

    @property
    def _is_probe(self) -> bool:
        return self.request.task_options.get("method") == HEAD

    @classmethod
    def needs_one_process(cls, task_options: Mapping[str, Any]) -> bool:
        return task_options.get("method") == HEAD

    def default_folds(self) -> int | None:
        """Folds would triple a run that is long, or that cannot start from their mean."""
        request = self.request
        if not request.is_pretrained or request.has_teacher or request.training_arguments.get("lora_rank"):
            return None
        return NUM_FOLDS

    def check_request(self) -> None:
        request = self.request
        changes_weights = [name for name in ("refit_head", "average_folds") if request.task_options.get(name)]
        if changes_weights and request.training_arguments.get("lora_rank"):
            raise InputError(f"{changes_weights[0]} would make the model differ from its LoRA adapter")
        if "refit_head" in changes_weights and request.is_streaming:
            raise InputError("refit_head reads every training image, so it does not go with streaming")
        if not self._is_probe:
            return
        if not request.is_pretrained:
            raise InputError("method=head adapts a trained model, and not an untrained preset")
        if request.is_resumed or world_size() > 1:
            raise InputError("method=head takes no steps, so it neither resumes nor runs in several processes")
        if request.has_teacher:
            raise InputError("a teacher does not go with method=head")
        refused = [
            name for name, value in request.training_arguments.items() if is_step_argument(name) and is_on(value)
        ]
        refused += changes_weights
        if request.is_streaming:
            refused.append("streaming")
        if refused:
            raise UnusedOptionError(refused[0], "does not apply to method=head, which takes no steps", cause="method")

    def adapt_to_data(self, model: Model, processor: VisionImageProcessor, splits: DatasetDict) -> VisionImageProcessor:
        """Resize images whole, with no centre crop, since what tells their labels may lie at the border."""
        if isinstance(processor, PatchViTImageProcessor) and processor.do_center_crop:
            return processor.replace(size=processor.crop_size, do_resize=True, do_center_crop=False)
        return processor

    def choose_recipe(self, model: Model, processor: VisionImageProcessor, splits: DatasetDict) -> TaskDefaults:
        options = self.request.task_options
        if (self._is_probe or options.get("refit_head")) and model.classifier.bias is None:
            raise InputError("a linear probe needs a classifier with a bias; pass --classifier_bias")
        if options.get("average_folds") and (self.request.folds is None or "validation" in splits):
            raise InputError("average_folds needs folds, and this run has none; give --folds")
        if self._is_probe:
            return TaskDefaults(None, {}, {"method": HEAD})
        defaults = step_defaults(model, processor, splits, self.request)
        arguments = {**defaults.training_arguments, **self.task_defaults(model, processor)}
        return replace(defaults, training_arguments=arguments)

    def describe_inputs(self, processor: VisionImageProcessor, recipe: Recipe) -> str:
        if processor.output_size is None:
            return "The model sees each whole image, in its own shape."
        height, width = processor.output_size
        part = "the centre of each image" if getattr(processor, "do_center_crop", False) else "each whole image"
        arguments = recipe.training_arguments
        changes = []
        if arguments.get("min_crop_area", 1) < 1:
            changes.append("crops")
        if arguments.get("horizontal_flip") or arguments.get("vertical_flip"):
            changes.append("mirrors")
        in_training = f"{' and '.join(changes)} images at random" if changes else "neither crops nor mirrors them"
        return f"The model sees {part}, resized to {height} pixels high and {width} wide. Training {in_training}."

    def reads_every_image(self, recipe: Recipe) -> bool:
        return self._fits_head(recipe)

    def num_images_to_finalize(self, initial: InitialModel, splits: DatasetDict, recipe: Recipe) -> float:
        num_validation = min(len(splits.get("validation", ())), _MAX_VALIDATION_IMAGES)
        return self._num_train_features(initial.model, splits["train"], recipe) + num_validation

    def measure_costs(self, initial: InitialModel, splits: DatasetDict, recipe: Recipe) -> TaskCosts:
        """This fills the token cache, after which the cost of an image is that of the upper blocks."""
        model = initial.model
        train = splits["train"]
        if isinstance(train, Dataset) and self._fits_head(recipe) and world_size() == 1:
            self._make_task_data(model, initial.processor, recipe, train)
        trial_images = _sample_train_split(self._plain_data(initial), train, _NUM_IMAGES_TIMED)
        task_data = self._make_task_data(model, initial.processor, recipe, trial_images)
        for _ in range(2):  # the first pass warms up
            started = time.monotonic()
            extract_features(model, task_data, trial_images, num_workers=0)
        seconds_per_image = (time.monotonic() - started) / len(trial_images)

        token_fraction = recipe.training_arguments.get("token_fraction", 1)
        return TaskCosts(
            seconds_per_image=seconds_per_image,
            seconds_per_trained_image=_STEP_COST * token_fraction * seconds_per_image,
            needs_steps=not self._fits_head(recipe),
        )

    # Folds

    def predict_fold(
        self, model: Model | None, initial: InitialModel, images: Dataset, is_held_out: np.ndarray, recipe: Recipe
    ) -> Predictions:
        train_rows = np.flatnonzero(~is_held_out)
        held_out_rows = np.flatnonzero(is_held_out)
        is_fine_tuned = model is not None
        if model is None:
            model = initial.model
            features = self._get_initial_features(initial, images, recipe)
            train = features.select(train_rows)
            held_out = features.select(held_out_rows)
        else:
            count = self._num_train_features(model, images.select(train_rows), recipe)
            sampled_rows = train_rows[sample_rows(len(train_rows), count)]
            features = self._extract(model, initial.processor, recipe, images.select([*sampled_rows, *held_out_rows]))
            train = features.select(np.arange(count))
            held_out = features.select(np.arange(count, len(features)))
        outputs = held_out.logits
        if self._fits_head(recipe):
            head = self.fit_head(model, train, recipe, is_fine_tuned)
            outputs = model.config.to_target_units(head(held_out.vectors))
        num_final_images = self._num_train_features(model, images, recipe)
        similarities = measure_similarities(train.vectors, held_out.vectors, num_final_images)
        return Predictions(outputs=outputs, labels=held_out.labels, similarities=similarities)

    # After training

    def finalize(
        self,
        model: Model,
        initial: InitialModel,
        splits: DatasetDict,
        recipe: Recipe,
        out_of_fold: HeldOutPredictions | None,
    ) -> TaskResults:
        """Fit the head if the recipe says so, and then the out-of-distribution detector and the task's calibration."""
        if recipe.takes_steps:
            count = self._num_train_features(model, splits["train"], recipe)
            images = _sample_train_split(self._plain_data(initial), splits["train"], count)
            train = self._extract(model, initial.processor, recipe, images)
        else:
            train = self._get_initial_features(initial, splits["train"], recipe)
        if self._fits_head(recipe):
            self.fit_head(model, train, recipe, recipe.takes_steps).copy_to(model.classifier)

        held_out = out_of_fold
        if out_of_fold is not None:
            similarities = out_of_fold.similarities
        else:  # a validation split may be small or missing, so the training images help to place the threshold
            similarities = cross_validate_similarities(train)
            if "validation" in splits:
                held_out = self._predict_validation(model, initial, splits["validation"], recipe, train)
                similarities = torch.cat([similarities, held_out.similarities])
        fit_ood_detector(model, train.vectors, similarities)

        results = self.calibrate(model, held_out, recipe)
        results = replace(results, values={"method": FINETUNE if recipe.takes_steps else HEAD, **results.values})
        # A time limit's seconds go to the model's accuracy.
        from .token_reduction import NUM_IMAGES, can_reduce_tokens, choose_token_reduction  # it imports the engines

        if held_out is None or self.request.deadline is not None or not can_reduce_tokens(model):
            return results
        if results.held_out_outputs is not None:
            held_out = replace(held_out, outputs=results.held_out_outputs)
        images = sample_pixel_values(model, initial.processor, splits["train"], NUM_IMAGES)
        return replace(results, token_reduction=choose_token_reduction(model, images, held_out))

    def _predict_validation(
        self, model: Model, initial: InitialModel, validation: Dataset, recipe: Recipe, train: Features
    ) -> HeldOutPredictions:
        images = sample_dataset(validation, _MAX_VALIDATION_IMAGES)
        features = self._extract(model, initial.processor, recipe, images)
        return HeldOutPredictions(
            outputs=features.logits,
            labels=features.labels,
            similarities=measure_similarities(train.vectors, features.vectors, len(train)),
            images=images,
            folds=None,
            is_unseen=initial.find_unseen(images),
        )

    # Features

    def _fits_head(self, recipe: Recipe) -> bool:
        return not recipe.takes_steps or bool(recipe.task_options.get("refit_head"))

    def _num_train_features(self, model: Model, train: Dataset | IterableDataset, recipe: Recipe) -> int:
        """How many training images are run through the finished model."""
        if isinstance(train, IterableDataset):
            return _MAX_OOD_IMAGES
        if not recipe.takes_steps:
            return len(train)
        if self._fits_head(recipe):
            return min(len(train), _MAX_REFIT_IMAGES)
        num_wanted = max(_MIN_OOD_IMAGES, _OOD_IMAGES_PER_OUTPUT * model.config.num_labels, len(train) // 20)
        return min(len(train), num_wanted, _MAX_OOD_IMAGES)

    def _get_initial_features(self, initial: InitialModel, train: Dataset, recipe: Recipe) -> Features:
        if self._initial_features is None:
            model = initial.model.to(self.request.device)
            with_logits = not self._fits_head(recipe)
            self._initial_features = self._extract(model, initial.processor, recipe, train, with_logits)
        return self._initial_features

    def _plain_data(self, initial: InitialModel) -> ImageLevelData:
        return self.data_class(initial.model.config, initial.processor)

    def _make_task_data(
        self, model: Model, processor: VisionImageProcessor, recipe: Recipe, images: Dataset
    ) -> ImageLevelData:
        """A collator that reads the frozen blocks' tokens from the cache, which is filled for `images`."""
        task_data = self.data_class(model.config, processor)
        num_frozen = recipe.training_arguments.get("frozen_blocks")
        if not num_frozen or not task_data.can_cache_tokens(model) or world_size() > 1:
            return task_data
        if recipe.training_arguments.get("freeze_backbone"):
            num_frozen = model.config.num_hidden_layers
        task_data.token_cache = self.request.open_token_cache(model.base_model, processor, [num_frozen])
        task_data.token_cache.fill(task_data.rows(images), task_data.token_views, num_workers=self.request.num_workers)
        return task_data

    def _extract(
        self, model: Model, processor: VisionImageProcessor, recipe: Recipe, images: Dataset, with_logits: bool = True
    ) -> Features:
        task_data = self._make_task_data(model, processor, recipe, images)
        # Tokens that are missing from the cache need the model, which no worker has.
        num_workers = self.request.num_workers if task_data.token_cache is None else 0
        return extract_features(model, task_data, images, num_workers, with_logits)


def _sample_train_split(task_data: ImageLevelData, train: Dataset | IterableDataset, count: int) -> Dataset:
    if isinstance(train, Dataset):
        return sample_dataset(train, count)
    stream = task_data.rows(train).rows
    return Dataset.from_list(list(stream.shuffle(0).take(count)), train.features)
