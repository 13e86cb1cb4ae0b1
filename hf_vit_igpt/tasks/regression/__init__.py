"""The `regression` task: one number for each image, or several."""

from ...hub.model_card import pipeline_usage
from ...models.base_config import VisionConfig
from ..base.task import HIGHER, LOWER, Task
from ..classification import CLASSIFICATION
from ..image_level.recipe import TRAIN_OPTIONS, TRAINING_ARGUMENTS
from .data import RegressionData
from .inference import Regression, RegressionInference
from .report import REPORT_FILES
from .training import RegressionTraining

__all__ = ["REGRESSION", "Regression"]

_EXAMPLE = """for target in pipe(image, top_k=pipe.model.config.num_labels):
    print(target["label"], target["score"])  # the pipeline calls the predicted number a score"""


def _main_metric_of_several_targets(config: VisionConfig) -> str | None:
    """A mean of errors in different units would follow the target with the largest numbers."""
    return "r2" if config.num_labels > 1 else None


REGRESSION = Task(
    name="regression",
    model_classes=CLASSIFICATION.model_classes,
    serves=lambda config: config.is_regression,
    default_model=CLASSIFICATION.default_model,
    metrics={
        "mae": LOWER,
        "rmse": LOWER,
        "r2": HIGHER,
        "interval_coverage": HIGHER,
        "interval_width": LOWER,
        "mae/": LOWER,
        "rmse/": LOWER,
        "r2/": HIGHER,
        "interval_coverage/": HIGHER,
        "interval_width/": LOWER,
    },
    other_main_metric=_main_metric_of_several_targets,
    data=RegressionData,
    training=RegressionTraining,
    inference=RegressionInference,
    training_arguments=TRAINING_ARGUMENTS,
    train_options=TRAIN_OPTIONS,
    report_files=REPORT_FILES,
    usage=pipeline_usage("image-classification", _EXAMPLE),
)
