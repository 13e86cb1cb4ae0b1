"""Matching predicted boxes to true ones: precision and recall by threshold, and the kind of each error.

An image has rows of a class, four corners, and a score (predictions) or a crowd mark (references). Rows of a negative
class are padding.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as coco_mask
from scipy.ndimage import uniform_filter1d

MATCHING_IOU = 0.5
MISPLACED_IOU = 0.1
THRESHOLDS = np.arange(1, 100) / 100

CORRECT, MISSED, SPURIOUS, MISPLACED, MISCLASSIFIED = "correct", "missed", "spurious", "misplaced", "misclassified"
ERRORS = (MISSED, SPURIOUS, MISPLACED, MISCLASSIFIED)
IGNORED_BOX = "ignored"  # a crowd, or a prediction within one

_SMOOTHING_WIDTH = 7  # thresholds


class ImageMatch(NamedTuple):
    predictions: np.ndarray  # (boxes, 6), with the highest score first
    references: np.ndarray  # (objects, 6)
    predicted_kinds: np.ndarray  # the kind of each row
    true_kinds: np.ndarray


def _without_padding(rows: Any) -> np.ndarray:
    array = np.asarray(rows, dtype=float).reshape(-1, 6)
    return array[array[:, 0] >= 0]


def _as_xywh(rows: np.ndarray) -> np.ndarray:
    return np.hstack([rows[:, 1:3], rows[:, 3:5] - rows[:, 1:3]])


def match_image(predictions: Any, references: Any, threshold: float = -1) -> ImageMatch:
    """Give each box over the threshold, and each object, one kind.

    Correct boxes are matched first, as in COCO. Of the rest, a box is misclassified if it covers an unmatched object
    of another class, misplaced if it touches one of its own class, and otherwise spurious, as a duplicate is.
    """
    found = _without_padding(predictions)
    found = found[found[:, 5] > threshold]
    found = found[np.argsort(-found[:, 5], kind="stable")]
    truth = _without_padding(references)
    is_crowd = truth[:, 5] > 0
    predicted_kinds = np.full(len(found), SPURIOUS, dtype=object)
    true_kinds = np.where(is_crowd, IGNORED_BOX, MISSED).astype(object)
    if not len(found) or not len(truth):
        return ImageMatch(found, truth, predicted_kinds, true_kinds)

    ious = coco_mask.iou(_as_xywh(found), _as_xywh(truth), is_crowd.astype(np.uint8))  # (boxes, objects)
    is_same_class = found[:, :1] == truth[:, 0]

    def pair_greedily(kind: str, is_allowed: np.ndarray) -> None:
        for box in np.flatnonzero(is_allowed.any(1) & (predicted_kinds == SPURIOUS)):
            objects = np.flatnonzero(is_allowed[box] & (true_kinds == MISSED))
            if len(objects):
                predicted_kinds[box] = kind
                true_kinds[objects[ious[box, objects].argmax()]] = kind

    is_covering = ious >= MATCHING_IOU
    pair_greedily(CORRECT, is_covering & is_same_class)
    is_in_crowd = (is_covering & is_same_class & is_crowd).any(1)
    predicted_kinds[is_in_crowd & (predicted_kinds == SPURIOUS)] = IGNORED_BOX
    pair_greedily(MISCLASSIFIED, is_covering & ~is_same_class)
    pair_greedily(MISPLACED, (ious >= MISPLACED_IOU) & is_same_class)
    return ImageMatch(found, truth, predicted_kinds, true_kinds)


def match_images(predictions: Iterable[Any], references: Iterable[Any], threshold: float = -1) -> list[ImageMatch]:
    return [match_image(found, truth, threshold) for found, truth in zip(predictions, references, strict=True)]


def precision_and_recall(matches: Sequence[ImageMatch], thresholds: Any) -> tuple[np.ndarray, np.ndarray]:
    """Over all boxes, at each threshold. The precision of no boxes is 0.

    Whether a box is correct depends only on those with a higher score, so one matching serves every threshold.
    """
    scores = np.concatenate([match.predictions[:, 5] for match in matches])
    kinds = np.concatenate([match.predicted_kinds for match in matches])
    num_objects = sum(np.count_nonzero(match.true_kinds != IGNORED_BOX) for match in matches)
    num_correct = np.array([np.count_nonzero(scores[kinds == CORRECT] > each) for each in thresholds])
    num_found = np.array([np.count_nonzero(scores[kinds != IGNORED_BOX] > each) for each in thresholds])
    return num_correct / num_found.clip(min=1), num_correct / max(1, num_objects)


def f1_score(precision: Any, recall: Any) -> Any:
    return 2 * precision * recall / np.maximum(precision + recall, 1e-12)


def best_threshold(matches: Sequence[ImageMatch]) -> tuple[float | None, float]:
    """The threshold with the best F1 score, and that score. It is None if no threshold finds anything.

    A few images give a jagged curve with flat stretches, so the curve is smoothed and the middle of a tie is taken.
    """
    f1 = f1_score(*precision_and_recall(matches, THRESHOLDS))
    if not f1.any():
        return None, 0.0
    # Half of the curve stays unsmoothed, as an undertrained model's scores may all lie within a few hundredths.
    smoothed = f1 + uniform_filter1d(f1, _SMOOTHING_WIDTH, mode="nearest")
    best = np.flatnonzero(np.isclose(smoothed, smoothed.max()))
    index = best[len(best) // 2]
    return float(THRESHOLDS[index]), float(f1[index])
