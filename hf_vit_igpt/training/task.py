"""The interface between a task and everything that runs it: the trainer, evaluation and prediction."""

from collections.abc import Iterable, Sequence
from dataclasses import fields
from operator import itemgetter
from pathlib import Path
from typing import Any, ClassVar

from datasets import Dataset, DatasetDict
from PIL import Image
from torch import Tensor
from torch.utils.data import Sampler
from transformers import TrainerCallback

from ..data.augmentation import Augmentation, Augmenter
from ..data.rows import Example, ImageRows, seeded
from ..metrics.base import LocalMetric
from ..models.auto import FAMILIES, Family
from .arguments import VisionTrainingArguments

# A batch may keep what scoring needs under this key. The model never sees it.
REFERENCES = "references"

TASKS: dict[str, type["Task"]] = {}


class Task:
    """A subclass with a `name` is registered by being defined, and serves every model of its `auto_class`.

    Where transformers has no Auto class for a task, the task borrows one and names the `family` that it serves.

    It holds a config and a processor but no weights, so it can be sent to DataLoader workers.
    """

    name: ClassVar[str]
    auto_class: ClassVar[type]
    family: ClassVar[str | None] = None
    main_metric: ClassVar[str]
    # For the model card: the Hub's name for the task, and an example in which SOURCE sets `name` and `revision`.
    hub_task: ClassVar[str]
    usage: ClassVar[str]
    # Arguments that mean nothing for this task. Setting one is an error, not a silent no-op.
    unsupported: ClassVar[tuple[str, ...]] = ()
    # What the metric gives beside `main_metric`; a name that ends in / stands for one score per class.
    other_metrics: ClassVar[tuple[str, ...]] = ()
    # Whether the data's classes may come in another order than the model's.
    renumbers_classes: ClassVar[bool] = True
    # Whether `predict` answers in the picture's own pixels, so that it must be decoded whole.
    predicts_places: ClassVar[bool] = False
    # Keyword arguments that `predict` takes.
    predict_options: ClassVar[tuple[str, ...]] = ()
    # Those that `sample` takes, beside the number of images, the seed, the temperature and the batch size.
    draw_options: ClassVar[tuple[str, ...]] = ()
    # Config fields that `evaluate` may override.
    scoring_fields: ClassVar[tuple[str, ...]] = ()
    # Arguments of `load_images`.
    data_options: ClassVar[dict[str, Any]] = {"boxes": False}
    augmenter_class: ClassVar[type[Augmenter]] = Augmenter
    # Printed with the scores.
    remark: ClassVar[str | None] = None

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            TASKS[cls.name] = cls

    def __init__(self, config: Any, processor: Any) -> None:
        self.config, self.processor = config, processor
        self.augmenter = self.augmenter_class(Augmentation(), processor)

    @classmethod
    def check_options(cls, given: Iterable[str], known: Iterable[str]) -> None:
        if unknown := sorted(set(given) - set(known)):
            raise ValueError(f"{unknown[0]} does not apply to the {cls.name} task")

    # Starting a run

    @classmethod
    def config_for(cls, data: DatasetDict, source: Any, overrides: dict[str, Any]) -> dict[str, Any]:
        """The config fields that the data decides, such as its classes. Raises if the data does not fit the task."""
        return {}

    def check_source(self, source: Any) -> None:
        """Refuse data whose files beside the images contradict the model."""

    def default_arguments(self, pretrained: bool, num_images: int) -> dict[str, Any]:
        raise NotImplementedError

    def configure(self, args: VisionTrainingArguments) -> None:
        defaults = {field.name: field.default for field in fields(args)}
        for name in self.unsupported:
            if getattr(args, name) != defaults[name]:
                raise ValueError(f"{name} does not apply to the {self.name} task")
        settings = Augmentation(**{field.name: getattr(args, field.name) for field in fields(Augmentation)})
        self.augmenter = self.augmenter_class(settings, self.processor)

    def class_frequencies(self, rows: ImageRows) -> Tensor:
        """The share of the training data that each class has, for balanced class weights."""
        raise NotImplementedError

    def callbacks(self, args: VisionTrainingArguments) -> list[TrainerCallback]:
        return []

    # Batches

    def can_score(self, dataset: Dataset) -> bool:
        return True

    def rows(self, dataset: Dataset) -> ImageRows:
        """Check a data set of standard columns against the model."""
        return ImageRows(dataset)

    def frame(self, example: Example) -> Tensor:
        pixels = self.processor.read(example.image)
        if not example.training:
            return self.processor.frame(pixels)
        with seeded(example.seed):
            return self.augmenter(pixels)[0]

    def sampler(self, rows: ImageRows, seed: int, batch_size: int, num_processes: int) -> Sampler | None:
        """An order of `Draw`s for training, where a shuffle will not do."""
        return None

    def step_inputs(self, step: int) -> dict[str, Any]:
        """Arguments for the model that depend on the training step."""
        return {}

    def collate(self, examples: Sequence[Example]) -> dict[str, Any]:
        raise NotImplementedError

    def collate_inputs(self, examples: Sequence[Example]) -> dict[str, Any]:
        return self.processor.encode([self.frame(example) for example in examples])

    # Scores

    def metric(self) -> LocalMetric:
        raise NotImplementedError

    def scoring_batch_size(self, wanted: int) -> int:
        return wanted

    def summarise(self, logits: Any, batch: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """The metric's predictions and references, one small row per image. Several main outputs come as a tuple."""
        raise NotImplementedError

    def assess(self, model: Any, batch: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """Run the model and summarise. Trainer calls this only for a batch without labels, which has no loss."""
        outputs = model(**{name: value for name, value in batch.items() if name not in (REFERENCES, "labels")})
        return self.summarise(itemgetter(*model.main_outputs)(outputs), batch)

    def write_report(self, folder: Path, rows: ImageRows, predictions: Tensor, references: Tensor) -> None:
        """Tables and pictures that explain a score, from all that `summarise` returned."""
        raise NotImplementedError

    @classmethod
    def has_report(cls) -> bool:
        return cls.write_report is not Task.write_report

    def illustrate(self, model: Any, folder: Path) -> None:
        """Pictures for the model card that need no data."""

    # Use

    def predict(self, model: Any, pictures: Sequence[Tensor], outputs: Sequence[Path]) -> list[dict[str, Any]]:
        """A JSON record per picture. A task that writes files starts their names with `outputs`."""
        raise NotImplementedError

    def inputs(self, model: Any, pictures: Sequence[Tensor]) -> dict[str, Tensor]:
        encoded = self.processor.encode([self.processor.frame(picture) for picture in pictures])
        return {name: value.to(model.device) for name, value in encoded.items()}

    def draw(self, model: Any, request: Any) -> Image.Image:
        """A sheet of generated pictures."""
        raise ValueError(f"a {self.name} model does not generate images")


def tasks_for(family: Family) -> list[type[Task]]:
    own = [task for task in TASKS.values() if task.family == family.name]
    return own or [task for task in TASKS.values() if task.family is None and task.auto_class in family.models]


def task_of(model_class: type) -> type[Task] | None:
    for family in FAMILIES:
        for task in tasks_for(family):
            if issubclass(model_class, family.models[task.auto_class]):
                return task
    return None
