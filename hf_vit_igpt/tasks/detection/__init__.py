"""The `detection` task: a class and a box for every object."""

from ...hub.model_card import pipeline_usage
from ...models.detr import QueryDETRForObjectDetection
from ...models.vit_detection import PatchViTForObjectDetection
from ..base.options import CROPS_AND_COLORS, FINE_TUNING, FLIPS, Option
from ..base.task import HIGHER, Task
from .data import DetectionData
from .inference import Detection, DetectionInference
from .report import REPORT_FILES
from .training import DetectionTraining

__all__ = ["DETECTION", "Detection"]

DETECTION = Task(
    name="detection",
    model_classes=(PatchViTForObjectDetection, QueryDETRForObjectDetection),
    default_model="facebook/dinov2-small",
    metrics=dict.fromkeys(("map", "map_50", "map_75", "mar_100", "precision", "recall", "ap/"), HIGHER),
    data=DetectionData,
    training=DetectionTraining,
    inference=DetectionInference,
    usage=pipeline_usage("object-detection", "print(pipe(image, threshold=pipe.image_processor.detection_threshold))"),
    training_arguments=(*FLIPS, *CROPS_AND_COLORS, *FINE_TUNING, "lora_rank"),
    trains_in_fp16=False,  # one overflow in DETR's costs would stop the matching
    train_options=(
        Option(
            name="image_scale",
            type=float,
            help="read images in tiles, at this multiple of their own size; by default their boxes decide",
            minimum=0.001,
            maximum=64,
        ),
    ),
    predict_options=(
        Option(
            name="threshold",
            type=float,
            help="the minimum score of a detected object; by default the one that was chosen on validation images",
            minimum=0,
            maximum=1,
            label="Minimum score",
        ),
        Option(
            name="draw",
            type=bool,
            help="draw the detected boxes on copies of the images",
            default=False,
            is_for_files=True,
        ),
    ),
    prelabel_formats=("coco", "yolo", "label-studio"),
    report_files=REPORT_FILES,
    needs_full_resolution=True,
)
