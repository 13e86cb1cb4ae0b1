"""A classifier's part in `train()`: the linear probe, temperature scaling, the out-of-distribution detector and labels.

The `head` method fits a linear probe to the frozen backbone. The `finetune` method takes gradient steps, and on a small
dataset then fits the head again as a linear probe on the new features.
"""

import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import geometric_mean
from typing import Any

import torch
from datasets import Dataset, DatasetDict, IterableDataset, concatenate_datasets
from torch import Tensor

from ...distributed import world_size
from ...hub.loading import ModelClass
from ...models.base_processor import VisionImageProcessor
from ...models.errors import InputError
from ...models.losses import MULTI_LABEL
from ...plots.page import Report
from ..base.class_weights import resolve_class_weights
from ..base.inference import Model
from ..base.training import InitialModel, Recipe, TaskDefaults, TaskResults, TaskTraining
from .changed_classes import change_classes, keeps_most_classes
from .features import Features, extract_features, sample_dataset
from .image_size import REDUCED_SCALE, as_resizable, scale_processor, squash_if_oblong
from .label_errors import report_label_errors
from .linear_probe import (
    LinearProbe,
    OutOfFoldPredictions,
    choose_regularisation,
    fit_linear_probe,
    predict_out_of_fold,
)
from .ood import fit_ood_detector
from .recipe import (
    AUTO,
    FINETUNE,
    HEAD,
    MAX_SMALL_DATASET,
    fine_tuning_defaults,
    has_new_head,
    has_strong_features,
    linear_probe_defaults,
)
from .temperature_scaling import apply_temperature, fit_temperature
from .time_budget import TimeBudget, measure_seconds_per_image, plan_time_budget

logger = logging.getLogger(__name__)

_STEP_ARGUMENTS = (
    "max_steps",
    "num_train_epochs",
    "learning_rate",
    "lr_scheduler_type",
    "warmup_steps",
    "lora_rank",
    "freeze_backbone",
    "frozen_blocks",
)
_SCALES_UNDER_A_TIME_LIMIT = (REDUCED_SCALE, 0.625, 0.5)

# How many training images the out-of-distribution detector is fitted to, and how many validation images it checks.
_MIN_OOD_IMAGES = 256
_MAX_OOD_IMAGES = 4000
_OOD_IMAGES_PER_CLASS = 6
_MAX_VALIDATION_IMAGES = 2000

# A refitted head takes the stronger regularisation only if that makes clearly fewer mistakes, as with wrong labels.
_WEAK_C = 0.3
_STRONG_C = 0.03
_MIN_ERROR_RATE_GAIN = 0.02
# The backbone was fine-tuned on every fold, so out-of-fold predictions are overconfident by about this temperature.
_FINE_TUNING_OVERCONFIDENCE = 1.25


@dataclass(frozen=True, kw_only=True)
class FittedProbe:
    """What the `head` method keeps from `fit`, so that the backbone runs over each image once."""

    train_images: Dataset
    train: Features
    validation: Features | None
    out_of_fold: OutOfFoldPredictions
    had_trained_head: bool


class ClassificationTraining(TaskTraining):
    supports_folds = True

    _budget: TimeBudget | None = None
    _probe: FittedProbe | None = None

    @property
    def _method(self) -> str:
        if self._budget is not None:
            return self._budget.method
        return HEAD if self.request.task_options.get("method") == HEAD else FINETUNE

    @property
    def _max_feature_images(self) -> float:
        return math.inf if self._budget is None else self._budget.max_feature_images

    # Before training

    @classmethod
    def needs_one_process(cls, task_options: Mapping[str, Any]) -> bool:
        return task_options.get("method") == HEAD

    def check_request(self) -> None:
        request = self.request
        refits_head = request.task_options.get("refit_head")
        if request.training_arguments.get("lora_rank") and (refits_head or request.task_options.get("calibrate")):
            raise InputError("refit_head and calibrate would make the model differ from its LoRA adapter")
        if refits_head and request.is_streaming:
            raise InputError("refit_head reads every training image, so it does not go with streaming")
        if self._method != HEAD:
            return
        if not request.is_pretrained:
            raise InputError("method=head adapts a trained model, and not an untrained preset")
        if request.is_resumed or world_size() > 1:
            raise InputError("method=head takes no steps, so it neither resumes nor runs in several processes")
        if request.has_teacher:
            raise InputError("a teacher does not go with method=head")
        refused = [name for name in _STEP_ARGUMENTS if request.training_arguments.get(name)]
        if refits_head:
            refused.append("refit_head")
        if request.is_streaming:
            refused.append("streaming")
        if refused:
            raise InputError(f"{refused[0]} does not apply to method=head, which takes no steps")

    def load_pretrained(self, model_class: ModelClass, source: str, config_fields: Mapping[str, Any]) -> Model:
        saved_config = model_class.config_class.from_pretrained(source)
        class_names = list(config_fields["id2label"].values())
        if self.keeps_head(class_names, saved_config) or not keeps_most_classes(class_names, saved_config):
            return super().load_pretrained(model_class, source, config_fields)
        model = super().load_pretrained(model_class, source, {**config_fields, "id2label": saved_config.id2label})
        change_classes(model, class_names)
        return model

    def adapt_to_data(self, model: Model, processor: VisionImageProcessor, splits: DatasetDict) -> VisionImageProcessor:
        resizable = as_resizable(model, processor)
        uses_features = has_strong_features(model, self.request) or self._method == HEAD
        if resizable is None or not uses_features or self.request.is_streaming:
            return processor
        # A trained head has learned to expect its own preprocessing.
        if model.untrained_keys and isinstance(splits["train"], Dataset):
            resizable = squash_if_oblong(resizable, splits["train"])
        if self.request.training_arguments.get("lora_rank"):  # an adapter must fit its base model's positions
            return resizable

        may_reduce = bool(model.untrained_keys) and "image_size" not in self.request.config_fields
        is_cpu_probe = self._method == HEAD and self.request.device.type == "cpu"
        scale = REDUCED_SCALE if may_reduce and is_cpu_probe else 1.0
        if self.request.deadline is not None and world_size() == 1 and isinstance(splits["train"], Dataset):
            scales = [scale, *_SCALES_UNDER_A_TIME_LIMIT] if may_reduce else [scale]
            self._budget = self._plan_time_budget(model, resizable, splits, scales, self.request.deadline)
            scale = self._budget.scale
        if scale < 1:
            resizable = scale_processor(resizable, scale, model.config.patch_size)
            model.base_model.embeddings.set_image_size(list(resizable.output_size or ()))
        return resizable

    def _plan_time_budget(
        self, model: Model, processor: VisionImageProcessor, splits: DatasetDict, scales: list[float], deadline: float
    ) -> TimeBudget:
        seconds_per_image = measure_seconds_per_image(model.to(self.request.device), processor)
        num_passes = (deadline - time.monotonic()) / seconds_per_image
        method = self.request.task_options.get("method", AUTO)
        asks_for_steps = any(name in self.request.training_arguments for name in _STEP_ARGUMENTS)
        if method == AUTO and (
            asks_for_steps or self.request.has_teacher or self.request.task_options.get("refit_head")
        ):
            method = FINETUNE
        return plan_time_budget(method, num_passes, splits, scales)

    def choose_recipe(self, model: Model, processor: VisionImageProcessor, splits: DatasetDict) -> TaskDefaults:
        fits_probe = self._method == HEAD or self.request.task_options.get("refit_head")
        if fits_probe and model.classifier.bias is None:
            raise InputError("a linear probe needs a classifier with a bias; pass --classifier_bias")
        if self._method == HEAD:
            return linear_probe_defaults()
        return fine_tuning_defaults(model, processor, splits, self.request, self._max_feature_images)

    def num_images_to_finalize(self, initial: InitialModel, splits: DatasetDict, recipe: Recipe) -> float:
        num_validation = min(len(splits.get("validation", ())), _MAX_VALIDATION_IMAGES)
        num_images: float = self._num_train_features(initial.model, splits, recipe) + num_validation
        if self._checks_labels(initial, splits):
            scale = 1 if as_resizable(initial.model, initial.processor) is None else REDUCED_SCALE
            num_images += min(len(splits["train"]) + num_validation, self._max_checked_labels) * scale**2
        return num_images

    # Training

    def fit(self, take_steps: Callable[[], None], initial: InitialModel, splits: DatasetDict, recipe: Recipe) -> None:
        if recipe.takes_steps:
            take_steps()
        else:
            self._probe = self._fit_probe(initial, splits, recipe)

    def _fit_probe(self, initial: InitialModel, splits: DatasetDict, recipe: Recipe) -> FittedProbe:
        """Only the training split has a say, even in the strength of the regularisation."""
        model = initial.model.to(self.request.device)
        images = sample_dataset(splits["train"], int(min(len(splits["train"]), self._max_feature_images)))
        train = self._extract(model, initial.processor, images)
        prior = _zero_probe(train)
        if not has_new_head(model):
            prior = LinearProbe(
                model.classifier.weight.detach().cpu().clone(), model.classifier.bias.detach().cpu().clone()
            )
        out_of_fold = choose_regularisation(train, prior)
        class_weights = self._class_weights(initial, splits, recipe)
        fit_linear_probe(train.vectors, train.labels, prior, out_of_fold.C, class_weights).copy_to(model.classifier)
        return FittedProbe(
            train_images=images,
            train=train,
            validation=self._validation_features(model, initial.processor, splits),
            out_of_fold=out_of_fold,
            had_trained_head=not has_new_head(model),
        )

    # After training

    def finalize(
        self,
        model: Model,
        initial: InitialModel,
        splits: DatasetDict,
        recipe: Recipe,
        fold_results: Sequence[TaskResults],
    ) -> TaskResults:
        if self._probe is None:
            temperature = self._finalize_fine_tuned(model, initial, splits, recipe, fold_results)
        else:
            temperature = self._finalize_probe(model, self._probe)
        if not recipe.task_options.get("calibrate"):
            temperature = 1.0
        apply_temperature(model.classifier, temperature)
        return TaskResults(values={"method": self._method, "temperature": temperature})

    def _finalize_probe(self, model: Model, probe: FittedProbe) -> float:
        """Fit the out-of-distribution detector, and return the temperature."""
        fit_ood_detector(model, probe.train, probe.validation)
        if probe.had_trained_head:  # it may have been trained on these images, so they cannot calibrate it
            return 1.0
        return fit_temperature(probe.out_of_fold.logits, probe.out_of_fold.labels, probe.out_of_fold.groups)

    def _finalize_fine_tuned(
        self,
        model: Model,
        initial: InitialModel,
        splits: DatasetDict,
        recipe: Recipe,
        fold_results: Sequence[TaskResults],
    ) -> float:
        """Refit the head if the recipe says so, fit the out-of-distribution detector, and return the temperature."""
        images = self._sample_train_split(initial, splits, self._num_train_features(model, splits, recipe))
        train = self._extract(model, initial.processor, images)
        temperature = 1.0
        if recipe.task_options.get("refit_head"):
            temperature = _refit_head(model, train, self._class_weights(initial, splits, recipe))
        validation = self._validation_features(model, initial.processor, splits)
        fit_ood_detector(model, train, validation)
        if validation is not None:
            return fit_temperature(validation.logits, validation.labels, validation.groups, prior=temperature)
        if fold_results:
            return geometric_mean(results.values["temperature"] for results in fold_results)
        return temperature

    def report_on_data(self, initial: InitialModel, splits: DatasetDict, recipe: Recipe) -> Report:
        """List likely label errors. A fine-tuned model has memorised the labels, so the pretrained one judges them."""
        if not self._checks_labels(initial, splits):
            return Report({}, [])
        if self._probe is None:
            assert initial.load_pretrained is not None
            try:
                pretrained = initial.load_pretrained()
            except InputError as error:  # it may be gone by the time that a run is resumed
                logger.warning(f"The report lists no label errors, as those need the pretrained model: {error}")
                return Report({}, [])
            images, features = self._pretrained_features(pretrained, initial, splits)
            predictions = choose_regularisation(features, _zero_probe(features))
        else:
            images = self._probe.train_images
            features = self._probe.train
            if self._probe.validation is not None and _can_join(splits):
                images = concatenate_datasets([images, sample_dataset(splits["validation"], _MAX_VALIDATION_IMAGES)])
                features = features.followed_by(self._probe.validation)
            # The prior is zero, since a trained head may have learned the very labels that are in question.
            predictions = predict_out_of_fold(features, _zero_probe(features), self._probe.out_of_fold.C)
        return report_label_errors(predictions, images, initial.model.config.class_names)

    def _checks_labels(self, initial: InitialModel, splits: DatasetDict) -> bool:
        if initial.model.config.problem_type == MULTI_LABEL or not isinstance(splits["train"], Dataset):
            return False
        if self._method == HEAD:
            return True
        return initial.load_pretrained is not None and has_strong_features(initial.model, self.request)

    @property
    def _max_checked_labels(self) -> int:
        return int(min(MAX_SMALL_DATASET, self._max_feature_images))

    def _pretrained_features(
        self, model: Model, initial: InitialModel, splits: DatasetDict
    ) -> tuple[Dataset, Features]:
        model.to(self.request.device)
        processor = initial.processor
        resizable = as_resizable(model, processor)
        if resizable is not None:
            processor = scale_processor(resizable, REDUCED_SCALE, model.config.patch_size)
        images = concatenate_datasets([splits["train"], splits["validation"]]) if _can_join(splits) else splits["train"]
        images = sample_dataset(images, self._max_checked_labels)
        task_data = self.data_class(initial.model.config, processor)
        return images, extract_features(model, task_data, images, self.request.num_workers)

    # Features

    def _extract(self, model: Model, processor: VisionImageProcessor, images: Dataset) -> Features:
        return extract_features(model, self.data_class(model.config, processor), images, self.request.num_workers)

    def _validation_features(
        self, model: Model, processor: VisionImageProcessor, splits: DatasetDict
    ) -> Features | None:
        if "validation" not in splits:
            return None
        return self._extract(model, processor, sample_dataset(splits["validation"], _MAX_VALIDATION_IMAGES))

    def _num_train_features(self, model: Model, splits: DatasetDict, recipe: Recipe) -> int:
        """How many training images are run through the fine-tuned model."""
        if isinstance(splits["train"], IterableDataset):
            return _MAX_OOD_IMAGES
        num_train = len(splits["train"])
        if recipe.task_options.get("refit_head"):
            return num_train
        num_wanted = max(_MIN_OOD_IMAGES, _OOD_IMAGES_PER_CLASS * model.config.num_labels, num_train // 20)
        return min(num_train, num_wanted, _MAX_OOD_IMAGES)

    def _sample_train_split(self, initial: InitialModel, splits: DatasetDict, count: int) -> Dataset:
        train = splits["train"]
        if isinstance(train, Dataset):
            return sample_dataset(train, count)
        stream = self.data_class(initial.model.config, initial.processor).rows(train).rows
        return Dataset.from_list(list(stream.shuffle(0).take(count)), train.features)

    def _class_weights(self, initial: InitialModel, splits: DatasetDict, recipe: Recipe) -> Tensor | None:
        given = recipe.training_arguments.get("class_weights")
        if given is None:
            return None
        task_data = self.data_class(initial.model.config, initial.processor)
        rows = task_data.rows(splits["train"])
        return resolve_class_weights(given, task_data.config, lambda: task_data.class_frequencies(rows))


def _zero_probe(features: Features) -> LinearProbe:
    return LinearProbe.zeros(num_classes=features.logits.shape[1], num_dimensions=features.vectors.shape[1])


def _can_join(splits: DatasetDict) -> bool:
    return "validation" in splits and splits["validation"].features == splits["train"].features


@torch.no_grad()
def _refit_head(model: Model, train: Features, class_weights: Tensor | None) -> float:
    """A few dozen steps leave the head far from its best for the new features. Returns its likely temperature."""
    prior = _zero_probe(train)
    weak = predict_out_of_fold(train, prior, _WEAK_C)
    strong = predict_out_of_fold(train, prior, _STRONG_C)
    chosen = strong if strong.error_rate < weak.error_rate - _MIN_ERROR_RATE_GAIN else weak
    fit_linear_probe(train.vectors, train.labels, prior, chosen.C, class_weights).copy_to(model.classifier)
    return _FINE_TUNING_OVERCONFIDENCE * fit_temperature(chosen.logits, chosen.labels, chosen.groups)
