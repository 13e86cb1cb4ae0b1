"""The model and processor that a training run starts from."""

import logging
from typing import Any

from datasets import Dataset
from transformers import set_seed

from ..data.summary import picture_shape, shuffled_images
from ..models.auto import Family
from ..models.base_config import height_and_width
from .opening import ModelSource, load_weights

logger = logging.getLogger(__name__)


def new_model(
    family: Family, model_class: Any, preset: str, images: Dataset, overrides: dict[str, Any], seed: int
) -> tuple[Any, Any]:
    size, num_channels = picture_shape(images)
    if "image_size" in overrides:
        size = height_and_width(overrides["image_size"])
    suited = family.config_class.suited_to(preset, size, num_channels)
    config = family.config_class.from_preset(preset, **{**suited, **overrides})
    processor = family.processor_class.for_new_model(config, shuffled_images(images, seed), seed)
    set_seed(seed)
    model = model_class(config)
    model.load_pretrained_part()
    return model, processor


def pretrained_model(
    family: Family, model_class: Any, source: ModelSource, overrides: dict[str, Any], seed: int, any_order: bool
) -> tuple[Any, Any]:
    processor, matching = family.processor_class.from_pretrained(source).for_fine_tuning(overrides)
    saved = family.config_class.from_pretrained(source)
    overrides = {**matching, **overrides}
    names = list(overrides.get("id2label", {}).values())
    same_classes = sorted(names) == sorted(saved.class_names) if any_order else names == saved.class_names
    if same_classes:  # the trained head stays, and the data is matched to it by name
        del overrides["id2label"]
    set_seed(seed)
    model = load_weights(model_class, source, **overrides)
    if names and not same_classes and hasattr(model, "classifier") and not model.untrained_keys:
        logger.info("The data's classes differ from the model's, so its classifier starts afresh.")
        model.reset_classifier()
    return model, processor
