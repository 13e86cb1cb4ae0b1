"""Boxes as tensors: their two forms, their overlap, and the labels that the detectors take."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from .errors import InputError
from .tiles import Tile

# A padded tensor (batch, objects, 5) of class and box, or transformers' list of `class_labels` and `boxes`.
Labels = Tensor | Sequence[Mapping[str, Tensor]]

_MIN_VISIBLE_FRACTION = 0.15  # of a box's area, or of the tile's if that is smaller


def corners(boxes: Tensor) -> Tensor:
    """From centre and size to (left, top, right, bottom)."""
    return torch.cat([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], dim=-1)


def centre_and_size(xyxy: Tensor) -> Tensor:
    return torch.cat([(xyxy[..., :2] + xyxy[..., 2:]) / 2, xyxy[..., 2:] - xyxy[..., :2]], dim=-1)


def _area(sides: Tensor) -> Tensor:
    return sides[..., 0] * sides[..., 1]


def iou_and_generalized_iou(first_xyxy: Tensor, second_xyxy: Tensor) -> tuple[Tensor, Tensor]:
    """The leading axes broadcast."""
    low, high = first_xyxy.chunk(2, -1)
    other_low, other_high = second_xyxy.chunk(2, -1)
    intersection = _area((high.minimum(other_high) - low.maximum(other_low)).clamp(min=0))
    hull = _area(high.maximum(other_high) - low.minimum(other_low)).clamp(min=1e-12)
    union = (_area(high - low) + _area(other_high - other_low) - intersection).clamp(min=1e-12)
    iou = intersection / union
    return iou, iou - (hull - union) / hull


def split_labels(labels: Labels, num_classes: int, batch_size: int) -> list[tuple[Tensor, Tensor]]:
    """Check a detector's labels, and give each image's classes, (objects,), and boxes, (objects, 4)."""
    if isinstance(labels, Tensor):
        unpadded = [rows[rows[:, 0] >= 0] for rows in labels]
        targets = [(rows[:, 0].long(), rows[:, 1:].float()) for rows in unpadded]
    else:
        targets = [(image["class_labels"].long(), image["boxes"].float().view(-1, 4)) for image in labels]
    if len(targets) != batch_size:
        raise InputError(f"got labels for {len(targets)} images, and a batch of {batch_size}")
    classes = torch.cat([image_classes for image_classes, _ in targets])
    boxes = torch.cat([image_boxes for _, image_boxes in targets])
    if ((boxes < 0) | (boxes > 1 + 1e-3)).any():
        raise InputError("boxes in labels are (centre x, centre y, width, height), as fractions of the unpadded image")
    if ((classes < 0) | (classes >= num_classes)).any():
        raise InputError(f"classes in labels must run from 0 to {num_classes - 1}")
    return targets


def box_scale(size: Sequence[int]) -> Tensor:
    """What turns a box in fractions of an image of this (height, width) into one in pixels."""
    height, width = size
    return torch.tensor([width, height, width, height])


def cut_to_tile(relative_xyxy: Tensor, image_size: Sequence[int], tile: Tile) -> tuple[Tensor, Tensor]:
    """An image's boxes as fractions of one of its tiles, and which of them show enough of their object there."""
    origin = torch.tensor([tile.left, tile.top] * 2)
    scale = box_scale(image_size) / box_scale((tile.height, tile.width))
    shift = origin / box_scale((tile.height, tile.width))
    whole = relative_xyxy * scale.to(relative_xyxy) - shift.to(relative_xyxy)
    cut = whole.clamp(0, 1)
    whole_areas = _area(whole[:, 2:] - whole[:, :2]).clamp(max=1)
    return cut, _area(cut[:, 2:] - cut[:, :2]) > _MIN_VISIBLE_FRACTION * whole_areas
