"""DETR's set loss: match queries to objects one to one, then score classes and boxes."""

import torch
from torch import Tensor
from torch.nn import functional as F

from .box_geometry import Labels, corners, iou_and_generalized_iou, split_labels
from .detr_config import QueryDETRConfig


def generalized_iou(first: Tensor, second: Tensor) -> Tensor:
    """The generalised IoU of boxes given by centre and size. Their leading axes broadcast."""
    return iou_and_generalized_iou(corners(first), corners(second))[1]


@torch.no_grad()
def match(
    config: QueryDETRConfig, logits: Tensor, boxes: Tensor, classes: Tensor, true_boxes: Tensor
) -> tuple[Tensor, Tensor]:
    """Hungarian matching: the cheapest pairs of one image's queries and objects, as two tensors of indices."""
    try:  # guarded, so that saved models load where SciPy is absent
        from scipy.optimize import linear_sum_assignment
    except ImportError as error:
        raise ImportError("DETR's loss needs SciPy") from error
    costs = (
        config.bbox_cost * (boxes[:, None] - true_boxes).abs().sum(-1)
        - config.giou_cost * generalized_iou(boxes[:, None], true_boxes)
        - config.class_cost * logits.softmax(-1)[:, classes]
    )  # (queries, objects)
    # A NaN goes on into the loss, where the trainer names it.
    queries, objects = linear_sum_assignment(costs.nan_to_num(0, 0, 0).cpu().numpy())
    return torch.from_numpy(queries).to(boxes.device), torch.from_numpy(objects).to(boxes.device)


def set_loss(config: QueryDETRConfig, logits: Tensor, boxes: Tensor, labels: Labels) -> Tensor:
    """Summed over the first axis of (layers, batch, queries, ...). As in the paper, a mean over a batch's boxes."""
    logits = logits.float()
    boxes = boxes.float()
    targets = split_labels(labels, config.num_labels, batch_size=logits.shape[1])
    true_classes = torch.full(logits.shape[:3], config.num_labels, device=logits.device)  # the last is "no object"
    true_boxes = torch.zeros_like(boxes)
    for layer in range(len(logits)):
        for image, (classes, objects) in enumerate(targets):
            queries, chosen = match(config, logits[layer, image], boxes[layer, image], classes, objects)
            true_classes[layer, image, queries] = classes[chosen]
            true_boxes[layer, image, queries] = objects[chosen]
    weights = F.pad(logits.new_ones(config.num_labels), (0, 1), value=config.eos_coefficient)
    class_loss = len(logits) * F.cross_entropy(logits.flatten(0, 2), true_classes.flatten(), weights)
    is_matched = true_classes < config.num_labels
    predicted = boxes[is_matched]
    matched = true_boxes[is_matched]
    box_loss = config.bbox_loss_coefficient * (predicted - matched).abs().sum()
    box_loss = box_loss + config.giou_loss_coefficient * (1 - generalized_iou(predicted, matched)).sum()
    num_boxes = sum(len(classes) for classes, _ in targets)
    return class_loss + box_loss / max(1, num_boxes)
