"""What the detectors return, and the objects that their processors find in it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.utils import ModelOutput

from .box_geometry import corners
from .box_merging import find_objects

DEFAULT_THRESHOLD = 0.5


@dataclass
class DetectionOutput(ModelOutput):
    loss: Tensor | None = None
    logits: Tensor | None = None  # (batch, candidates, classes + 1), for a softmax; the last is "no object"
    pred_boxes: Tensor | None = None  # (batch, candidates, 4): centre and size, as fractions of the unpadded image
    # (batch, tiles, 4): the corners of the tiles, in the same fractions. Each gave an equal run of the candidates.
    tiles: Tensor | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    attentions: tuple[Tensor, ...] | None = None
    target_size: Tensor | None = None  # the object-detection pipeline puts the image's size here


def post_process(outputs: Any, threshold: float, nms_iou: float, target_sizes: Any) -> list[dict[str, Tensor]]:
    """Each image's `scores`, `labels` and `boxes` over `threshold`."""
    probabilities = outputs["logits"].detach().float().softmax(-1)[..., :-1]  # without the "no object" class
    candidates = corners(outputs["pred_boxes"].detach().float())
    tiles = outputs.get("tiles")
    device = probabilities.device
    results = []
    for image in range(len(probabilities)):
        image_tiles = None if tiles is None else tiles[image].float().cpu().numpy()
        found = find_objects(probabilities[image].cpu().numpy(), candidates[image].cpu().numpy(), nms_iou, image_tiles)
        labels, scores, boxes = (torch.from_numpy(values[found.scores > threshold]).to(device) for values in found)
        if target_sizes is not None:
            height, width = torch.as_tensor(target_sizes[image]).tolist()
            boxes = boxes * boxes.new_tensor([width, height, width, height])
        results.append({"scores": scores, "labels": labels, "boxes": boxes})
    return results
