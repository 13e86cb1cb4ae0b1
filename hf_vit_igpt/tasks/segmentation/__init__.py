"""The `segmentation` task: a class for every pixel."""

from ...hub.model_card import pipeline_usage
from ...metrics.segmentation import find_background
from ...models.base_config import VisionConfig
from ...models.vit_segmentation import PatchViTForSemanticSegmentation
from ..base.options import CROPS_AND_COLORS, FINE_TUNING, FLIPS, Option
from ..base.task import HIGHER, Task
from .data import SegmentationData
from .inference import Segmentation, SegmentationInference
from .report import REPORT_FILES
from .training import SegmentationTraining

__all__ = ["SEGMENTATION", "Segmentation"]

_IMAGE_SCALE = Option(
    name="image_scale",
    type=float,
    help="the model sees images at this multiple of their own resolution (1, if that fits the budget)",
    minimum=0.001,
    maximum=64,
)
_MAX_PATCHES = Option(name="max_patches", type=int, help="a larger image is shrunk to this many patches", minimum=1)


def _metric_without_background(config: VisionConfig) -> str | None:
    """A background's IoU is nearly always high, and would hide a poor one of the classes that matter."""
    return None if find_background(config.class_names) is None else "foreground_iou"


SEGMENTATION = Task(
    name="segmentation",
    model_classes=(PatchViTForSemanticSegmentation,),
    default_model="facebook/dinov2-small",
    metrics=dict.fromkeys(
        ("mean_iou", "mean_dice", "foreground_iou", "foreground_dice", "pixel_accuracy", "iou/", "dice/"), HIGHER
    ),
    other_main_metric=_metric_without_background,
    data=SegmentationData,
    training=SegmentationTraining,
    inference=SegmentationInference,
    usage=pipeline_usage(
        "image-segmentation", 'for part in pipe(image):\n    print(part["label"], part["mask"].getbbox())'
    ),
    # RandAugment would warp the image alone, and mixing would leave pixels without one true class.
    training_arguments=(
        *(*FLIPS, *CROPS_AND_COLORS, *FINE_TUNING, "random_shift", "random_erasing"),
        *("label_smoothing_factor", "class_weights", "lora_rank"),
    ),
    train_options=(_IMAGE_SCALE, _MAX_PATCHES),
    predict_options=(_MAX_PATCHES,),
    needs_full_resolution=True,
    takes_teacher=True,
    report_files=REPORT_FILES,
    prelabel_formats=("coco", "yolo", "label-studio"),
)
