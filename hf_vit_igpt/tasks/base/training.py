"""`TaskTraining`: the hooks through which a task takes part in `train()`."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
from datasets import Dataset, DatasetDict
from torch import Tensor

from ...console import print_status
from ...data.image_keys import image_keys
from ...data.labels import are_same_classes
from ...hub.loading import ModelClass, load_weights
from ...models.base_config import VisionConfig
from ...models.base_model import VisionPreTrainedModel
from ...models.base_processor import VisionImageProcessor
from ...models.logs import suppress_logs
from ...plots.page import Report
from ...speed.reduction import NO_REDUCTION, TokenReduction
from .data import TaskData
from .held_out import HeldOutPredictions, Predictions
from .inference import Model
from .tokens import OpenTokenCache

_AVERAGED_FOLD_SCHEDULE = 2 / 3


@dataclass(frozen=True, kw_only=True)
class RunRequest:
    """What the user asked for, as far as a task needs to know it."""

    task_options: Mapping[str, Any]  # those that the task declares in `train_options`
    training_arguments: Mapping[str, Any]  # fields of `VisionTrainingArguments`
    config_fields: Mapping[str, Any]
    is_pretrained: bool
    is_resumed: bool
    has_teacher: bool
    is_streaming: bool
    folds: int | None = None  # given or by default; the default gives way to the data's own validation split
    deadline: float | None  # by `time.monotonic`
    device: torch.device
    num_workers: int | None  # that read images in a pass over a dataset; None leaves it to the hardware
    open_token_cache: OpenTokenCache


@dataclass(frozen=True, kw_only=True)
class InitialModel:
    """The model that a run starts from, or resumes."""

    model: Model
    processor: VisionImageProcessor
    # Loads the pretrained model again, as it was before any training. None for a preset, or if that model is unknown.
    load_pretrained: Callable[[], Model] | None = None
    # The keys of the images on which the pretrained model has learned this same task, as far as they are known.
    trained_keys: np.ndarray | None = None

    def find_unseen(self, images: Dataset) -> np.ndarray:
        if self.trained_keys is None:
            return np.ones(len(images), bool)
        return ~np.isin(image_keys(images), self.trained_keys)


@dataclass(frozen=True)
class Duration:
    """How long a run is by default: `epochs`, or more where a small dataset would take fewer than `min_steps`."""

    epochs: int
    min_steps: int
    fills_time_limit: bool = True  # or else a limit can only shorten the run

    def num_epochs(self, steps_per_epoch: int) -> int:
        return max(self.epochs, math.ceil(self.min_steps / max(1, steps_per_epoch)))


@dataclass(frozen=True)
class TaskDefaults:
    """A task's choices for one run. Whatever the user gave takes their place, value by value."""

    duration: Duration | None  # None if the run takes no gradient steps
    training_arguments: Mapping[str, Any]
    task_options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The settings that a run uses. They are decided once and saved, and a resumed run reads them back."""

    training_arguments: Mapping[str, Any]
    task_options: Mapping[str, Any]
    takes_steps: bool = True

    @property
    def averages_folds(self) -> bool:
        """Whether the last run starts from the mean of the folds' weights."""
        return bool(self.task_options.get("average_folds"))

    @property
    def fold_schedule_fraction(self) -> float:
        """Folds that the last run builds on are its first stage, and take fewer epochs than it does."""
        return _AVERAGED_FOLD_SCHEDULE if self.averages_folds else 1.0


@dataclass(frozen=True, kw_only=True)
class TaskCosts:
    """What a task's own passes over the images take on this machine. A time limit leaves room for them."""

    seconds_per_image: float  # in `finalize` and `predict_fold`
    seconds_per_trained_image: float = 0.0
    needs_steps: bool = True  # or else `finalize` alone can fit a model, from one pass over the training images


@dataclass(frozen=True, kw_only=True)
class TaskResults:
    """What a task adds to a run's results and to its report."""

    values: Mapping[str, Any] = field(default_factory=dict)
    report: Report = field(default_factory=lambda: Report({}, []))
    held_out_outputs: Tensor | None = None  # those of the `HeldOutPredictions`, if calibration has changed them
    token_reduction: TokenReduction = NO_REDUCTION  # what `fast` may use without harm


class TaskTraining:
    """One object serves one model's training. Most tasks override `choose_recipe` alone.

    The hooks are called in the order in which they stand here.
    """

    supports_folds: ClassVar[bool] = False
    saves_speed_profile: ClassVar[bool] = True

    def __init__(self, data_class: type[TaskData], request: RunRequest) -> None:
        self.data_class = data_class
        self.request = request

    @classmethod
    def needs_one_process(cls, task_options: Mapping[str, Any]) -> bool:
        """Whether a run with these options cannot be distributed."""
        return False

    def default_folds(self) -> int | None:
        """How many folds to cross-validate on where neither the user nor the data asks for a validation split."""
        return None

    def check_request(self) -> None:
        """Refuse options that contradict each other. No data has been read yet."""

    def load_pretrained(self, model_class: ModelClass, source: str, config_fields: Mapping[str, Any]) -> Model:
        """Load a pretrained model for fine-tuning. It keeps its head only if the data has the same classes."""
        saved_config = model_class.config_class.from_pretrained(source)
        class_names = list(config_fields.get("id2label", {}).values())
        if self.keeps_head(class_names, saved_config):
            # The data's labels are matched to the model's classes by name.
            other_fields = {name: value for name, value in config_fields.items() if name != "id2label"}
            return _load_for_training(model_class, source, other_fields)
        model = _load_for_training(model_class, source, config_fields)
        if class_names and model._class_weight_names() - model.untrained_keys:
            print_status("The data's classes differ from the model's, so its classifier starts afresh.")
            model.reset_classifier()
        return model

    def keeps_head(self, class_names: list[str], saved_config: VisionConfig) -> bool:
        if self.data_class.renumbers_classes and sorted(class_names) == sorted(saved_config.class_names):
            return True
        return are_same_classes(class_names, saved_config.class_names)

    def adapt_to_data(self, model: Model, processor: VisionImageProcessor, splits: DatasetDict) -> VisionImageProcessor:
        """Return the processor with which a pretrained model will train. A resumed run has its checkpoint's."""
        return processor

    def adapt_preset_to_data(
        self, model: Model, processor: VisionImageProcessor, splits: DatasetDict
    ) -> VisionImageProcessor:
        """As `adapt_to_data`, for a model that trains from scratch."""
        return processor

    def choose_recipe(self, model: Model, processor: VisionImageProcessor, splits: DatasetDict) -> TaskDefaults:
        """All the task's defaults. A resumed run reads them from its saved recipe instead."""
        raise NotImplementedError

    def describe_inputs(self, processor: VisionImageProcessor, recipe: Recipe) -> str | None:
        """What the model sees of an image, in sentences for the console and the card."""
        return None

    def reads_every_image(self, recipe: Recipe) -> bool:
        """Whether the run passes over all training images, however short a time limit is."""
        return False

    def num_images_to_finalize(self, initial: InitialModel, splits: DatasetDict, recipe: Recipe) -> float:
        """How many forward passes of one image `finalize` takes. A time limit leaves room for them."""
        return 0

    def measure_costs(self, initial: InitialModel, splits: DatasetDict, recipe: Recipe) -> TaskCosts | None:
        """For a time limit. None means that an image costs what it does in scoring, and that the run needs steps."""
        return None

    def predict_fold(
        self, model: Model | None, initial: InitialModel, images: Dataset, is_held_out: np.ndarray, recipe: Recipe
    ) -> Predictions:
        """Predict the held-out `images`. `model` has taken steps on the others, and is None if the fold took none."""
        raise NotImplementedError

    def fit(self, take_steps: Callable[[], None], initial: InitialModel, splits: DatasetDict, recipe: Recipe) -> None:
        """Train `initial.model` in place. `take_steps` runs the `VisionTrainer`."""
        if recipe.takes_steps:
            take_steps()

    def finalize(
        self,
        model: Model,
        initial: InitialModel,
        splits: DatasetDict,
        recipe: Recipe,
        out_of_fold: HeldOutPredictions | None,
    ) -> TaskResults:
        """Complete the trained `model` in place, before it is scored and saved: calibration, thresholds and the like.

        `out_of_fold` has the folds' predictions, if the run was cross-validated.
        """
        return TaskResults()

    def report_on_data(
        self, initial: InitialModel, splits: DatasetDict, recipe: Recipe, out_of_fold: HeldOutPredictions | None
    ) -> Report:
        """Findings about the training data, for the run's report."""
        return Report({}, [])


def _load_for_training(model_class: ModelClass, source: str, config_fields: Mapping[str, Any]) -> Model:
    # The warning that the head is untrained is pointless just before it is trained.
    with suppress_logs(VisionPreTrainedModel.__module__, "^Untrained"):
        return load_weights(model_class, source, **config_fields)
