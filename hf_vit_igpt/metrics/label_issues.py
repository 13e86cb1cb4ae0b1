"""Likely label errors, by confident learning (Northcutt, Jiang and Chuang, 2021)."""

from typing import NamedTuple

import numpy as np
from torch import Tensor


class Suspect(NamedTuple):
    row: int
    given: int
    suggested: int
    margin: float  # the given label's probability, less the suggested one's
    is_likely: bool  # the suggested class is as sure here as on its own images, on average


def rank_label_issues(logits: Tensor, labels: Tensor) -> list[Suspect]:
    """Every image, the most suspect first. `logits` come from models that did not see it."""
    scores, given, rows = logits.softmax(1).numpy(), labels.numpy(), np.arange(len(labels))
    own, counts = scores[rows, given].copy(), np.bincount(given, minlength=scores.shape[1])
    usual = np.where(counts > 0, np.bincount(given, own, scores.shape[1]) / np.maximum(1, counts), np.inf)
    scores[rows, given] = -1
    suggested, margins = scores.argmax(1), own - scores.max(1)
    likely = (margins < 0) & (scores.max(1) >= usual[suggested])
    return [
        Suspect(row, int(given[row]), int(suggested[row]), float(margins[row]), bool(likely[row]))
        for row in margins.argsort(kind="stable").tolist()
    ]
