"""Scores of classifiers. `add_batch` takes logits, (images, classes)."""

from typing import Any

import numpy as np
import torch
from datasets import List, Value
from sklearn.metrics import average_precision_score, f1_score

from .base import LocalMetric

_RANKS_KEPT = 5


class Accuracy(LocalMetric):
    """Top-1 and top-5 accuracy, and F1 averaged over the classes that occur in the references."""

    inputs = {"predictions": List(Value("int32")), "references": Value("int32")}

    def add_batch(self, *, predictions: Any = None, references: Any = None, **kwargs: Any) -> None:
        """Keeps each image's likeliest classes, not all its logits."""
        ranked = torch.as_tensor(predictions).argsort(dim=-1, descending=True, stable=True)[:, : _RANKS_KEPT + 1]
        super().add_batch(predictions=ranked.tolist(), references=torch.as_tensor(references).tolist())

    def _compute(self, predictions: Any, references: Any) -> dict[str, float]:
        ranked, truth = np.array(predictions), np.array(references)
        hits = ranked == truth[:, None]
        scores = {
            "accuracy": float(hits[:, 0].mean()),
            "macro_f1": float(f1_score(truth, ranked[:, 0], labels=np.unique(truth), average="macro")),
        }
        if ranked.shape[1] > _RANKS_KEPT:  # with five classes or fewer it would always be 1
            scores["top5_accuracy"] = float(hits[:, :_RANKS_KEPT].any(1).mean())
        return scores


class MultiLabelScores(LocalMetric):
    """At a threshold of one half: the fraction of images with every label right, and F1. Also mAP."""

    inputs = {"predictions": List(Value("float32")), "references": List(Value("float32"))}

    def _compute(self, predictions: Any, references: Any) -> dict[str, float]:
        logits, truth = np.array(predictions), np.array(references) > 0.5
        chosen, present = logits > 0, np.flatnonzero(truth.any(0))
        scores = {
            "accuracy": float((chosen == truth).all(1).mean()),
            "micro_f1": float(f1_score(truth.ravel(), chosen.ravel(), zero_division=0)),
        }
        if len(present):
            scores["macro_f1"] = float(np.mean([f1_score(truth[:, c], chosen[:, c]) for c in present]))
            scores["map"] = float(np.mean([average_precision_score(truth[:, c], logits[:, c]) for c in present]))
        return scores
