"""One file per task, and the functions behind the commands. Importing a task's file registers it."""

from ..training.trainer import VisionTrainer
from . import classification, detection, gan, masked_pixel, next_pixel, reid, restoration, segmentation  # noqa: F401
from .evaluation import evaluate
from .prediction import predict
from .training_run import train

__all__ = ["VisionTrainer", "evaluate", "predict", "train"]
