"""The model and the processor that a run starts from: a preset, a pretrained model or a checkpoint."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from transformers import set_seed

from ..data.processor_fitting import fit_new_processor, fit_pretrained_processor
from ..data.rows import download_if_remote
from ..data.split_record import SplitRecord
from ..data.summary import image_shape, shuffled_images
from ..hub.loading import is_adapter, load_processor, load_weights
from ..models.base_config import height_and_width
from ..models.base_model import VisionPreTrainedModel
from ..models.errors import UnusedOptionError
from ..models.logs import suppress_logs
from ..models.remote_code import read_json
from ..outputs.ownership import SPLIT_NAME
from ..tasks.base.inference import Model
from ..tasks.base.training import InitialModel, TaskTraining
from ..training.resuming import check_classes, refuse_change
from .source_names import is_checkpoint_of_run
from .spec import RunSpec
from .splits import Splits

logger = logging.getLogger(__name__)

# Config fields that say what the weights mean. A checkpoint would load with another value, so it is compared instead.
_FIXED_FIELDS = (
    "cameras",
    "views",
    "restorations",
    "problem_type",
    "semantic_loss_ignore_index",
    "image_size",
    "num_channels",
)


def init_model(spec: RunSpec, task_training: TaskTraining, splits: Splits) -> InitialModel:
    checkpoint = spec.folder.checkpoint
    config_fields = _choose_config_fields(spec, splits)
    if checkpoint is not None and "id2label" in config_fields:
        check_classes(checkpoint, list(config_fields["id2label"].values()), spec.task.data.renumbers_classes)

    if checkpoint is not None and not is_adapter(checkpoint):
        return _load_checkpoint(spec, checkpoint, config_fields)
    if spec.request.is_pretrained:
        return _load_pretrained(spec, task_training, splits, config_fields)
    return _build_preset(spec, task_training, splits, config_fields)


def _choose_config_fields(spec: RunSpec, splits: Splits) -> dict[str, Any]:
    """The fields that the user gave, and those that the data decides."""
    given = dict(spec.request.config_fields)
    named_classes = {"id2label": dict(enumerate(spec.class_names))} if spec.class_names else {}
    start_config = None
    if spec.request.is_pretrained or spec.request.is_resumed:
        start_config = spec.family.config_class.from_pretrained(spec.folder.checkpoint or spec.source)
    data_fields = spec.task.data.config_for(splits.datasets, splits.label_map, given | named_classes, start_config)
    used_names = set(data_fields.get("id2label", {}).values())
    if spec.class_names and "class_names" in spec.given_names and used_names.isdisjoint(spec.class_names):
        raise UnusedOptionError("class_names", "would do nothing: this run has no class ids to name", cause="data")
    return given | data_fields


def _build_preset(
    spec: RunSpec, task_training: TaskTraining, splits: Splits, config_fields: Mapping[str, Any]
) -> InitialModel:
    train = splits.datasets["train"]
    image_size, num_channels = image_shape(train)
    if "image_size" in config_fields:
        image_size = height_and_width(config_fields["image_size"])
    config_class = spec.family.config_class
    data_fields = config_class.fields_for_data(spec.source, image_size, num_channels)
    images = map(download_if_remote, shuffled_images(train))
    data_fields |= spec.family.processor_class.fields_for_images(config_class.from_preset(spec.source), images)
    config = config_class.from_preset(spec.source, **{**data_fields, **config_fields})
    processor = fit_new_processor(spec.family.processor_class, config, train, spec.seed)
    set_seed(spec.seed)
    model = spec.model_class(config)
    model.load_pretrained_part()
    processor = task_training.adapt_preset_to_data(model, processor, splits.datasets)
    return InitialModel(model=model, processor=processor)


def _load_pretrained(
    spec: RunSpec, task_training: TaskTraining, splits: Splits, config_fields: dict[str, Any]
) -> InitialModel:
    """This also serves a LoRA checkpoint, whose adapter the trainer restores."""
    processor, matching_fields = load_processor(spec.family, spec.source).for_fine_tuning(config_fields)
    if spec.folder.checkpoint is not None and "image_size" in matching_fields:  # the task may have chosen another
        matching_fields["image_size"] = spec.family.config_class.from_pretrained(spec.folder.checkpoint).image_size
    set_seed(spec.seed)
    model = task_training.load_pretrained(spec.model_class, spec.source, matching_fields | config_fields)
    if spec.folder.checkpoint is None:
        processor = fit_pretrained_processor(processor, splits.datasets["train"], spec.seed)
        processor = task_training.adapt_to_data(model, processor, splits.datasets)
    else:
        processor = load_processor(spec.family, str(spec.folder.checkpoint))
    return InitialModel(
        model=model,
        processor=processor,
        load_pretrained=_pretrained_loader(spec, model),
        trained_keys=_find_trained_keys(spec),
    )


def _find_trained_keys(spec: RunSpec) -> np.ndarray | None:
    """A model from an earlier run of this task has learned its images' labels, so they cannot be held out from it."""
    folder = Path(spec.source)
    if not (folder / SPLIT_NAME).is_file() or read_json(folder / "config.json").get("task") != spec.task.name:
        return None
    record = SplitRecord.load(folder, splits={})
    return None if record is None else record.train_keys


def _load_checkpoint(spec: RunSpec, checkpoint: Path, config_fields: Mapping[str, Any]) -> InitialModel:
    """The model has the checkpoint's own classes, palette and preprocessing."""
    saved_config = spec.family.config_class.from_pretrained(checkpoint)
    for name in _FIXED_FIELDS:
        if name in config_fields:
            _check_unchanged(checkpoint, name, getattr(saved_config, name), config_fields[name])
    # A fitted palette may have fewer colours than were asked for.
    if "num_colors" in config_fields and config_fields["num_colors"] < saved_config.num_colors:
        _check_unchanged(checkpoint, "num_colors", saved_config.num_colors, config_fields["num_colors"])

    checked_names = ("id2label", "num_colors", *_FIXED_FIELDS)
    overrides = {name: value for name, value in config_fields.items() if name not in checked_names}
    model = load_weights(spec.model_class, str(checkpoint), **overrides)
    if model.untrained_keys:
        changed = [name for name in sorted(overrides) if getattr(model.config, name) != getattr(saved_config, name)]
        raise refuse_change(checkpoint, f"it was trained with another {' and '.join(changed)}")
    processor = load_processor(spec.family, str(checkpoint))
    return InitialModel(model=model, processor=processor, load_pretrained=_pretrained_loader(spec, model))


def _check_unchanged(checkpoint: Path, name: str, before: Any, now: Any) -> None:
    if before is None:
        return
    if name == "image_size":
        is_same = height_and_width(before) == height_and_width(now)
    else:
        is_same = before == (list(now) if isinstance(now, tuple) else now)
    if not is_same:
        raise refuse_change(checkpoint, f"its {name} was {before}, and is now {now}")


def _pretrained_loader(spec: RunSpec, model: Model) -> Callable[[], Model] | None:
    """A function that loads the run's pretrained weights again, into the architecture of `model`."""
    if not spec.request.is_pretrained:
        return None
    checkpoint = spec.folder.checkpoint
    if checkpoint is not None and is_checkpoint_of_run(spec.source, checkpoint):
        return None  # it is trained already
    return partial(_reload, spec, model.config)


def _reload(spec: RunSpec, config: Any) -> Model:
    with suppress_logs(VisionPreTrainedModel.__module__):  # the first load has said what there is to say
        return load_weights(spec.model_class, spec.source, config=config)
