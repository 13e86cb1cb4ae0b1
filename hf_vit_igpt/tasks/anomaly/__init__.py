"""The `anomaly` task: finding defects from good images alone."""

from dataclasses import replace

from ...hub.model_card import auto_class_usage
from ...models.patch_bank import THRESHOLD, PatchBankForAnomalyDetection
from ..base.options import Option
from ..base.task import HIGHER, LOWER, Task
from .data import AnomalyData
from .inference import AnomalyInference
from .report import REPORT_FILES, TRAINING_REPORT_FILES
from .training import FALSE_ALARM_RATE, AnomalyTraining

_USAGE = auto_class_usage(
    "image-classification",
    "AutoModel",
    'outputs = model(**processor("photo.jpg", return_tensors="pt"))\n'
    "print(outputs.scores, outputs.is_anomalous)  # a score over 1 is anomalous\n"
    "print(outputs.patch_scores[0])  # the heat map, (rows, columns)",
)
_BANK_NOTE = (
    "The model's memory bank holds features of patches of its training images. They may reveal what those images "
    "show, so share the model only where you would share them."
)

ANOMALY = Task(
    name="anomaly",
    model_classes=(PatchBankForAnomalyDetection,),
    default_model="facebook/dinov2-small",
    metrics={"auroc": HIGHER, "recall": HIGHER, "false_alarm_rate": LOWER, "pixel_auroc": HIGHER},
    data=AnomalyData,
    training=AnomalyTraining,
    inference=AnomalyInference,
    usage=replace(_USAGE, note=_BANK_NOTE),
    training_arguments=(),
    train_options=(FALSE_ALARM_RATE,),
    predict_options=(
        Option(
            name="threshold",
            type=float,
            help="the score over which an image is anomalous",
            default=THRESHOLD,
            minimum=0,
            label="Threshold",
        ),
    ),
    needs_full_resolution=True,
    prelabel_formats=("folders",),
    report_files=REPORT_FILES,
    data_report_files=TRAINING_REPORT_FILES,
)
