"""From a detector's candidates to its objects: non-maximum suppression, and joining the boxes of several tiles.

Boxes are (left, top, right, bottom), as fractions of the image. An exported `predict.py` holds this file's source, so
it may use only NumPy.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

_MIN_OBJECTS = 100  # COCO's average precision reads this many of an image's boxes, however low their scores
_MIN_FURTHER_SCORE = 0.05  # of any further box, and of every box of a tiled image
_MIN_JOINING_IOU = 0.4
_CUT_MARGIN = 0.02  # a box that ends within this fraction of a tile from its edge may go on beyond it

_MAX_WHOLE_AREA = 1.5  # in tiles; the tiles of a smaller image would show no more than the whole of it
_MAX_FAMILIAR_NOVELTY = 2.0
_MIN_NOVELTY_RATIO = 2.0
_NUM_TRIED_TILES = 3


class Objects(NamedTuple):
    labels: np.ndarray
    scores: np.ndarray
    boxes: np.ndarray

    def select(self, rows: np.ndarray) -> "Objects":
        return Objects(self.labels[rows], self.scores[rows], self.boxes[rows])


def _intersect_boxes(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    low = np.maximum(first[..., :2], second[..., :2])
    high = np.minimum(first[..., 2:], second[..., 2:])
    return np.concatenate([low, high], axis=-1)


def _box_areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2] - boxes[..., 0]).clip(min=0) * (boxes[..., 3] - boxes[..., 1]).clip(min=0)


def _box_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    intersections = _box_areas(_intersect_boxes(first, second))
    return intersections / (_box_areas(first) + _box_areas(second) - intersections).clip(min=1e-12)


def suppress_duplicates(candidates: Objects, nms_iou: float, min_objects: int = _MIN_OBJECTS) -> Objects:
    """Non-maximum suppression within each class. The surest object comes first."""
    candidates = candidates.select(np.argsort(-candidates.scores, kind="stable"))
    labels, scores, boxes = candidates
    is_suppressed = np.zeros(len(scores), bool)
    kept: list[int] = []
    for index in range(len(scores)):
        if len(kept) >= min_objects and scores[index] <= _MIN_FURTHER_SCORE:
            break
        if not is_suppressed[index]:
            kept.append(index)
            is_suppressed |= (_box_iou(boxes[index], boxes) > nms_iou) & (labels == labels[index])
    return candidates.select(np.array(kept, int))


def _find_cut_sides(boxes: np.ndarray, tiles: np.ndarray) -> np.ndarray:
    """Which sides of the boxes, (boxes, 4), lie at an edge of their tiles that is no edge of the image."""
    margins = _CUT_MARGIN * np.tile(tiles[..., 2:] - tiles[..., :2], 2)
    inward = np.array([1, 1, -1, -1])
    is_inner_edge = (tiles > 1e-6) & (tiles < 1 - 1e-6)
    return is_inner_edge & ((boxes - tiles) * inward < margins)


def _drop_fragments(objects: Objects, tile: np.ndarray, tiles: np.ndarray) -> Objects:
    """Drop the boxes that this tile cuts off, where another tile sees all around them."""
    is_cut = _find_cut_sides(objects.boxes, tile).any(-1)
    boxes = objects.boxes[:, None]  # (boxes, 1, 4), against (tiles, 4)
    is_inside = _box_areas(_intersect_boxes(boxes, tiles)) > 0.99 * _box_areas(boxes)
    is_seen_whole = (is_inside & ~_find_cut_sides(boxes, tiles).any(-1)).any(-1)
    return objects.select(~(is_cut & is_seen_whole))


def join_tiles(objects_by_tile: list[Objects], tiles: np.ndarray) -> Objects:
    """Boxes of two tiles are one object if they agree where the tiles overlap.

    The object has the highest score of its parts, and may span many tiles.
    """
    parts = [_drop_fragments(objects, tile, tiles) for objects, tile in zip(objects_by_tile, tiles, strict=True)]
    labels, scores, boxes = (np.concatenate(column) for column in zip(*parts, strict=True))
    tile_numbers = np.repeat(np.arange(len(tiles)), [len(part.scores) for part in parts])
    own_tiles = tiles[tile_numbers]
    is_cut = _find_cut_sides(boxes, own_tiles)
    joined_boxes = boxes.copy()
    is_taken = np.zeros(len(scores), bool)
    kept = []
    for first in np.argsort(-scores, kind="stable"):
        if is_taken[first]:
            continue
        is_taken[first] = True
        group = [first]
        for member in group:  # it grows in the loop
            shared = _intersect_boxes(own_tiles[member], own_tiles)
            ious = _box_iou(_intersect_boxes(boxes[member], shared), _intersect_boxes(boxes, shared))
            is_match = (ious > _MIN_JOINING_IOU) & (labels == labels[first]) & ~is_taken
            for other in sorted(np.flatnonzero(is_match), key=lambda index: -ious[index]):
                if tile_numbers[other] not in tile_numbers[group]:  # a tile's own boxes are different objects
                    is_taken[other] = True
                    group.append(other)
        joined_boxes[first] = _join_sides(boxes[group], is_cut[group], scores[group])
        kept.append(first)
    return Objects(labels, scores, joined_boxes).select(np.array(kept, int))


def _join_sides(boxes: np.ndarray, is_cut: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """The weighted mean of the parts that show the whole object or, if all are cut off, the box around them."""
    is_whole = ~is_cut.any(-1)
    if is_whole.any():
        return np.average(boxes[is_whole], axis=0, weights=np.square(scores[is_whole]))
    return np.concatenate([boxes[:, :2].min(0), boxes[:, 2:].max(0)])


def find_objects(
    probabilities: np.ndarray, boxes: np.ndarray, nms_iou: float, tiles: np.ndarray | None = None
) -> Objects:
    """One image's objects, from its candidates' class probabilities, (candidates, classes), and their boxes.

    Each of `tiles`, (tiles, 4), gave an equal run of the candidates. An `nms_iou` of 1 suppresses nothing.
    """
    candidates = Objects(probabilities.argmax(-1), probabilities.max(-1), boxes)
    if tiles is None:
        return candidates if nms_iou >= 1 else suppress_duplicates(candidates, nms_iou)

    runs = np.arange(len(boxes)).reshape(len(tiles), -1)
    is_real = _box_areas(tiles) > 0  # an image may have fewer tiles than others in its batch
    tiles = tiles[is_real]
    objects_by_tile = []
    for tile, run in zip(tiles, runs[is_real], strict=True):
        in_tile = candidates.select(run)
        in_tile = in_tile._replace(boxes=_intersect_boxes(in_tile.boxes, tile.clip(0, 1)))
        in_tile = in_tile.select(_box_areas(in_tile.boxes) > 0)
        objects_by_tile.append(suppress_duplicates(in_tile, nms_iou, _MIN_OBJECTS if len(tiles) == 1 else 0))
    return objects_by_tile[0] if len(tiles) == 1 else join_tiles(objects_by_tile, tiles)


def choose_tried_tiles(num_tiles: int) -> list[int]:
    """A few tiles from different parts of an image, for `prefers_tiles`."""
    return sorted({num_tiles * (2 * part + 1) // (2 * _NUM_TRIED_TILES) for part in range(_NUM_TRIED_TILES)})


def prefers_tiles(area: float, whole_novelty: float, tile_novelties: Iterable[float]) -> bool:
    """Whether an image shows a wider field than the training images did, and not the same field in more pixels.

    Its `area` is in tiles. A view's novelty is 1 if it is as near to the training images' mean as they are themselves.
    `tile_novelties` is read only if the whole image is unfamiliar, so it can run the model lazily.
    """
    if area <= _MAX_WHOLE_AREA or whole_novelty <= _MAX_FAMILIAR_NOVELTY:
        return False
    return float(np.median(list(tile_novelties))) < whole_novelty / _MIN_NOVELTY_RATIO
