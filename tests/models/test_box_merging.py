"""From a detector's candidates to objects, within one view and across tiles."""

import numpy as np
import pytest
import torch
from torchvision.ops import batched_nms

from hf_vit_igpt.models.box_merging import find_objects
from hf_vit_igpt.models.tiles import cover_with_tiles
from hf_vit_igpt.models.vit_detection_head import pool_boxes


def test_suppression_agrees_with_torchvision():
    torch.manual_seed(0)
    low = torch.rand(80, 2) * 0.5
    boxes, probabilities = torch.cat([low, low + 0.2 + 0.3 * torch.rand(80, 2)], 1), torch.rand(80, 3)
    scores, labels = probabilities.max(1)
    kept = batched_nms(boxes, scores, labels, 0.4)
    found = find_objects(probabilities.numpy(), boxes.numpy(), nms_iou=0.4)
    assert len(kept) < 60
    np.testing.assert_array_equal(found.boxes, boxes[kept])
    np.testing.assert_array_equal(found.labels, labels[kept])
    assert len(find_objects(probabilities.numpy(), boxes.numpy(), nms_iou=1).boxes) == 80


def test_the_parts_of_objects_in_tiles_are_joined():
    """Each tile reports exactly what it sees of each object."""
    objects = np.array(
        [
            [5, 5, 15, 15],  # in one tile
            [33, 3, 38, 8],  # wholly in two
            [28, 30, 45, 44],  # around the corner of four
            [46, 30, 52, 44],  # its close neighbour
            [8, 50, 95, 90],  # larger than any tile
        ]
    )
    tiles = np.array([[t.left, t.top, t.left + 40, t.top + 40] for t in cover_with_tiles((100, 100), (40, 40), 0.25)])
    parts = np.stack([objects.clip(np.tile(tile[:2], 2), np.tile(tile[2:], 2)) for tile in tiles]).reshape(-1, 4)
    scores = np.random.default_rng(0).uniform(0.5, 1, (len(parts), 1))
    found = find_objects(scores, parts / 100, 0.5, tiles / 100)
    assert len(found.boxes) == len(objects)
    np.testing.assert_allclose(sorted((100 * found.boxes).tolist()), sorted(objects.tolist()))


def test_one_patch_of_a_large_box_decides_its_pooled_evidence():
    evidence = torch.full((1, 12, 12, 1), 0.2)
    evidence[0, 2, 9] = 3
    with_it, without_it = pool_boxes(evidence, torch.tensor([[[0.0, 0, 12, 12], [0, 0, 8, 12]]])).flatten().tolist()
    assert with_it == pytest.approx(3, rel=0.01)
    assert without_it == pytest.approx(0.2 * 96 ** (1 / 8), rel=0.01)
