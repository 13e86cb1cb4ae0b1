"""`TaskTraining`: the hooks through which a task takes part in `train()`."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from datasets import DatasetDict

from ...console import print_status
from ...data.labels import are_same_classes
from ...hub.loading import ModelClass, load_weights
from ...models.base_config import VisionConfig
from ...models.base_model import VisionPreTrainedModel
from ...models.base_processor import VisionImageProcessor
from ...models.logs import suppress_logs
from ...plots.page import Report
from .data import TaskData
from .inference import Model
from .tokens import OpenTokenCache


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


@dataclass(frozen=True)
class Duration:
    """How long a run is by default: `epochs`, or more where a small dataset would take fewer than `min_steps`."""

    epochs: int
    min_steps: int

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


@dataclass(frozen=True, kw_only=True)
class TaskResults:
    """What a task adds to a run's results and to its report."""

    values: Mapping[str, Any] = field(default_factory=dict)
    report: Report = field(default_factory=lambda: Report({}, []))


class TaskTraining:
    """One object serves one model's training. Most tasks override `choose_recipe` alone.

    The hooks are called in the order in which they stand here.
    """

    supports_folds: ClassVar[bool] = False

    def __init__(self, data_class: type[TaskData], request: RunRequest) -> None:
        self.data_class = data_class
        self.request = request

    @classmethod
    def needs_one_process(cls, task_options: Mapping[str, Any]) -> bool:
        """Whether a run with these options cannot be distributed."""
        return False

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

    def num_images_to_finalize(self, initial: InitialModel, splits: DatasetDict, recipe: Recipe) -> float:
        """How many forward passes of one image `finalize` takes. A time limit leaves room for them."""
        return 0

    def fit(self, take_steps: Callable[[], None], initial: InitialModel, splits: DatasetDict, recipe: Recipe) -> None:
        """Train `initial.model` in place. `take_steps` runs the `VisionTrainer`."""
        take_steps()

    def finalize(
        self,
        model: Model,
        initial: InitialModel,
        splits: DatasetDict,
        recipe: Recipe,
        fold_results: Sequence[TaskResults],
    ) -> TaskResults:
        """Complete the trained `model` in place, before it is scored and saved: calibration, thresholds and the like.

        `fold_results` are what this hook returned for each fold, if the run was cross-validated.
        """
        return TaskResults()

    def report_on_data(self, initial: InitialModel, splits: DatasetDict, recipe: Recipe) -> Report:
        """Findings about the training data, for the run's report. The folds of a cross-validation skip this."""
        return Report({}, [])


def _load_for_training(model_class: ModelClass, source: str, config_fields: Mapping[str, Any]) -> Model:
    # The warning that the head is untrained is pointless just before it is trained.
    with suppress_logs(VisionPreTrainedModel.__module__, "^Untrained"):
        return load_weights(model_class, source, **config_fields)
