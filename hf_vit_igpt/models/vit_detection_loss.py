"""Which patches of the ViT detector answer for which object, and their losses. Boxes are corners, in patches."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from .box_geometry import iou_and_generalized_iou

BOX_LOSS_WEIGHT = 2.0
CLASS_LOSS_WEIGHT = 0.5

_CENTRE_FRACTION = 0.25  # a patch is a positive within this fraction of a box's side from its centre
_MIN_RADIUS = 0.75  # in patches, so that every box has a positive
_NUM_PROPOSALS = 48  # of each image, for the second look
_MIN_PROPOSAL_IOU = 0.4  # a worse proposal is replaced by the true box


class Assignment(NamedTuple):
    """Each patch's nearest object. All are (batch, patches, ...)."""

    classes: Tensor
    boxes: Tensor
    weights: Tensor  # 0 for a negative; they add up to 1 in an image that has objects


def take(values: Tensor, indices: Tensor) -> Tensor:
    """From (batch, all, ...) values, the (batch, some) `indices` of each image."""
    return values[torch.arange(len(values), device=values.device)[:, None], indices]


def assign(centres: Tensor, classes: Tensor, boxes: Tensor) -> Assignment:
    """`centres` is (patches, 2). `classes` is (batch, objects), negative for padding, and `boxes` has their corners."""
    box_centres = (boxes[..., :2] + boxes[..., 2:]) / 2
    radii = (_CENTRE_FRACTION * (boxes[..., 2:] - boxes[..., :2])).clamp(min=_MIN_RADIUS)
    offsets = (centres[:, None] - box_centres[:, None]).abs() / radii[:, None]  # (batch, patches, objects, 2)
    distances = offsets.amax(-1).masked_fill(classes[:, None] < 0, torch.inf)
    # Where the centres of two objects share a patch, the smaller object gets it, as it has fewer others.
    areas = radii.prod(-1)[:, None].expand_as(distances)
    costs = torch.where(distances <= 1, areas * (0.5 + distances), torch.inf)
    objects = costs.argmin(-1)
    distances = distances.gather(2, objects[..., None])[..., 0]
    is_positive = (distances <= 1).float()

    # An object's weight grows only with the square root of its number of patches, so that small ones count too.
    num_positives = torch.zeros_like(classes, dtype=torch.float32).scatter_add(1, objects, is_positive)
    weights = is_positive * take(num_positives, objects).clamp(min=1).rsqrt()
    return Assignment(take(classes, objects), take(boxes, objects), _normalize(weights))


def _normalize(weights: Tensor) -> Tensor:
    return weights / weights.sum(1, keepdim=True).clamp(min=1e-6)


def box_loss(boxes: Tensor, assignment: Assignment) -> Tensor:
    """The generalised IoU loss of each image, (batch,)."""
    _, generalized_iou = iou_and_generalized_iou(boxes, assignment.boxes)
    return BOX_LOSS_WEIGHT * (assignment.weights * (1 - generalized_iou)).sum(1)


def objectness_loss(logits: Tensor, boxes: Tensor, assignment: Assignment) -> Tensor:
    """The quality focal loss (Li et al., 2020) of each image: a positive's target is the IoU of its own box."""
    is_positive = assignment.weights > 0
    iou, _ = iou_and_generalized_iou(boxes.detach(), assignment.boxes)
    targets = iou * is_positive
    losses = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    losses = losses * (logits.sigmoid() - targets).square()
    negative_weight = 1 / is_positive.sum(1, keepdim=True).clamp(min=4)
    return (losses * torch.where(is_positive, assignment.weights, negative_weight)).sum(1)


def class_loss(logits: Tensor, assignment: Assignment) -> Tensor:
    losses = F.cross_entropy(logits.float().transpose(1, 2), assignment.classes.clamp(min=0), reduction="none")
    return CLASS_LOSS_WEIGHT * (assignment.weights * losses).sum(1)


@torch.no_grad()
def sample_proposals(boxes: Tensor, assignment: Assignment, jitter: float) -> tuple[Tensor, Assignment]:
    """The boxes on which the second look trains: those of some positives, with their sides moved at random.

    Without `jitter`, nothing is random, and every positive is taken.
    """
    priorities = assignment.weights
    if jitter:  # dividing by exponential noise and taking the largest draws in proportion to the weights
        priorities = priorities / torch.empty_like(priorities).exponential_().clamp(min=1e-9)
        count = min(_NUM_PROPOSALS, boxes.shape[1])
    else:
        count = max(1, int(priorities.count_nonzero(1).max()))
    chosen = priorities.topk(count).indices
    sampled = Assignment(*(take(values, chosen) for values in assignment))
    proposals = take(boxes, chosen)
    iou, _ = iou_and_generalized_iou(proposals, sampled.boxes)
    proposals = torch.where(iou[..., None] > _MIN_PROPOSAL_IOU, proposals, sampled.boxes)
    sizes = (proposals[..., 2:] - proposals[..., :2]).repeat(1, 1, 2)
    jittered = proposals + jitter * sizes * torch.randn_like(proposals)
    return jittered, sampled._replace(weights=_normalize(sampled.weights))
