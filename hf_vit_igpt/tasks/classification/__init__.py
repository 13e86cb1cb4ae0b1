"""The `classification` task: one label for each image, or several."""

from transformers import AutoModelForImageClassification

from ...hub.model_card import pipeline_usage
from ...models.cvt import StagedCvTForImageClassification
from ...models.igpt_heads import IGPTForImageClassification
from ...models.losses import MULTI_LABEL
from ...models.tnt import TNTForImageClassification
from ...models.vit_classification import PatchViTForImageClassification
from ..base.options import Option
from ..base.task import HIGHER, LOWER, Task
from ..image_level.recipe import TRAIN_OPTIONS, TRAINING_ARGUMENTS
from .data import ClassificationData
from .inference import Classification, ClassificationInference
from .label_errors import LABEL_ISSUE_FILES
from .report import REPORT_FILES
from .training import CALIBRATE, ClassificationTraining

__all__ = ["CLASSIFICATION", "Classification"]

CLASSIFICATION = Task(
    name="classification",
    model_classes=(
        PatchViTForImageClassification,
        IGPTForImageClassification,
        StagedCvTForImageClassification,
        TNTForImageClassification,
    ),
    serves=lambda config: not config.is_regression,
    default_model="facebook/dinov2-small",
    metrics={
        "accuracy": HIGHER,
        "macro_f1": HIGHER,
        "balanced_accuracy": HIGHER,
        "top5_accuracy": HIGHER,
        "micro_f1": HIGHER,
        "map": HIGHER,
        "log_loss": LOWER,
        "calibration_error": LOWER,
    },
    other_main_metric=lambda config: "map" if config.problem_type == MULTI_LABEL else None,
    data=ClassificationData,
    training=ClassificationTraining,
    inference=ClassificationInference,
    training_arguments=(
        *TRAINING_ARGUMENTS,
        "randaugment_magnitude",
        "random_erasing",
        "mixup_alpha",
        "cutmix_alpha",
        "label_smoothing_factor",
        "class_weights",
        "progressive_resizing",
    ),
    train_options=(*TRAIN_OPTIONS, CALIBRATE),
    predict_options=(Option(name="top_k", type=int, help="how many classes to give", default=5, minimum=1),),
    takes_teacher=True,
    stock_teacher_class=AutoModelForImageClassification,
    prelabel_formats=("folders", "yolo", "label-studio"),
    report_files=REPORT_FILES,
    data_report_files=LABEL_ISSUE_FILES,
    usage=pipeline_usage("image-classification", "print(pipe(image))"),
)
