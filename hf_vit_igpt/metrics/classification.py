"""Scores of classifiers. `add_batch` takes logits, (images, classes)."""

from typing import Any

import numpy as np
import torch
from datasets import List, Value
from scipy.special import expit
from sklearn.metrics import average_precision_score, f1_score
from torch import Tensor
from torch.nn import functional as F

from ..models.calibration import DEFAULT_THRESHOLD
from .base import LocalMetric
from .calibration import calibration_error

_TOP_K = 5


class Accuracy(LocalMetric):
    """Top-1 and top-5 accuracy, log loss and calibration error; recall and F1 averaged over the references' classes."""

    inputs = {"predictions": List(Value("float64")), "references": Value("int32")}

    def add_batch(self, *, predictions: Any = None, references: Any = None, **kwargs: Any) -> None:
        """Keeps a few numbers for each image, and not all its logits."""
        self.add_tensors(torch.as_tensor(predictions), torch.as_tensor(references))

    def add_tensors(self, predictions: Tensor, references: Tensor) -> None:
        logits = predictions.cpu().double()
        labels = references.cpu().long()
        log_probabilities = logits.log_softmax(1)
        losses = F.nll_loss(log_probabilities, labels, reduction="none")
        confidences = log_probabilities.amax(1).exp()
        num_classes = torch.full_like(labels, logits.shape[1])
        rows = torch.column_stack([losses, confidences, logits.argmax(1), _rank_labels(logits, labels), num_classes])
        super().add_batch(predictions=rows.tolist(), references=labels.tolist())

    def _compute(self, predictions: Any, references: Any) -> dict[str, float]:
        losses, confidences, predicted, ranks, num_classes = np.array(predictions).T
        labels = np.array(references)
        is_right = predicted == labels
        present_classes, class_of_row = np.unique(labels, return_inverse=True)
        recalls = np.bincount(class_of_row, is_right) / np.bincount(class_of_row)
        scores = {
            "accuracy": float(is_right.mean()),
            "balanced_accuracy": float(recalls.mean()),
            "macro_f1": float(f1_score(labels, predicted.astype(int), labels=present_classes, average="macro")),
        }
        if num_classes[0] > _TOP_K:  # with five classes or fewer it would always be 1
            scores["top5_accuracy"] = float((ranks < _TOP_K).mean())
        scores["log_loss"] = float(losses.mean())
        scores["calibration_error"] = calibration_error(confidences, is_right)
        return scores


def _rank_labels(logits: Tensor, labels: Tensor) -> Tensor:
    """How many classes come before each image's own. Of equal ones, the lower id comes first, as in `predict`."""
    own_logits = logits.gather(1, labels[:, None])
    has_lower_id = torch.arange(logits.shape[1]) < labels[:, None]
    comes_after = torch.where(has_lower_id, logits < own_logits, logits <= own_logits)  # false for NaN
    return logits.shape[1] - comes_after.sum(1)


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
