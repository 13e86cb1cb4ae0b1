"""What is particular to a classifier's training: its logistic head, temperature scaling and label errors."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from datasets import Dataset, DatasetDict, concatenate_datasets
from torch import Tensor

from ...data.rows import sample_dataset
from ...hub.loading import ModelClass
from ...models.base_processor import VisionImageProcessor
from ...models.errors import InputError
from ...models.losses import MULTI_LABEL
from ...plots.page import Report
from ..base.class_weights import resolve_class_weights
from ..base.held_out import HeldOutPredictions
from ..base.inference import Model
from ..base.options import Option
from ..base.training import InitialModel, Recipe, TaskDefaults, TaskResults
from ..image_level.features import Features, LinearHead
from ..image_level.recipe import has_strong_features, is_large_enough_to_augment
from ..image_level.training import ImageLevelTraining
from .changed_classes import change_classes, keeps_most_classes
from .label_errors import report_label_errors
from .linear_probe import fit_linear_probe, predict_out_of_fold
from .temperature_scaling import apply_temperature, fit_temperature
from .thresholds import fit_thresholds

logger = logging.getLogger(__name__)

CALIBRATE = Option(
    name="calibrate", type=bool, help="apply temperature scaling to the scores (unless lora_rank is set)"
)

_C = 0.05  # the penalty is weighed against the sum of the losses, so it fades as a dataset grows
_MAX_PROBED_LABELS = 5000


class ClassificationTraining(ImageLevelTraining):
    def check_request(self) -> None:
        if self._uses_lora and self.request.task_options.get("calibrate"):
            raise InputError("calibrate would make the model differ from its LoRA adapter")
        super().check_request()

    @property
    def _uses_lora(self) -> bool:
        return bool(self.request.training_arguments.get("lora_rank"))

    def load_pretrained(self, model_class: ModelClass, source: str, config_fields: Mapping[str, Any]) -> Model:
        saved_config = model_class.config_class.from_pretrained(source)
        class_names = list(config_fields["id2label"].values())
        if self.keeps_head(class_names, saved_config) or not keeps_most_classes(class_names, saved_config):
            return super().load_pretrained(model_class, source, config_fields)
        model = super().load_pretrained(model_class, source, {**config_fields, "id2label": saved_config.id2label})
        change_classes(model, class_names)
        return model

    def choose_recipe(self, model: Model, processor: VisionImageProcessor, splits: DatasetDict) -> TaskDefaults:
        defaults = super().choose_recipe(model, processor, splits)
        return replace(defaults, task_options={**defaults.task_options, "calibrate": not self._uses_lora})

    def task_defaults(self, model: Model, processor: VisionImageProcessor) -> dict[str, Any]:
        is_multi_label = model.config.problem_type == MULTI_LABEL
        defaults: dict[str, Any] = {"label_smoothing_factor": 0.0 if is_multi_label else 0.1}
        if not self.request.is_pretrained and is_large_enough_to_augment(processor):
            defaults.update(random_erasing=0.25, mixup_alpha=0.2)
            if processor.num_channels in (1, 3):
                defaults["randaugment_magnitude"] = 9
        return defaults

    def num_images_to_finalize(self, initial: InitialModel, splits: DatasetDict, recipe: Recipe) -> float:
        num_images = super().num_images_to_finalize(initial, splits, recipe)
        has_folds = self.request.folds is not None and "validation" not in splits
        if has_folds or not self._checks_labels(initial, splits):
            return num_images
        return num_images + len(_images_to_probe(splits))

    def fit_head(self, model: Model, train: Features, recipe: Recipe, is_fine_tuned: bool) -> LinearHead:
        given_weights = recipe.training_arguments.get("class_weights")
        class_weights = None
        if given_weights is not None:
            frequencies = _class_frequencies(train.labels, model.config.num_labels)
            class_weights = resolve_class_weights(given_weights, model.config, lambda: frequencies)
        return fit_linear_probe(train.vectors, train.labels, LinearHead.of(model.classifier), _C, class_weights)

    def calibrate(self, model: Model, held_out: HeldOutPredictions | None, recipe: Recipe) -> TaskResults:
        if held_out is None:
            return TaskResults(values={"temperature": 1.0})
        fair = held_out.select(held_out.is_unseen & _has_trained_class(held_out))
        temperature = 1.0
        if recipe.task_options.get("calibrate") and len(fair.images):
            temperature = fit_temperature(fair.outputs, fair.labels, fair.groups)
            apply_temperature(model.classifier, temperature)
        if model.config.problem_type == MULTI_LABEL:
            model.set_label_thresholds(fit_thresholds(fair.outputs / temperature, fair.labels))
        return TaskResults(values={"temperature": temperature}, held_out_outputs=held_out.outputs / temperature)

    def report_on_data(
        self, initial: InitialModel, splits: DatasetDict, recipe: Recipe, out_of_fold: HeldOutPredictions | None
    ) -> Report:
        """List likely label errors. The trained model has memorised the labels, so it cannot judge them."""
        class_names = initial.model.config.class_names
        if out_of_fold is not None and out_of_fold.labels.ndim == 1:
            judged = out_of_fold.select(_has_trained_class(out_of_fold))
            if len(judged.images):
                return report_label_errors(judged.outputs, judged.labels, judged.images, class_names)
        elif self._checks_labels(initial, splits):
            return self._probe_labels(initial, splits, recipe)
        return Report({}, [])

    def _checks_labels(self, initial: InitialModel, splits: DatasetDict) -> bool:
        """Whether a run without folds can have its labels judged by a linear probe on the pretrained features."""
        if initial.model.config.problem_type == MULTI_LABEL or not isinstance(splits["train"], Dataset):
            return False
        return initial.load_pretrained is not None and (
            self._is_probe or has_strong_features(initial.model, self.request)
        )

    def _probe_labels(self, initial: InitialModel, splits: DatasetDict, recipe: Recipe) -> Report:
        assert initial.load_pretrained is not None
        try:
            pretrained = initial.load_pretrained().to(self.request.device)
        except InputError as error:  # it may be gone by the time that a run is resumed
            logger.warning(f"The report lists no label errors, as those need the pretrained model: {error}")
            return Report({}, [])
        images = _images_to_probe(splits)
        features = self._extract(pretrained, initial.processor, recipe, images)
        logits = predict_out_of_fold(features, _C)
        return report_label_errors(logits, features.labels, images, initial.model.config.class_names)


def _images_to_probe(splits: DatasetDict) -> Dataset:
    images = splits["train"]
    if "validation" in splits and splits["validation"].features == images.features:
        images = concatenate_datasets([images, splits["validation"]])
    return sample_dataset(images, _MAX_PROBED_LABELS)


def _class_frequencies(labels: Tensor, num_classes: int) -> Tensor:
    if labels.ndim == 2:
        return labels.float().mean(0)
    return torch.bincount(labels, minlength=num_classes) / len(labels)


def _has_trained_class(held_out: HeldOutPredictions) -> np.ndarray:
    """False where a rare class lies in one fold alone. That fold's model never saw the class, and must be wrong."""
    if held_out.folds is None or held_out.labels.ndim == 2:
        return np.ones(len(held_out.labels), bool)
    labels = held_out.labels.numpy()
    class_of_pair = np.unique(np.stack([labels, held_out.folds]), axis=1)[0]
    return np.bincount(class_of_pair)[labels] > 1
