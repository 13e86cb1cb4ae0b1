"""The tasks, each in one file or folder, and the registry that names them."""

from ..models.auto import Family
from ..models.base_model import VisionPreTrainedModel
from ..models.errors import InputError
from .anomaly import ANOMALY
from .base.task import Task
from .classification import CLASSIFICATION
from .detection import DETECTION
from .gan import GAN
from .masked_patch import MASKED_PATCH
from .masked_pixel import MASKED_PIXEL
from .next_pixel import NEXT_PIXEL
from .regression import REGRESSION
from .reid import REID
from .restoration import RESTORATION
from .segmentation import SEGMENTATION

# If two tasks serve one model class, a model that records no task has the first of them.
TASKS = (
    CLASSIFICATION,
    REGRESSION,
    SEGMENTATION,
    DETECTION,
    ANOMALY,
    NEXT_PIXEL,
    MASKED_PIXEL,
    MASKED_PATCH,
    REID,
    RESTORATION,
    GAN,
)


def get_task(name: str) -> Task:
    for task in TASKS:
        if task.name == name:
            return task
    raise InputError(f"unknown task {name!r}; the tasks are {', '.join(task.name for task in TASKS)}")


def task_of(model: VisionPreTrainedModel) -> Task | None:
    """The task that the model records, or else the task of its class. A backbone has none."""
    recorded_name = model.config.task
    if recorded_name is not None and all(task.name != recorded_name for task in TASKS):
        raise InputError(f"this model is for the {recorded_name} task, which is unknown here: upgrade hf-vit-igpt")
    candidates = [task for task in TASKS if task.fits(model)]
    for task in candidates:
        if task.name == recorded_name:
            return task
    return candidates[0] if candidates else None


def model_class_for(task: Task, family: Family) -> type[VisionPreTrainedModel]:
    family_classes = set(family.models.values())
    for model_class in task.model_classes:
        if model_class in family_classes:
            return model_class
    other_tasks = ", ".join(other.name for other in TASKS if family_classes.intersection(other.model_classes))
    raise InputError(f"{family.name} does not fit the {task.name} task; its tasks are {other_tasks}")
