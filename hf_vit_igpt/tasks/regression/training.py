"""What is particular to a regression model's training: its ridge head, and its intervals."""

import logging

import torch

from ...models.base_config import VisionConfig
from ...models.errors import InputError
from ..base.held_out import HeldOutPredictions
from ..base.inference import Model
from ..base.training import Recipe, TaskResults
from ..image_level.features import Features, LinearHead
from ..image_level.training import ImageLevelTraining
from .intervals import fit_intervals
from .ridge import fit_ridge

logger = logging.getLogger(__name__)

# Fine-tuning has fitted the features' main direction to these very images. Cross-validation on them therefore favours
# a penalty so strong that little else is left, and a weaker one with nearly its error does better on new images.
_TOLERANCE_AFTER_FINE_TUNING = 0.05


class RegressionTraining(ImageLevelTraining):
    def keeps_head(self, class_names: list[str], saved_config: VisionConfig) -> bool:
        """A head from elsewhere works in the targets' own units, and not in the standardized ones of training."""
        return saved_config.target_std is not None and class_names == saved_config.class_names

    def fit_head(self, model: Model, train: Features, recipe: Recipe, is_fine_tuned: bool) -> LinearHead:
        if not torch.isfinite(train.vectors).all():
            raise InputError("training diverged, so the model's features are no numbers; lower learning_rate")
        targets = model.config.to_head_units(train.labels)
        tolerance = _TOLERANCE_AFTER_FINE_TUNING if is_fine_tuned else 0.0
        if "classifier.weight" in model.untrained_keys:
            return fit_ridge(train.vectors, targets, train.groups, tolerance)
        # A head from an earlier run knows more than these images tell, so the fit only corrects it.
        present = LinearHead.of(model.classifier)
        correction = fit_ridge(train.vectors, targets - present(train.vectors), train.groups, tolerance)
        return LinearHead(present.weight + correction.weight, present.bias + correction.bias)

    def calibrate(self, model: Model, held_out: HeldOutPredictions | None, recipe: Recipe) -> TaskResults:
        if held_out is None or not held_out.is_unseen.any():
            logger.warning("The predictions get no interval, since there is no image that the model has not seen.")
        else:
            unseen = held_out.select(held_out.is_unseen)
            model.set_intervals(fit_intervals(unseen.outputs.numpy(), unseen.labels.numpy(), unseen.groups))
        return TaskResults()
