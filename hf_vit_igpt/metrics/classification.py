"""Scores of classifiers. `add_batch` takes logits, (images, classes)."""

from typing import Any

import numpy as np
import torch
from datasets import List, Value
from scipy.special import expit
from sklearn.metrics import average_precision_score, f1_score
from torch.nn import functional as F

from .base import LocalMetric
from .calibration import calibration_error

_RANKS_KEPT = 5


class Accuracy(LocalMetric):
    """Top-1 and top-5 accuracy, log loss and calibration error; recall and F1 averaged over the references' classes."""

    inputs = {"predictions": List(Value("float64")), "references": Value("int32")}

    def add_batch(self, *, predictions: Any = None, references: Any = None, **kwargs: Any) -> None:
        """Keeps each image's loss, its highest probability and its likeliest classes, not all its logits."""
        logits, truth = torch.as_tensor(predictions).double(), torch.as_tensor(references)
        ranked = logits.argsort(dim=-1, descending=True, stable=True)[:, : _RANKS_KEPT + 1]
        rows = torch.column_stack([F.cross_entropy(logits, truth, reduction="none"), logits.softmax(1).amax(1), ranked])
        super().add_batch(predictions=rows.tolist(), references=truth.tolist())

    def _compute(self, predictions: Any, references: Any) -> dict[str, float]:
        rows, truth = np.array(predictions), np.array(references)
        ranked, present = rows[:, 2:].astype(int), np.unique(truth)
        hits = ranked == truth[:, None]
        scores = {
            "accuracy": float(hits[:, 0].mean()),
            "balanced_accuracy": float(np.mean([hits[truth == each, 0].mean() for each in present])),
            "macro_f1": float(f1_score(truth, ranked[:, 0], labels=present, average="macro")),
        }
        if ranked.shape[1] > _RANKS_KEPT:  # with five classes or fewer it would always be 1
            scores["top5_accuracy"] = float(hits[:, :_RANKS_KEPT].any(1).mean())
        return scores | {
            "log_loss": float(rows[:, 0].mean()),
            "calibration_error": calibration_error(rows[:, 1], hits[:, 0]),
        }


class MultiLabelScores(LocalMetric):
    """At a threshold of one half: the fraction of images with every label right, and F1. Also mAP.

    Balanced accuracy, log loss and calibration error take each label as a yes-or-no question of its own.
    """

    inputs = {"predictions": List(Value("float32")), "references": List(Value("float32"))}

    def _compute(self, predictions: Any, references: Any) -> dict[str, float]:
        logits, truth = np.array(predictions), np.array(references) > 0.5
        chosen, present = logits > 0, np.flatnonzero(truth.any(0))
        right = chosen == truth
        recalls = [
            np.mean([right[truth[:, c] == kind, c].mean() for kind in set(truth[:, c])]) for c in range(len(truth.T))
        ]
        scores = {
            "accuracy": float(right.all(1).mean()),
            "balanced_accuracy": float(np.mean(recalls)),
            "micro_f1": float(f1_score(truth.ravel(), chosen.ravel(), zero_division=0)),
        }
        if len(present):
            scores["macro_f1"] = float(np.mean([f1_score(truth[:, c], chosen[:, c]) for c in present]))
            scores["map"] = float(np.mean([average_precision_score(truth[:, c], logits[:, c]) for c in present]))
        return scores | {
            "log_loss": float(np.logaddexp(0, np.where(truth, -logits, logits)).mean()),
            "calibration_error": calibration_error(expit(np.abs(logits)).ravel(), right.ravel()),
        }
