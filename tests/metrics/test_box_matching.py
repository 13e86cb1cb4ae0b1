"""A detector's precision and recall, its kinds of error, and its threshold."""

import numpy as np
import pytest

from hf_vit_igpt.metrics.box_matching import best_threshold, match_image, match_images
from hf_vit_igpt.metrics.detection import AveragePrecision

TRUTH = [[0, x, 0, x + 10, 10, 0] for x in (0, 20, 40, 60)] + [[0, 0, 50, 90, 90, 1]]
FOUND = [
    [0, 0, 0, 10, 10, 0.9],
    [0, 1, 0, 11, 10, 0.8],  # a duplicate
    [1, 20, 0, 30, 10, 0.7],
    [0, 45, 0, 55, 10, 0.6],
    [0, 5, 55, 15, 65, 0.55],  # within the crowd
    [0, 60, 0, 70, 10, 0.2],  # under the threshold
]


def test_each_error_has_one_kind():
    match = match_image(FOUND, TRUTH, threshold=0.5)
    assert match.predicted_kinds.tolist() == ["correct", "spurious", "misclassified", "misplaced", "ignored"]
    assert match.true_kinds.tolist() == ["correct", "misclassified", "misplaced", "missed", "ignored"]


@pytest.mark.parametrize(("threshold", "precision", "recall"), [(0.5, 1 / 4, 1 / 4), (0.1, 2 / 5, 2 / 4), (0.95, 0, 0)])
def test_precision_and_recall_at_the_threshold(threshold, precision, recall):
    scores = AveragePrecision(["a", "b"], threshold).compute(predictions=[FOUND], references=[TRUTH])
    assert (scores["precision"], scores["recall"], scores["threshold"]) == pytest.approx((precision, recall, threshold))


def test_the_threshold_lies_midway_between_right_and_wrong_boxes():
    found = [[0, 0, 0, 10, 10, 0.4], [0, 70, 20, 80, 30, 0.1]]
    threshold, f1 = best_threshold(match_images([found], [TRUTH[:1]]))
    assert (threshold, f1) == (pytest.approx(0.25, abs=0.011), 1)
    assert best_threshold(match_images([found[1:]], [TRUTH[:1]])) == (None, 0)


def test_a_crowded_image_can_reach_full_average_precision():
    boxes = np.array([[0, 2 * x, 0, 2 * x + 1, 1] for x in range(120)])
    found = np.column_stack([boxes, np.ones(120)]).tolist()
    truth = np.column_stack([boxes, np.zeros(120)]).tolist()
    scores = AveragePrecision(["a"]).compute(predictions=[found], references=[truth])
    assert (scores["map"], scores["mar_100"]) == pytest.approx((1, 100 / 120))
