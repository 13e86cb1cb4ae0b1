"""`Task`: everything that the rest of the package knows of a task."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ...hub.model_card import CardFacts, Usage
from ...models.base_config import VisionConfig
from ...models.errors import UnusedOptionError
from .data import TaskData
from .inference import Model, TaskInference
from .options import Option
from .training import TaskTraining

# The direction in which a metric is better.
HIGHER = True
LOWER = False


@dataclass(frozen=True, kw_only=True)
class Task:
    name: str
    model_classes: tuple[type[Model], ...]
    # Whether a model of one of those classes is for this task, where its config decides between two tasks.
    serves: Callable[[VisionConfig], bool] | None = None
    default_model: str
    # Gives the default model for options of `train` that call for another, and None for any other options.
    other_default_model: Callable[[Mapping[str, Any]], str | None] | None = None
    # The main metric comes first. A name that ends in / stands for one score per class.
    metrics: Mapping[str, bool]
    # Gives the main metric for a model that has another than the first, and None for any other model.
    other_main_metric: Callable[[VisionConfig], str | None] | None = None
    data: type[TaskData]
    training: type[TaskTraining]
    inference: type[TaskInference]

    # Those of TASK_ARGUMENTS that the task can use.
    training_arguments: tuple[str, ...]
    # The task's own options, by the function that takes them. Those of `evaluate` are fields of the model's config.
    train_options: tuple[Option, ...] = ()
    predict_options: tuple[Option, ...] = ()
    sample_options: tuple[Option, ...] = ()
    evaluate_options: tuple[Option, ...] = ()

    takes_teacher: bool = False
    stock_teacher_class: Any = None  # the Auto class of transformers that loads a teacher of another architecture
    trains_in_fp16: bool = True  # on a GPU without bf16
    # Whether results are in the image's own pixels, so that a large image must be decoded at its full size.
    needs_full_resolution: bool = False

    prelabel_formats: tuple[str, ...] = ()  # of `predict --format`; they need `Result.to_prelabel`
    page_tabs: tuple[str, ...] = ("predict",)  # of the demo page; the others are generate, complete and inpaint
    report_files: tuple[str, ...] = ()  # what `TaskInference.report` may write
    data_report_files: tuple[str, ...] = ()  # what `TaskTraining.report_on_data` may write
    usage: Usage  # the example on the model card
    # What a run shows on its card: so many samples, or so many of its own images completed.
    num_card_samples: int = 0
    num_card_completions: int = 0
    remark: str | Callable[[VisionConfig], str] | None = None  # printed with the scores

    @property
    def main_metric(self) -> str:
        return next(iter(self.metrics))

    def main_metric_for(self, config: VisionConfig) -> str:
        other = self.other_main_metric(config) if self.other_main_metric else None
        return other or self.main_metric

    def default_model_for(self, options: Mapping[str, Any]) -> str:
        other = self.other_default_model(options) if self.other_default_model else None
        return other or self.default_model

    def remark_for(self, config: VisionConfig) -> str | None:
        return self.remark(config) if callable(self.remark) else self.remark

    def fits(self, model: Model) -> bool:
        return isinstance(model, self.model_classes) and (self.serves is None or self.serves(model.config))

    def check_options(self, given: Iterable[str], accepted: Collection[str]) -> None:
        refused = sorted(set(given) - set(accepted))
        if refused:
            raise UnusedOptionError(refused[0], f"does not apply to the {self.name} task")

    def check_values(self, given: Mapping[str, Any], declared: Collection[Option]) -> None:
        """Refuse an option that is not declared or would do nothing, and a value outside its range."""
        self.check_options(given, [option.name for option in declared])
        for option in declared:
            if option.name in given:
                option.check(given[option.name])
                option.check_has_effect(given)


def card_facts(task: Task | None, config: VisionConfig, name: str, **facts: Any) -> CardFacts:
    if task is None:
        return CardFacts(name, **facts)
    return CardFacts(name, task.name, task.usage, task.remark_for(config), **facts)
