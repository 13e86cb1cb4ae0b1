"""Pre-labels: a model's predictions, with copies of the images, as a dataset for people to correct."""

from .coco import CocoWriter
from .folders import FoldersWriter
from .label_studio import LabelStudioWriter
from .writer import PrelabelWriter
from .yolo import YoloWriter

WRITERS: dict[str, type[PrelabelWriter]] = {
    "coco": CocoWriter,
    "yolo": YoloWriter,
    "label-studio": LabelStudioWriter,
    "folders": FoldersWriter,
}
