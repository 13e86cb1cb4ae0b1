"""A regression model's defaults, and its intervals."""

from datasets import DatasetDict

from ...models.base_processor import VisionImageProcessor
from ..base.held_out import HeldOutPredictions
from ..base.inference import Model
from ..base.training import Duration, InitialModel, Recipe, TaskDefaults, TaskResults, TaskTraining
from ..image_level.features import extract_features
from .intervals import fit_intervals


class RegressionTraining(TaskTraining):
    def choose_recipe(self, model: Model, processor: VisionImageProcessor, splits: DatasetDict) -> TaskDefaults:
        return TaskDefaults(Duration(epochs=3, min_steps=60), {"learning_rate": 1e-3, "per_device_train_batch_size": 8})

    def finalize(
        self,
        model: Model,
        initial: InitialModel,
        splits: DatasetDict,
        recipe: Recipe,
        out_of_fold: HeldOutPredictions | None,
    ) -> TaskResults:
        if "validation" in splits:
            data = self.data_class(model.config, initial.processor)
            held_out = extract_features(model, data, splits["validation"], self.request.num_workers)
            model.set_intervals(fit_intervals(held_out.logits.numpy(), held_out.labels.numpy(), held_out.groups))
        return TaskResults()
