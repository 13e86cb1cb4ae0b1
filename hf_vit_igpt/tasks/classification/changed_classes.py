"""Fine-tuning a classifier on data that adds or drops a few of its classes."""

import torch
from torch import nn

from ...console import print_status
from ...models.base_config import VisionConfig
from ..base.inference import Model


def keeps_most_classes(class_names: list[str], saved_config: VisionConfig) -> bool:
    kept_names = set(class_names) & set(saved_config.class_names)
    return 2 * len(kept_names) > saved_config.num_labels


@torch.no_grad()
def change_classes(model: Model, class_names: list[str]) -> None:
    """Each class that stays keeps its row of the head, and a new one starts from zeros."""
    old_ids = model.config.label2id
    layer = model.classifier
    for parameter_name, old_values in list(layer.named_parameters()):
        values = old_values.new_zeros(len(class_names), *old_values.shape[1:])
        for new_id, name in enumerate(class_names):
            if name in old_ids:
                values[new_id] = old_values[old_ids[name]]
        setattr(layer, parameter_name, nn.Parameter(values))
    layer.out_features = len(class_names)
    model.config.id2label = dict(enumerate(class_names))
    model.config.label2id = {name: index for index, name in enumerate(class_names)}

    num_kept = sum(name in old_ids for name in class_names)
    num_new = len(class_names) - num_kept
    print_status(f"The classifier keeps what it knew of {num_kept:,} classes, and {num_new:,} are new.")
