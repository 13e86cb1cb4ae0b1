"""The model and processor that a training run starts from."""

from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import set_seed

from ..data.labels import are_same_classes
from ..data.summary import image_shape, shuffled_images
from ..hub.loading import ModelClass, load_processor, load_weights
from ..models.auto import Family
from ..models.base_config import height_and_width
from ..models.base_model import VisionPreTrainedModel
from ..models.base_processor import VisionImageProcessor
from ..models.logs import suppress_logs
from ..tasks.task import Task
from ..training.console import print_status
from ..training.resuming import refuse_change

Start = tuple[VisionPreTrainedModel, VisionImageProcessor]

# What the weights were trained to mean, though another value would load.
_SETTLED_FIELDS = (
    "cameras",
    "views",
    "restorations",
    "problem_type",
    "semantic_loss_ignore_index",
    "image_size",
    "num_channels",
)


def new_model(
    family: Family, model_class: ModelClass, preset: str, images: Dataset, overrides: dict[str, Any], seed: int
) -> Start:
    size, num_channels = image_shape(images)
    if "image_size" in overrides:
        size = height_and_width(overrides["image_size"])
    suited = family.config_class.fields_for_data(preset, size, num_channels)
    config = family.config_class.from_preset(preset, **{**suited, **overrides})
    processor = family.processor_class.for_new_model(config, shuffled_images(images, seed), seed)
    set_seed(seed)
    model = model_class(config)
    model.load_pretrained_part()
    return model, processor


def pretrained_model(
    family: Family, model_class: ModelClass, source: str, overrides: dict[str, Any], seed: int, task: Task
) -> Start:
    processor, matching = load_processor(family, source).for_fine_tuning(overrides)
    saved = family.config_class.from_pretrained(source)
    overrides = {**matching, **overrides}
    names = list(overrides.get("id2label", {}).values())
    is_reordered = task.data.renumbers_classes and sorted(names) == sorted(saved.class_names)
    same_classes = is_reordered or are_same_classes(names, saved.class_names)
    shared = set(names) & set(saved.class_names)
    are_kin = task.is_classifier and 2 * len(shared) > saved.num_labels
    if same_classes or are_kin:  # the trained head stays, and the data is matched to it by name
        del overrides["id2label"]
    set_seed(seed)
    with suppress_logs(VisionPreTrainedModel.__module__, "^Untrained"):  # training is just what comes next
        model = load_weights(model_class, source, **overrides)
    if are_kin and not same_classes:
        _change_classes(model, names)
    elif names and not same_classes and model._class_weight_names() - model.untrained_keys:
        print_status("The data's classes differ from the model's, so its classifier starts afresh.")
        model.reset_classifier()
    return model, processor


def _change_classes(model: VisionPreTrainedModel, names: list[str]) -> None:
    """Each class that stays keeps its row of the head, and a new one starts from zeros."""
    known, layer = model.config.label2id, model.classifier
    rows, is_known = [known.get(name, 0) for name in names], torch.tensor([name in known for name in names])
    for name, parameter in list(layer.named_parameters()):
        setattr(layer, name, torch.nn.Parameter(parameter.detach()[rows].movedim(0, -1).mul(is_known).movedim(-1, 0)))
    layer.out_features = len(names)
    model.config.id2label, model.config.label2id = dict(enumerate(names)), {name: i for i, name in enumerate(names)}
    print_status(
        f"The classifier keeps what it knew of {int(is_known.sum()):,} classes, and {int((~is_known).sum()):,} are new."
    )


def resumed_model(family: Family, model_class: ModelClass, checkpoint: Path, settings: dict[str, Any]) -> Start:
    """With the checkpoint's own classes, palette and preprocessing."""
    processor, saved = load_processor(family, str(checkpoint)), family.config_class.from_pretrained(checkpoint)
    for name in settings.keys() & set(_SETTLED_FIELDS):
        before, now = getattr(saved, name), settings[name]
        in_one_form = height_and_width if name == "image_size" else list if isinstance(now, tuple) else None
        if before is not None and (in_one_form(before) != in_one_form(now) if in_one_form else before != now):
            raise refuse_change(checkpoint, f"its {name} was {before}, and is now {now}")
    # A fitted palette may be shorter than was asked for.
    kept = settings.keys() - {"id2label", "num_colors", *_SETTLED_FIELDS}
    if settings.get("num_colors", 1 << 30) < getattr(saved, "num_colors", 0):
        raise refuse_change(checkpoint, f"its num_colors was {saved.num_colors}, and is now {settings['num_colors']}")
    model = load_weights(model_class, str(checkpoint), **{name: settings[name] for name in kept})
    if model.untrained_keys:
        changed = [name for name in sorted(kept) if getattr(model.config, name) != getattr(saved, name)]
        raise refuse_change(checkpoint, f"it was trained with another {' and '.join(changed)}")
    return model, processor
