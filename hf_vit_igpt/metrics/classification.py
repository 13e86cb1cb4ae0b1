"""Scores of classifiers. `add_batch` takes logits, (images, classes)."""

from typing import Any

import numpy as np
import torch
from datasets import List, Value
from scipy.special import expit
from sklearn.metrics import average_precision_score, f1_score
from torch.nn import functional as F

from ..models.calibration import DEFAULT_THRESHOLD
from .base import LocalMetric
from .calibration import calibration_error

_TOP_K = 5


class Accuracy(LocalMetric):
    """Top-1 and top-5 accuracy, log loss and calibration error; recall and F1 averaged over the references' classes."""

    inputs = {"predictions": List(Value("float64")), "references": Value("int32")}

    def add_batch(self, *, predictions: Any = None, references: Any = None, **kwargs: Any) -> None:
        """Keeps each image's loss, its highest probability and its likeliest classes, not all its logits."""
        logits = torch.as_tensor(predictions).double()
        labels = torch.as_tensor(references)
        losses = F.cross_entropy(logits, labels, reduction="none")
        confidences = logits.softmax(1).amax(1)
        likeliest = logits.argsort(dim=-1, descending=True, stable=True)[:, : _TOP_K + 1]
        rows = torch.column_stack([losses, confidences, likeliest])
        super().add_batch(predictions=rows.tolist(), references=labels.tolist())

    def _compute(self, predictions: Any, references: Any) -> dict[str, float]:
        rows = np.array(predictions)
        labels = np.array(references)
        losses = rows[:, 0]
        confidences = rows[:, 1]
        likeliest = rows[:, 2:].astype(int)  # (images, up to 6)
        is_hit = likeliest == labels[:, None]
        is_right = is_hit[:, 0]
        present_classes = np.unique(labels)
        recalls = [is_right[labels == label].mean() for label in present_classes]
        scores = {
            "accuracy": float(is_right.mean()),
            "balanced_accuracy": float(np.mean(recalls)),
            "macro_f1": float(f1_score(labels, likeliest[:, 0], labels=present_classes, average="macro")),
        }
        if likeliest.shape[1] > _TOP_K:  # with five classes or fewer it would always be 1
            scores["top5_accuracy"] = float(is_hit[:, :_TOP_K].any(1).mean())
        scores["log_loss"] = float(losses.mean())
        scores["calibration_error"] = calibration_error(confidences, is_right)
        return scores


class MultiLabelScores(LocalMetric):
    """Mean average precision; and, at each label's threshold, F1 and the fraction of images with every label right.

    A row of predictions has the labels' logits, which their thresholds may follow; the default is one half.
    Balanced accuracy, log loss and calibration error take each label as a yes-or-no question of its own.
    """

    inputs = {"predictions": List(Value("float32")), "references": List(Value("float32"))}

    def _compute(self, predictions: Any, references: Any) -> dict[str, float]:
        is_true = np.array(references) > 0.5  # (images, labels)
        logits, thresholds = split_thresholds(np.array(predictions), is_true.shape[1])
        is_predicted = expit(logits) > thresholds
        is_right = is_predicted == is_true
        balanced_accuracies = [_balanced_accuracy(*columns) for columns in zip(is_true.T, is_right.T, strict=True)]
        present_labels = np.flatnonzero(is_true.any(0))
        precisions = [average_precision_score(is_true[:, label], logits[:, label]) for label in present_labels]
        scores = {
            "map": float(np.mean(precisions or 0)),  # as in scikit-learn, it is 0 where no image has a label
            "accuracy": float(is_right.all(1).mean()),
            "balanced_accuracy": float(np.mean(balanced_accuracies)),
            "micro_f1": float(f1_score(is_true.ravel(), is_predicted.ravel(), zero_division=0)),
        }
        if len(present_labels):
            f1_scores = [f1_score(is_true[:, label], is_predicted[:, label]) for label in present_labels]
            scores["macro_f1"] = float(np.mean(f1_scores))
        wrong_answer_logits = np.where(is_true, -logits, logits)
        scores["log_loss"] = float(np.logaddexp(0, wrong_answer_logits).mean())
        is_likelier_right = (logits > 0) == is_true
        scores["calibration_error"] = calibration_error(expit(np.abs(logits)).ravel(), is_likelier_right.ravel())
        return scores


def split_thresholds(predictions: np.ndarray, num_labels: int) -> tuple[np.ndarray, np.ndarray]:
    """The logits of a multi-label model, (images, labels), and each label's threshold for their sigmoids."""
    if predictions.shape[1] == num_labels:
        return predictions, np.full(num_labels, DEFAULT_THRESHOLD)
    return predictions[:, :num_labels], predictions[0, num_labels:]


def _balanced_accuracy(is_true: np.ndarray, is_right: np.ndarray) -> float:
    """Of one label: the mean of the recall of "yes" and that of "no", as far as each occurs."""
    return float(np.mean([is_right[is_true == answer].mean() for answer in np.unique(is_true)]))
