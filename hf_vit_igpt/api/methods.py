"""How a classifier learns: a head on frozen features, or fine-tuning, which starts from that head if time is short."""

import math
import time
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset, DatasetDict

from ..data.objects import upright_size
from ..data.rows import fetched
from ..data.summary import shuffled_images
from ..models.base_processor import VisionImageProcessor
from ..models.errors import InputError
from ..models.vit_classification import PatchViTForImageClassification
from ..outputs.ownership import TRAINED_ON_NAME
from ..tasks.classification import SMALL_WIDTH
from ..tasks.task import Model, Task
from ..training.processes import num_launched
from .study import Study, seconds_per_image

AUTO, HEAD, FINETUNE = METHODS = "auto", "head", "finetune"
MOST_STUDIED = 5000  # images whose features are worth a pass before fine-tuning
QUICK_SCALE = 0.75  # of the side; about half the work

# A run that gives one of these has a recipe of its own, and trains just as that says.
_OWN_RECIPE = (
    *("max_steps", "num_train_epochs", "learning_rate", "lr_scheduler_type", "warmup_steps"),
    *("lora_rank", "freeze_backbone"),
)
_HURRIED = {"per_device_train_batch_size": 8, "head_learning_rate": 1e-3}
_LEARNING_RATE, _USUAL_ERROR = 5e-5, 0.25
_SMALLEST_TRAINED = 112  # pixels
_MOST_CROPPED = 1.25  # the usual aspect ratio past which a centre crop loses too much of the image
_LEAST_RESIZED = 192  # pixels; smaller images are not trained on at a smaller size
# Under a time limit: the part of it that features and scores may take, and the least that fine-tuning is worth.
_FIXED_COSTS = {HEAD: 0.8, FINETUNE: 0.5}
_LEAST_IMAGES_TUNED = 200


def method_for(asked: str | None, task: Task, options: dict[str, Any], checkpoint: Path | None) -> str | None:
    """None for plain training, with no other framing and no calibration."""
    if asked not in (None, *METHODS):
        raise InputError(f"method={asked!r} must be one of {', '.join(METHODS)}")
    if not task.is_classifier and asked == HEAD:
        raise InputError(f"method={asked} does not apply to the {task.name} task; use freeze_backbone")
    if asked == HEAD and (refused := [name for name in (*_OWN_RECIPE, "streaming") if options.get(name)]):
        raise InputError(f"{refused[0]} does not apply to method=head, which takes no steps")
    is_old = checkpoint is not None and not (checkpoint / TRAINED_ON_NAME).exists()
    is_plain = is_old or (asked in (None, AUTO) and any(options.get(name) is not None for name in _OWN_RECIPE))
    return None if is_plain or not task.is_classifier or options.get("lora_rank") else asked or AUTO


def has_strong_features(model: Model, task: Task) -> bool:
    """Of a pretrained model. A narrow one has learned too little for its features to judge images by."""
    return task.is_classifier and model.config.hidden_size > SMALL_WIDTH and model.classifier.bias is not None


def can_resize(model: Model, processor: VisionImageProcessor) -> bool:
    return isinstance(model, PatchViTForImageClassification) and min(processor.output_size or (0,)) >= _LEAST_RESIZED


def hurried_defaults(model: Model, processor: VisionImageProcessor, study: Study | None) -> dict[str, Any]:
    """For a short time limit: more and smaller steps. The worse the head does, the further the features move."""
    side = min(processor.output_size or (0,))
    if not isinstance(model, PatchViTForImageClassification) or side < _SMALLEST_TRAINED:
        return {}
    error = study.head_error if study else None
    learning_rate = _LEARNING_RATE * (1 if error is None else float(np.clip(error / _USUAL_ERROR, 0.6, 1.6)))
    first = max(0.5, _SMALLEST_TRAINED / side)
    return _HURRIED | {"progressive_resizing": round(first, 3), "learning_rate": round(learning_rate, 6)}


def framed_for(images: Dataset, processor: Any) -> Any:
    """Oblong images are squashed whole, as what tells them apart may lie at an end."""
    sample = (fetched(image) for image in islice(shuffled_images(images), 100))
    sizes = [size for image in sample if isinstance(image, dict) and (size := upright_size(image))]
    if sizes and processor.do_center_crop and np.median([max(size) / min(size) for size in sizes]) > _MOST_CROPPED:
        return processor.replace(size=processor.crop_size, do_resize=True)
    return processor


def scaled(processor: Any, scale: float, patch: int) -> Any:
    """The same framing, in fewer pixels."""
    height, width = (max(1, round(side * scale / patch)) * patch for side in processor.output_size)
    if not processor.do_center_crop:
        return processor.replace(size=(height, width))
    size = {name: round(side * height / processor.output_size[0]) for name, side in processor.size.items()}
    return processor.replace(size=size, crop_size=(height, width))


class Approach:
    """The choices that a classifier's method makes before training. A time limit can shrink the images."""

    def __init__(self, method: str | None, deadline: float | None) -> None:
        self.method, self.deadline = method, deadline
        self.cost: float | None = None  # seconds for an image, under a time limit
        self.is_full_size, self.num_scored = True, 0

    @property
    def seconds_left(self) -> float:
        return math.inf if self.deadline is None else self.deadline - time.monotonic()

    def frame(self, model: Model, processor: Any, splits: DatasetDict, is_sized: bool) -> VisionImageProcessor:
        """The processor for a new head. The model is brought to its size."""
        num_given = len(splits["train"])
        self.num_scored = sum(map(len, splits.values())) - num_given + num_given // 10 * ("validation" not in splits)
        if self.deadline is not None and num_launched() == 1 and can_resize(model, processor):
            self.cost = seconds_per_image(model, processor)
        if not (self.method and model.untrained_keys and can_resize(model, processor)) or is_sized:
            return processor
        processor = framed_for(splits["train"], processor)
        scale = QUICK_SCALE if self.method == HEAD and model.device.type == "cpu" else 1.0
        if self.cost is not None:
            whole = self.cost * (min(num_given, MOST_STUDIED) / 2 + self.num_scored)
            room = self.seconds_left * _FIXED_COSTS[HEAD if self.method == HEAD else FINETUNE]
            scale = next((each for each in (scale, QUICK_SCALE, 0.625) if whole * each**2 < room), 0.5)
            self.cost *= scale**2
        processor = scaled(processor, scale, model.config.patch_size) if scale < 1 else processor
        model.base_model.embeddings.set_image_size(list(processor.output_size))
        self.is_full_size = scale == 1
        return processor

    def resume(self, processor: Any, saved: Any) -> VisionImageProcessor:
        """The checkpoint's own processor, whose size tells what its run chose."""
        self.is_full_size = self.deadline is None or saved.output_size == processor.output_size
        return saved

    def study(self, model: Model, processor: Any, task: Task, images: Dataset, workers: int) -> Study | None:
        if self.method is None and len(images) > MOST_STUDIED:
            return None
        if self.method != HEAD and self.is_full_size and can_resize(model, processor):
            processor = scaled(processor, QUICK_SCALE, model.config.patch_size)
        most = len(images) if self.method == HEAD else MOST_STUDIED
        if self.cost is not None:
            most = min(most, max(_LEAST_IMAGES_TUNED, int(0.7 * (self.seconds_left / self.cost - self.num_scored))))
        return Study.of(model, task.learning(model.config, processor), images, most, workers)

    def settle(self, num_scored: int, has_features: bool) -> None:
        """`auto` fine-tunes, unless the time left is too short for that to beat the head."""
        if self.method == AUTO:
            is_short = self.seconds_left < (self.cost or 0) * (num_scored + 2 * _LEAST_IMAGES_TUNED)
            self.method = HEAD if is_short and has_features and not self.is_full_size else FINETUNE
