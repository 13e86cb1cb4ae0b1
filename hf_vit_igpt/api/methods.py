"""How a classifier learns: a head on frozen features, or fine-tuning. A time limit can shrink the images."""

import math
import time
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset, DatasetDict

from ..data.objects import upright_size
from ..data.rows import download_if_remote
from ..data.summary import shuffled_images
from ..models.base_processor import VisionImageProcessor
from ..models.errors import InputError
from ..models.vit_classification import PatchViTForImageClassification
from ..outputs.ownership import is_format_1
from ..tasks.classification import SMALL_WIDTH
from ..tasks.task import Duration, Model, Task
from ..training.processes import num_processes_launched
from .study import Study, seconds_per_image

AUTO, HEAD, FINETUNE = METHODS = "auto", "head", "finetune"
MAX_STUDIED = 5000  # images whose features are worth a pass before fine-tuning
QUICK_SCALE = 0.75  # of the side; about half the work

# A run that gives one of these has a recipe of its own, and trains just as that says.
_OWN_RECIPE = (
    *("max_steps", "num_train_epochs", "learning_rate", "lr_scheduler_type", "warmup_steps"),
    *("lora_rank", "freeze_backbone", "frozen_blocks"),
)
CHOSEN_ONCE = ("frozen_blocks", "per_device_train_batch_size", "num_train_epochs")  # and kept by a resumed run
_FROZEN_FRACTION, _EPOCHS, _MIN_STEPS = 0.6, 4, 80
_SMALLER_SCALES = [QUICK_SCALE, 0.625, 0.5]
_MAX_CROPPED = 1.25  # the usual aspect ratio past which a centre crop loses too much of the image
_MIN_RESIZED = 192  # pixels; smaller images are not trained on at a smaller size
# Under a time limit: the part of it that features and scores may take, and the least that fine-tuning is worth.
_FIXED_COSTS = {HEAD: 0.8, FINETUNE: 0.55}
_MIN_IMAGES_TUNED = 200


def has_own_recipe(options: dict[str, Any]) -> bool:
    return any(options.get(name) is not None for name in _OWN_RECIPE)


def method_for(asked: str | None, task: Task, options: dict[str, Any], checkpoint: Path | None) -> str | None:
    """None for plain training, with no other framing and no calibration."""
    if asked not in (None, *METHODS):
        raise InputError(f"method={asked!r} must be one of {', '.join(METHODS)}")
    if not task.is_classifier and asked == HEAD:
        raise InputError(f"method={asked} does not apply to the {task.name} task; use freeze_backbone")
    if asked == HEAD and (refused := [name for name in (*_OWN_RECIPE, "streaming") if options.get(name)]):
        raise InputError(f"{refused[0]} does not apply to method=head, which takes no steps")
    is_plain = is_format_1(checkpoint) or (asked in (None, AUTO) and has_own_recipe(options))
    return None if is_plain or not task.is_classifier or options.get("lora_rank") else asked or AUTO


def has_strong_features(model: Model, task: Task) -> bool:
    """Of a pretrained model. A narrow one has learned too little for its features to judge images by."""
    return task.is_classifier and model.config.hidden_size > SMALL_WIDTH and model.classifier.bias is not None


def can_resize(model: Model, processor: VisionImageProcessor) -> bool:
    return isinstance(model, PatchViTForImageClassification) and min(processor.output_size or (0,)) >= _MIN_RESIZED


def framed_for(images: Dataset, processor: Any) -> Any:
    """Oblong images are squashed whole, as what tells them apart may lie at an end."""
    sample = (download_if_remote(image) for image in islice(shuffled_images(images), 100))
    sizes = [size for image in sample if isinstance(image, dict) and (size := upright_size(image))]
    if sizes and processor.do_center_crop and np.median([max(size) / min(size) for size in sizes]) > _MAX_CROPPED:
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
    """The choices that a classifier's method makes before training."""

    def __init__(self, method: str | None, deadline: float | None) -> None:
        self.method, self.deadline = FINETUNE if method == AUTO else method, deadline
        self.may_choose, self.is_full_size = method == AUTO, True
        self.num_affordable = math.inf  # images whose features there is time for

    @property
    def seconds_left(self) -> float:
        return math.inf if self.deadline is None else self.deadline - time.monotonic()

    def resize_and_crop(
        self, model: Model, processor: Any, splits: DatasetDict, is_sized: bool
    ) -> VisionImageProcessor:
        """The processor for a new head. The model is brought to its size."""
        is_free = self.method and model.untrained_keys and can_resize(model, processor) and not is_sized
        processor = framed_for(splits["train"], processor) if is_free else processor
        scales = [QUICK_SCALE if is_free and self.method == HEAD and model.device.type == "cpu" else 1.0]
        scale = scales[0]
        if self.deadline is not None and num_processes_launched() == 1 and can_resize(model, processor):
            scale = self._budget(seconds_per_image(model, processor), splits, scales + _SMALLER_SCALES * bool(is_free))
        if scale < 1:
            processor, self.is_full_size = scaled(processor, scale, model.config.patch_size), False
        if is_free:
            model.base_model.embeddings.set_image_size(list(processor.output_size))
        return processor

    def _budget(self, seconds_each: float, splits: DatasetDict, scales: list[float]) -> float:
        """The largest scale that leaves time to learn. `auto` fits a head alone if even the smallest leaves none."""
        num_given, passes = len(splits["train"]), self.seconds_left / seconds_each  # of one image, at full size
        num_scored = sum(map(len, splits.values())) - num_given + num_given // 10 * ("validation" not in splits)
        num_fixed = num_scored + min(num_given, MAX_STUDIED) * (0.5 if self.method == HEAD else 0.75)
        room = passes * _FIXED_COSTS[HEAD if self.method == HEAD else FINETUNE]
        scale = next((each for each in scales if num_fixed * each**2 < room), scales[-1])
        if self.may_choose and scale < 1 and passes / scale**2 < num_fixed + 2 * _MIN_IMAGES_TUNED:
            self.method = HEAD
        spare = passes / scale**2 - num_scored
        self.num_affordable = max(_MIN_IMAGES_TUNED, spare * (0.7 if self.method == HEAD else 0.5))
        return scale

    def resume(self, processor: Any, saved: Any) -> VisionImageProcessor:
        """The checkpoint's own processor, whose size tells what its run chose."""
        self.is_full_size = self.deadline is None or saved.output_size == processor.output_size
        return saved

    def study(self, model: Model, processor: Any, task: Task, images: Dataset, workers: int | None) -> Study | None:
        if self.method is None and len(images) > MAX_STUDIED:
            return None
        if self.method != HEAD and self.is_full_size and can_resize(model, processor):
            processor = scaled(processor, QUICK_SCALE, model.config.patch_size)
        most = min(self.num_affordable, len(images) if self.method == HEAD else MAX_STUDIED)
        return Study.of(model, task.data(model.config, processor), images, int(most), workers)

    def recipe(self, model: Model, duration: Duration, suited: dict[str, Any]) -> tuple[Duration, dict[str, Any]]:
        """For a small dataset. The lowest blocks would learn little from it, and their time buys more steps."""
        if not isinstance(model, PatchViTForImageClassification):
            return duration, suited
        frozen = int(model.config.num_hidden_layers * _FROZEN_FRACTION)
        return Duration(_EPOCHS, _MIN_STEPS), suited | {"frozen_blocks": frozen, "per_device_train_batch_size": 8}
