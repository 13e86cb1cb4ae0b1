"""The options and the defaults of the tasks with one prediction for each image."""

import math
from typing import Any

from datasets import DatasetDict

from ...models.base_processor import VisionImageProcessor
from ...models.salient_tokens import count_lower_blocks
from ...models.vit_classification import PatchViTForImageClassification
from ..base.features import SMALL_WIDTH
from ..base.inference import Model
from ..base.options import CROPS_AND_COLORS, FINE_TUNING, FLIPS, Option
from ..base.training import Duration, RunRequest, TaskDefaults

AUTO = "auto"
HEAD = "head"  # a linear probe on the frozen backbone
FINETUNE = "finetune"

TRAIN_OPTIONS = (
    Option(
        name="method",
        type=str,
        choices=(AUTO, HEAD, FINETUNE),
        default=AUTO,
        help="fine-tune a pretrained model, or fit a linear head alone, which is quickest",
    ),
    Option(name="refit_head", type=bool, help="after fine-tuning, fit the head again as a linear probe"),
    Option(name="average_folds", type=bool, help="start the last run from the mean of the folds' weights"),
)
TRAINING_ARGUMENTS = (
    *FLIPS,
    *CROPS_AND_COLORS,
    *FINE_TUNING,
    "random_shift",
    "patch_dropout",
    "token_fraction",
    "lora_rank",
)

NUM_FOLDS = 3
_TOKEN_FRACTION = 0.25
_MIN_TOKENS = 64
_MIN_BATCH_SIZE = 8
_MAX_BATCH_SIZE = 64
_MIN_SIDE_TO_AUGMENT = 64  # pixels


def has_strong_features(model: Model, request: RunRequest) -> bool:
    """Whether the pretrained features can carry a linear probe. A narrow model has learned too little for that."""
    return request.is_pretrained and model.config.hidden_size > SMALL_WIDTH and model.classifier.bias is not None


def step_defaults(
    model: Model, processor: VisionImageProcessor, splits: DatasetDict, request: RunRequest
) -> TaskDefaults:
    """No default crops or mirrors an image, since either may remove what tells its label."""
    if not request.is_pretrained:
        return _from_scratch_defaults(processor)
    # A LoRA model must equal its adapter, a teacher knows more than the labels, and a stream cannot be read twice.
    uses_lora = bool(request.training_arguments.get("lora_rank"))
    can_refit_head = not (uses_lora or request.has_teacher or request.is_streaming)
    if can_refit_head and has_strong_features(model, request):
        return _upper_blocks_defaults(model, splits, request)
    return _all_blocks_defaults(model)


def _upper_blocks_defaults(model: Model, splits: DatasetDict, request: RunRequest) -> TaskDefaults:
    """A short schedule for the upper blocks, which leaves the head short of its best, so that is fitted again."""
    # The batch grows with the square root of the number of images: 8 up to 512 of them, and 64 from 32,768.
    batch_size = round(math.sqrt(len(splits["train"]) / _MIN_BATCH_SIZE))
    arguments: dict[str, Any] = {
        "per_device_train_batch_size": min(max(batch_size, _MIN_BATCH_SIZE), _MAX_BATCH_SIZE),
        "learning_rate": 7e-5,
        "layer_decay": 0.9,
        "head_learning_rate": 1e-3,
        "weight_decay": 0.05,
        "warmup_steps": 0.15,
        "auto_bf16": True,
    }
    trains_blocks = not request.training_arguments.get("freeze_backbone")
    if isinstance(model, PatchViTForImageClassification):
        arguments["frozen_blocks"] = count_lower_blocks(model.config.num_hidden_layers)
        if trains_blocks:
            num_patches = model.config.count_patches()
            arguments["token_fraction"] = round(min(max(_TOKEN_FRACTION, _MIN_TOKENS / num_patches), 1.0), 3)

    # With a frozen backbone, a refit would discard what the steps learned.
    options = {"method": FINETUNE, "refit_head": trains_blocks}
    has_folds = request.folds is not None and "validation" not in splits
    if has_folds:
        options["average_folds"] = True
    # The folds' mean has had some training already.
    epochs = 3 if has_folds else 4
    return TaskDefaults(Duration(epochs, min_steps=35 * epochs, fills_time_limit=False), arguments, options)


def _all_blocks_defaults(model: Model) -> TaskDefaults:
    arguments: dict[str, Any] = {"per_device_train_batch_size": 16, "learning_rate": 1e-3, "weight_decay": 0.05}
    if model.config.hidden_size > SMALL_WIDTH:
        arguments.update(learning_rate=5e-5, layer_decay=0.8, head_learning_rate=2e-3, auto_bf16=True)
    return TaskDefaults(Duration(epochs=3, min_steps=40), arguments, {"method": FINETUNE, "refit_head": False})


def _from_scratch_defaults(processor: VisionImageProcessor) -> TaskDefaults:
    arguments: dict[str, Any] = {"per_device_train_batch_size": 32, "learning_rate": 1e-3, "weight_decay": 0.05}
    if processor.output_size is not None:
        arguments["random_shift"] = min(processor.output_size) // 16
    if is_large_enough_to_augment(processor):
        arguments["auto_bf16"] = True
    return TaskDefaults(Duration(epochs=30, min_steps=500), arguments, {"method": FINETUNE, "refit_head": False})


def is_large_enough_to_augment(processor: VisionImageProcessor) -> bool:
    return processor.output_size is None or min(processor.output_size) >= _MIN_SIDE_TO_AUGMENT
