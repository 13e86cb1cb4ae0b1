"""A classifier's options and defaults."""

from typing import Any

from datasets import Dataset, DatasetDict

from ...models.base_processor import VisionImageProcessor
from ...models.losses import MULTI_LABEL
from ...models.vit_classification import PatchViTForImageClassification
from ..base.features import SMALL_WIDTH
from ..base.inference import Model
from ..base.options import Option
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
    Option(
        name="refit_head",
        type=bool,
        help="after fine-tuning, fit the head again as a linear probe (for a new head and a small dataset)",
    ),
    Option(name="calibrate", type=bool, help="apply temperature scaling to the scores (unless lora_rank is set)"),
)

MAX_SMALL_DATASET = 5000  # training images
_FROZEN_FRACTION = 0.6  # of a ViT's blocks, on a small dataset
_MIN_SIDE_TO_CROP = 64  # pixels


def has_strong_features(model: Model, request: RunRequest) -> bool:
    """Whether the pretrained features can carry a linear probe. A narrow model has learned too little for that."""
    return request.is_pretrained and model.config.hidden_size > SMALL_WIDTH and model.classifier.bias is not None


def has_new_head(model: Model) -> bool:
    return "classifier.weight" in model.untrained_keys


def linear_probe_defaults() -> TaskDefaults:
    return TaskDefaults(None, {}, {"method": HEAD, "calibrate": True})


def fine_tuning_defaults(
    model: Model, processor: VisionImageProcessor, splits: DatasetDict, request: RunRequest, max_feature_images: float
) -> TaskDefaults:
    """These also serve a model that is trained from scratch."""
    duration = Duration(epochs=3, min_steps=40) if request.is_pretrained else Duration(epochs=30, min_steps=500)
    arguments = _optimizer_defaults(model, request) | _augmentation_defaults(processor, request)

    # The adapter that LoRA saves must equal the model, so nothing changes the head after the last step.
    uses_lora = bool(request.training_arguments.get("lora_rank"))
    train = splits["train"]
    is_small_dataset = isinstance(train, Dataset) and len(train) <= min(MAX_SMALL_DATASET, max_feature_images)
    # A trained head, or one that learned from a teacher, knows more than the labels could tell a new one.
    learns_from_labels_alone = has_new_head(model) and not request.has_teacher
    refits_head = (
        has_strong_features(model, request) and is_small_dataset and learns_from_labels_alone and not uses_lora
    )

    if refits_head and isinstance(model, PatchViTForImageClassification):
        # The lowest blocks would learn little from a small dataset, and their time buys more steps.
        duration = Duration(epochs=4, min_steps=80)
        arguments["frozen_blocks"] = int(model.config.num_hidden_layers * _FROZEN_FRACTION)
        arguments["per_device_train_batch_size"] = 8
    if request.training_arguments.get("freeze_backbone"):  # a refit would discard all that the steps learned
        refits_head = False
    return TaskDefaults(
        duration, arguments, {"method": FINETUNE, "refit_head": refits_head, "calibrate": not uses_lora}
    )


def _optimizer_defaults(model: Model, request: RunRequest) -> dict[str, Any]:
    defaults: dict[str, Any] = {
        "per_device_train_batch_size": 16 if request.is_pretrained else 32,
        "learning_rate": 1e-3,
        "weight_decay": 0.05,
        "label_smoothing_factor": 0.0 if model.config.problem_type == MULTI_LABEL else 0.1,
    }
    if request.is_pretrained and model.config.hidden_size > SMALL_WIDTH:
        defaults.update(learning_rate=5e-5, layer_decay=0.8, head_learning_rate=2e-3, auto_bf16=True)
    return defaults


def _augmentation_defaults(processor: VisionImageProcessor, request: RunRequest) -> dict[str, Any]:
    if processor.output_size is not None and min(processor.output_size) < _MIN_SIDE_TO_CROP:
        # Crops would blur such small images, and many of them are digits or letters, which must not be mirrored.
        return {"random_shift": min(processor.output_size) // 16}
    if request.is_pretrained:
        return {"min_crop_area": 0.7, "horizontal_flip": 0.5}
    defaults: dict[str, Any] = {
        "min_crop_area": 0.35,
        "horizontal_flip": 0.5,
        "random_erasing": 0.25,
        "mixup_alpha": 0.2,
        "auto_bf16": True,
    }
    if processor.num_channels in (1, 3):
        defaults["randaugment_magnitude"] = 9
    return defaults
