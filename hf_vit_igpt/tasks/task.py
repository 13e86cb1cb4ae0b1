"""What a task is: its facts, how a model learns it, and how a trained model is used."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, ClassVar, NamedTuple

from datasets import Dataset, DatasetDict
from torch import Tensor
from torch.utils.data import Sampler

from ..data.augmentation import Augmentation, Augmenter
from ..data.decoding import Decoded
from ..data.label_maps import LabelMap
from ..data.rows import Example, ImageRows, seeded
from ..hub.model_card import CardFacts, Usage
from ..metrics.base import LocalMetric
from ..models.base_config import VisionConfig
from ..models.base_model import VisionPreTrainedModel
from ..models.base_processor import VisionImageProcessor
from ..models.errors import InputError
from ..models.igpt_sampling import Progress
from ..plots.page import Report
from .results import Result, Samples

Model = VisionPreTrainedModel
Batch = dict[str, Any]

# A batch may keep what scoring needs under this key. The model never sees it.
REFERENCES = "references"
HIGHER, LOWER = True, False

# Training arguments that only some tasks can use.
FLIPS = ("horizontal_flip", "vertical_flip")
CROPS_AND_COLORS = ("min_crop_area", "color_jitter")
FINE_TUNING = ("layer_decay", "head_learning_rate", "freeze_backbone", "frozen_blocks")
TASK_ARGUMENTS = (
    *(*FLIPS, *CROPS_AND_COLORS, *FINE_TUNING, "random_shift", "randaugment_magnitude", "random_erasing"),
    *("mixup_alpha", "cutmix_alpha", "label_smoothing_factor", "class_weights", "patch_dropout", "lora_rank"),
    *("num_preview_images", "progressive_resizing"),
)


class Duration(NamedTuple):
    """How long a run is by default: `epochs`, or more where a small dataset would take too few steps."""

    epochs: int
    min_steps: int

    def num_epochs(self, steps_per_epoch: int) -> int:
        return max(self.epochs, math.ceil(self.min_steps / max(1, steps_per_epoch)))


@dataclass
class SampleRequest:
    num_images: int | None = None  # for each image to complete, or in all
    seed: int = 0
    batch_size: int = 64
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    label: str | None = None
    guidance_scale: float = 1.0
    animation: Any = None  # where it is wanted
    complete: Sequence[Any] = ()
    keep: float = 0.5
    mask: Any = None
    interpolate: int | None = None  # images in a row
    progress: Progress = field(default_factory=lambda: iter)

    def __post_init__(self) -> None:
        if self.mask is not None and not self.complete:
            raise InputError("mask marks a region of an image: name that image with complete")
        if min(self.batch_size, 1 if self.num_images is None else self.num_images) < 1:
            raise InputError("num_images and batch_size must be at least 1")


class TaskData:
    """From data to batches. It holds no weights, so it can be sent to DataLoader workers."""

    # Arguments of `load_images`.
    data_options: ClassVar[dict[str, Any]] = {"target": "images"}
    augmenter_class: ClassVar[type[Augmenter]] = Augmenter
    # Whether the data's classes may come in another order than the model's.
    renumbers_classes: ClassVar[bool] = True

    def __init__(
        self, config: VisionConfig, processor: VisionImageProcessor, augmentation: Augmentation | None = None
    ) -> None:
        self.config, self.processor = config, processor
        self.augmenter = self.augmenter_class(augmentation or Augmentation(), processor)

    @classmethod
    def config_for(
        cls, data: DatasetDict, label_map: LabelMap | None, overrides: dict[str, Any], start: VisionConfig | None
    ) -> dict[str, Any]:
        """The config fields that the data decides, such as its classes. `start` is a pretrained model's config."""
        return {}

    def check_label_map(self, label_map: LabelMap) -> None:
        """Refuse data whose own names for its masks' values contradict the model."""

    def defaults(self, pretrained: bool) -> tuple[Duration, dict[str, Any]]:
        """With the training arguments that suit the task."""
        raise NotImplementedError

    def batches_per_epoch(self, num_images: int, batch_size: int) -> int:
        return math.ceil(num_images / batch_size)

    def can_score(self, dataset: Dataset) -> bool:
        return True

    def rows(self, dataset: Dataset) -> ImageRows:
        """Check a dataset of standard columns against the model."""
        return ImageRows(dataset)

    def class_frequencies(self, rows: ImageRows) -> Tensor:
        """The fraction of the training data that each class has, for balanced class weights."""
        raise NotImplementedError

    def sampler(self, rows: ImageRows, seed: int, batch_size: int, num_processes: int) -> Sampler | None:
        """An order of `TrainingRow`s, where a shuffle will not do."""
        return None

    def step_inputs(self, step: int) -> Batch:
        """Arguments for the model that depend on the training step."""
        return {}

    def resize_and_crop(self, example: Example) -> Tensor:
        if not example.training:
            return self.config.resize_to_patches(self.processor.resize_and_crop(self.processor.read(example.image)))
        with seeded(example.seed):
            return self.config.resize_to_patches(self.augmenter(self.augmenter.read(example.image))[0])

    def collate_inputs(self, examples: Sequence[Example]) -> Batch:
        return self.processor.encode([self.resize_and_crop(example) for example in examples])

    def collate(self, examples: Sequence[Example]) -> Batch:
        raise NotImplementedError


class TaskInference:
    """From a model's outputs to rows for a metric, and to results. It writes no file."""

    def __init__(self, config: VisionConfig, processor: VisionImageProcessor) -> None:
        self.config, self.processor = config, processor

    def batch_size(self, wanted: int) -> int:
        """Images that keep their shape go one by one: padding would make a result depend on its batch."""
        if wanted < 1:
            raise InputError(f"batch_size={wanted} must be at least 1")
        return wanted if self.processor.output_size else 1

    def inputs(self, model: Model, images: Iterable[Decoded]) -> dict[str, Tensor]:
        frames = [self.config.resize_to_patches(self.processor.resize_and_crop(image.pixels)) for image in images]
        return {name: value.to(model.device) for name, value in self.processor.encode(frames).items()}

    def metric(self) -> LocalMetric:
        raise NotImplementedError

    def summarise(self, logits: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        """The metric's predictions and references, one small row per image. Several main outputs come as a tuple."""
        raise NotImplementedError

    def assess(self, model: Model, batch: Batch) -> tuple[Tensor, Tensor]:
        """Run the model, and summarise."""
        outputs = model(**{name: value for name, value in batch.items() if name not in (REFERENCES, "labels")})
        return self.summarise(itemgetter(*model.main_outputs)(outputs), batch)

    def report(self, rows: ImageRows, predictions: Tensor, references: Tensor) -> Report:
        """Tables and plots that explain a score."""
        raise NotImplementedError

    def prepare(self, model: Model, **options: Any) -> dict[str, Any]:
        """The user's options, checked and made ready for `predict`."""
        return options

    def predict(self, model: Model, images: Sequence[Decoded], **options: Any) -> Sequence[Result]:
        raise NotImplementedError

    def choices(self) -> dict[str, list[str]]:
        """The names that this model has for an option. Those of `label` are its classes."""
        return {}

    def explains(self, model: Model) -> bool:
        """Whether `explain` shows why the model gave a result."""
        return False

    def export_facts(self) -> dict[str, Any]:
        """What the `predict.py` of an export needs to know for this task."""
        return {"labels": self.choices().get("label")}

    def suffixes(self, **options: Any) -> dict[str, str]:
        """What the command saves for each image: the key for `Result._render`, and how the file's name ends."""
        return {}

    def generate(self, model: Model, request: SampleRequest) -> Samples:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Task:
    name: str
    model_classes: tuple[type[Model], ...]
    default_model: str
    # With the better direction, the main one first. A name that ends in / stands for one score per class.
    metrics: Mapping[str, bool]
    data: type[TaskData]
    inference: type[TaskInference]
    usage: Usage  # for the model card
    # The options that it accepts: of TASK_ARGUMENTS, of `predict`, of `sample`, and config fields for `evaluate`.
    training_options: tuple[str, ...]
    predict_options: tuple[str, ...] = ()
    sample_options: tuple[str, ...] = ()
    evaluate_options: tuple[str, ...] = ()
    page_tabs: tuple[str, ...] = ("predict",)  # of the demo page; or generate, complete and inpaint
    has_report: bool = False
    # Whether the model ends in a linear `classifier` of whole images. That can be fitted to features and calibrated,
    # and its accuracy is a fraction of the images, with an interval.
    is_classifier: bool = False
    # Whether results are in the image's own pixels, so that it must be decoded whole.
    predicts_places: bool = False
    takes_teacher: bool = False
    trains_in_fp16: bool = True  # on a GPU without bf16
    # What a run shows on its card: so many samples, or so many of its own images completed.
    num_card_samples: int = 0
    num_card_completions: int = 0
    remark: str | None = None  # printed with the scores

    @property
    def main_metric(self) -> str:
        return next(iter(self.metrics))

    def check_options(self, given: Iterable[str], accepted: Collection[str]) -> None:
        if refused := sorted(set(given) - set(accepted)):
            raise InputError(f"{refused[0]} does not apply to the {self.name} task")


def card_facts(task: Task | None, name: str, **facts: Any) -> CardFacts:
    return CardFacts(name, task.name, task.usage, task.remark, **facts) if task else CardFacts(name, **facts)
