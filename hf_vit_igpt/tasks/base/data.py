"""`TaskData`: how a task turns a dataset into batches."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

from datasets import Dataset, DatasetDict
from torch import Tensor
from torch.utils.data import Sampler

from ...data.augmentation import Augmentation, Augmenter
from ...data.label_maps import LabelMap
from ...data.rows import Example, ImageRows, seeded
from ...models.base_config import VisionConfig
from ...models.base_model import VisionPreTrainedModel
from ...models.base_processor import VisionImageProcessor
from .tokens import TokenSource, View

Batch = dict[str, Any]

# A batch may keep what scoring needs under this key. The model never sees it.
REFERENCES = "references"


class TaskData:
    """Checks a dataset against a model, and collates it. It holds no weights, so DataLoader workers can take a copy."""

    # Arguments of `load_images`.
    data_options: ClassVar[dict[str, Any]] = {"target": "images"}
    augmenter_class: ClassVar[type[Augmenter]] = Augmenter
    # Whether the data's classes may come in another order than the model's.
    renumbers_classes: ClassVar[bool] = True
    # The fields of `Augmentation` that `collate` can apply with cached tokens too. Any other turns the cache off.
    cached_augmentations: ClassVar[tuple[str, ...]] = ()
    # The trainer sets this while it trains, if the layers of `token_layers` are frozen. `collate` then reads from it.
    token_cache: TokenSource | None = None

    def __init__(
        self, config: VisionConfig, processor: VisionImageProcessor, augmentation: Augmentation | None = None
    ) -> None:
        self.config = config
        self.processor = processor
        self.augmenter = self.augmenter_class(augmentation or Augmentation(), processor)

    @classmethod
    def config_for(
        cls, data: DatasetDict, label_map: LabelMap | None, overrides: dict[str, Any], start: VisionConfig | None
    ) -> dict[str, Any]:
        """The config fields that the data decides, such as its classes. `start` is a pretrained model's config."""
        return {}

    def fallback_data_options(self) -> dict[str, Any]:
        """Arguments of `load_images` that the model implies. `evaluate` tries them on data that it cannot read."""
        return {}

    def check_label_map(self, label_map: LabelMap) -> None:
        """Refuse data whose own names for its masks' values contradict the model."""

    def batches_per_epoch(self, num_images: int, batch_size: int) -> int:
        return math.ceil(num_images / batch_size)

    def can_score(self, dataset: Dataset) -> bool:
        """Whether the dataset has the annotations that the task's metric needs."""
        return True

    def rows(self, dataset: Dataset) -> ImageRows:
        """Check a dataset of standard columns against the model, and wrap it for a DataLoader."""
        return ImageRows(dataset)

    def class_frequencies(self, rows: ImageRows) -> Tensor:
        """The fraction of the training data that each class has, for balanced class weights."""
        raise NotImplementedError

    def sampler(self, rows: ImageRows, seed: int, batch_size: int, num_processes: int) -> Sampler | None:
        """A sampler of `TrainingRow`s, for a task whose batches are not a plain shuffle."""
        return None

    def token_layers(self, model: VisionPreTrainedModel) -> tuple[int, ...]:
        """The layers of a ViT whose tokens `collate` can give the model, in place of the pixels that lead to them."""
        return ()

    def token_views(self, example: Example) -> Sequence[View]:
        """Every view of this image that `collate` may ask the token cache for."""
        return ()

    def step_inputs(self, step: int) -> Batch:
        """Arguments for the model that depend on the training step."""
        return {}

    def resize_and_crop(self, example: Example) -> Tensor:
        """The image at the model's size, (channels, height, width). A training image is also augmented."""
        if example.training:
            with seeded(example.seed):
                pixels, _ = self.augmenter(self.augmenter.read(example.image))
        else:
            pixels = self.processor.resize_and_crop(self.processor.read(example.image))
        return self.config.resize_to_patches(pixels)

    def collate_inputs(self, examples: Sequence[Example]) -> Batch:
        """The model's inputs, without labels."""
        return self.processor.encode([self.resize_and_crop(example) for example in examples])

    def collate(self, examples: Sequence[Example]) -> Batch:
        raise NotImplementedError
