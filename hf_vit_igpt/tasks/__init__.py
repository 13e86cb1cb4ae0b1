"""The tasks, one to a file, and the table that names them."""

from ..models.auto import Family
from ..models.base_model import VisionPreTrainedModel
from ..models.errors import InputError
from .classification import CLASSIFICATION
from .detection import DETECTION
from .gan import GAN
from .masked_patch import MASKED_PATCH
from .masked_pixel import MASKED_PIXEL
from .next_pixel import NEXT_PIXEL
from .reid import REID
from .restoration import RESTORATION
from .segmentation import SEGMENTATION
from .task import Task

# Of two that serve one class, the first is the task of a model that records none.
TASKS = (CLASSIFICATION, SEGMENTATION, DETECTION, NEXT_PIXEL, MASKED_PIXEL, MASKED_PATCH, REID, RESTORATION, GAN)


def get_task(name: str) -> Task:
    for task in TASKS:
        if task.name == name:
            return task
    raise InputError(f"unknown task {name!r}; the tasks are {', '.join(task.name for task in TASKS)}")


def task_of(model: VisionPreTrainedModel) -> Task | None:
    """The task that the model records, or else its class's. A backbone has none."""
    recorded = model.config.task
    if recorded is not None and all(task.name != recorded for task in TASKS):
        raise InputError(f"this model is for the {recorded} task, which is unknown here: upgrade hf-vit-igpt")
    serving = [task for task in TASKS if isinstance(model, task.model_classes)]
    return next((task for task in serving if task.name == recorded), serving[0] if serving else None)


def model_class_for(task: Task, family: Family) -> type[VisionPreTrainedModel]:
    classes = set(family.models.values())
    if fitting := classes.intersection(task.model_classes):
        return fitting.pop()
    others = ", ".join(other.name for other in TASKS if classes.intersection(other.model_classes))
    raise InputError(f"{family.name} does not fit the {task.name} task; its tasks are {others}")
