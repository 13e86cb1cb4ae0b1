"""Where a classifier goes wrong: per-class scores, a confusion matrix and its worst mistakes."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from sklearn.metrics import average_precision_score, confusion_matrix, precision_recall_fscore_support
from torch import Tensor

from ...data.groups import group_numbers
from ...data.origins import image_origins
from ...metrics.calibration import reliability_bins
from ...metrics.classification import split_thresholds
from ...plots.mistakes import plot_confusion_matrix, plot_mistakes
from ...plots.page import Report, Section, join_reports
from ...plots.thresholds import plot_reliability, plot_thresholds
from ..base.image_lists import MAX_TILES, read_row_image, report_images
from .linear_probe import log_losses

REPORT_FILES = ("per_class.json", "mistakes.csv", "mistakes.json", "mistakes.png", "confusion_matrix.png")
_NUM_PLOTTED_BINS = 10


@dataclass(frozen=True, kw_only=True)
class _Predictions:
    """Single-label and multi-label predictions in one form."""

    class_names: Sequence[str]
    thresholds: np.ndarray | None  # of each label of a multi-label model
    scores: np.ndarray  # (images, classes), as are the next two
    is_true: np.ndarray
    is_predicted: np.ndarray
    losses: np.ndarray  # (images,)

    def names_of(self, marks: np.ndarray) -> list[str]:
        return [self.class_names[index] for index in np.flatnonzero(marks).tolist()]

    def describe(self, row: int) -> dict[str, Any]:
        """An image's columns in the table of mistakes. A bar parts several labels, as in a table of labels."""
        return {
            "true": "|".join(self.names_of(self.is_true[row])),
            "predicted": "|".join(self.names_of(self.is_predicted[row])),
            "score": round(float(self.scores[row].max()), 4),
        }


def classification_report(dataset: Dataset, class_names: Sequence[str], logits: Tensor, labels: Tensor) -> Report:
    """`labels` are class ids, or (images, classes) of 0 and 1. In that case thresholds may follow the logits."""
    predictions = _as_predictions(class_names, logits, labels)
    parts = [_report_confusion(predictions), _report_classes(predictions), _report_mistakes(predictions, dataset)]
    return join_reports(parts)


def _as_predictions(class_names: Sequence[str], logits: Tensor, labels: Tensor) -> _Predictions:
    thresholds = None
    if labels.ndim == 2:
        own_logits, thresholds = split_thresholds(logits.numpy(), len(class_names))
        logits = torch.from_numpy(own_logits)
        scores = logits.sigmoid().numpy()
        is_true = labels.numpy() > 0.5
        is_predicted = scores > thresholds
    else:
        class_ids = np.arange(len(class_names))
        scores = logits.softmax(1).numpy()
        is_true = labels.numpy()[:, None] == class_ids
        is_predicted = logits.argmax(1).numpy()[:, None] == class_ids
    return _Predictions(
        class_names=class_names,
        thresholds=thresholds,
        scores=scores,
        is_true=is_true,
        is_predicted=is_predicted,
        losses=log_losses(logits, labels).numpy(),
    )


def _report_confusion(predictions: _Predictions) -> Report:
    if predictions.thresholds is not None:  # each label is a yes-or-no question, and there is no confusion matrix
        is_right = (predictions.scores > 0.5) == predictions.is_true
        confidences = np.maximum(predictions.scores, 1 - predictions.scores)
        bins = reliability_bins(confidences.ravel(), is_right.ravel(), _NUM_PLOTTED_BINS)
        return Report({}, [Section("Reliability", plots=[plot_reliability(*bins)])])

    class_ids = np.arange(len(predictions.class_names))
    counts = confusion_matrix(predictions.is_true.argmax(1), predictions.is_predicted.argmax(1), labels=class_ids)
    matrix = plot_confusion_matrix(counts, predictions.class_names)
    is_right = (predictions.is_true == predictions.is_predicted).all(1)
    bins = reliability_bins(predictions.scores.max(1), is_right, _NUM_PLOTTED_BINS)
    section = Section("Confusion and reliability", plots=[matrix, plot_reliability(*bins)])
    return Report({"confusion_matrix.png": matrix}, [section])


def _describe_label(predictions: _Predictions, thresholds: np.ndarray, index: int) -> dict[str, float]:
    is_true = predictions.is_true[:, index]
    average_precision = average_precision_score(is_true, predictions.scores[:, index]) if is_true.any() else 0.0
    return {"average_precision": float(average_precision), "threshold": float(thresholds[index])}


def _report_classes(predictions: _Predictions) -> Report:
    precision, recall, f1, support = precision_recall_fscore_support(
        predictions.is_true, predictions.is_predicted, zero_division=0
    )
    records = []
    table: list[list[Any]] = [["Class", "Precision", "Recall", "F1", "Images"]]
    if predictions.thresholds is not None:
        table[0][1:1] = ["Average precision", "Threshold"]
    occurs = (predictions.is_true | predictions.is_predicted).any(0)
    for index in np.flatnonzero(occurs).tolist():
        name = predictions.class_names[index]
        scores = {"precision": precision[index], "recall": recall[index], "f1": f1[index]}
        if predictions.thresholds is not None:
            scores = _describe_label(predictions, predictions.thresholds, index) | scores
        records.append({"label": name, **scores, "num_images": int(support[index])})
        table.append([name, *(f"{score:.3f}" for score in scores.values()), int(support[index])])

    weakest_first = [index for index in f1.argsort(kind="stable").tolist() if support[index]]
    plot = plot_thresholds(
        predictions.scores, predictions.is_true, predictions.class_names, weakest_first, predictions.thresholds
    )
    return Report({"per_class.json": records}, [Section("Classes", table=table, plots=[plot])])


def _report_mistakes(predictions: _Predictions, dataset: Dataset) -> Report:
    is_wrong = (predictions.is_true != predictions.is_predicted).any(1)
    wrong_rows = [row for row in np.argsort(-predictions.losses, kind="stable").tolist() if is_wrong[row]]
    groups = group_numbers(dataset)
    rows_by_mistake = defaultdict(list)
    for row in wrong_rows:
        mistake = groups[row], predictions.is_true[row].tobytes(), predictions.is_predicted[row].tobytes()
        rows_by_mistake[mistake].append(row)
    num_alike = {row: len(others) for row, *others in list(rows_by_mistake.values())[:MAX_TILES]}
    shown_rows = list(num_alike)

    summary = f"{len(wrong_rows):,} of {len(is_wrong):,} images are wrong."
    if wrong_rows:
        summary += " The worst come first."
    if any(num_alike.values()):
        summary += " A mistake that recurs within a group gets one thumbnail."

    def caption(row: int) -> str:
        mistake = predictions.describe(row)
        true = mistake["true"] or "nothing"
        predicted = mistake["predicted"] or "nothing"
        text = f"true: {true}\npredicted: {predicted} {mistake['score']:.2f}"
        return f"{text}\nand {num_alike[row]} more like it" if num_alike[row] else text

    details = [predictions.describe(row) for row in wrong_rows]
    listing = report_images("Mistakes", summary, dataset, wrong_rows, details, shown_rows=shown_rows, caption=caption)
    return join_reports([listing, _save_worst_mistakes(predictions, dataset, num_alike, len(wrong_rows))])


def _save_worst_mistakes(
    predictions: _Predictions, dataset: Dataset, num_alike: dict[int, int], num_mistakes: int
) -> Report:
    """The mistakes that have a thumbnail, as JSON and as one image. `num_alike` is by their rows."""
    rows = list(num_alike)
    records = [
        {
            "row": row,
            "split": origin.split,
            "file": origin.file,
            "path": origin.path,
            "true": predictions.names_of(predictions.is_true[row]),
            "predicted": predictions.names_of(predictions.is_predicted[row]),
            "score": float(predictions.scores[row].max()),
            "num_alike": num_alike[row],
        }
        for row, origin in zip(rows, image_origins(dataset, rows), strict=True)
    ]
    sheet = plot_mistakes([read_row_image(dataset, row) for row in rows], records, num_mistakes)
    return Report({"mistakes.json": records, "mistakes.png": sheet}, [])
