"""Where a classifier goes wrong: per-class scores, a confusion matrix and its worst mistakes."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from scipy.sparse import csc_array, csr_array
from scipy.special import expit
from sklearn.metrics import average_precision_score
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
_NUM_KEPT_CLASSES = 100  # of an image; any other has a score under 0.01, the lowest threshold that is plotted
_NUM_PLOTTED_CLASSES = 12


@dataclass(frozen=True, kw_only=True)
class _Predictions:
    """Single-label and multi-label predictions in one form. It is sparse, since there may be thousands of classes."""

    class_names: Sequence[str]
    thresholds: np.ndarray | None  # of each label of a multi-label model
    scores: csc_array  # (images, classes), as are the next two
    is_true: csr_array
    is_predicted: csr_array
    top_scores: np.ndarray  # (images,)
    losses: np.ndarray  # (images,)

    def names_of(self, marks: csr_array, row: int) -> tuple[str, ...]:
        class_ids = marks.indices[marks.indptr[row] : marks.indptr[row + 1]]
        return tuple(self.class_names[index] for index in class_ids.tolist())

    def of_classes(self, class_ids: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """The scores and the truth, each (images, these classes)."""
        return self.scores[:, class_ids].toarray(), self.is_true[:, class_ids].toarray()

    def describe(self, row: int) -> dict[str, Any]:
        """An image's columns in the table of mistakes. A bar parts several labels, as in a table of labels."""
        return {
            "true": "|".join(self.names_of(self.is_true, row)),
            "predicted": "|".join(self.names_of(self.is_predicted, row)),
            "score": round(float(self.top_scores[row]), 4),
        }


def keep_likeliest_classes(logits: Tensor, labels: Tensor) -> Tensor:
    """For each image of a single-label model: its loss, its prediction, its likeliest classes, and their scores."""
    scores, class_ids = logits.softmax(1).topk(min(_NUM_KEPT_CLASSES, logits.shape[1]))
    return torch.column_stack([log_losses(logits, labels), logits.argmax(1), class_ids, scores])


def classification_report(dataset: Dataset, class_names: Sequence[str], outputs: Tensor, labels: Tensor) -> Report:
    """With class ids as `labels`, `outputs` are from `keep_likeliest_classes`.

    With (images, classes) of 0 and 1, they are the logits, which the thresholds may follow.
    """
    read = _read_multi_label if labels.ndim == 2 else _read_single_label
    predictions = read(class_names, outputs.numpy(), labels.numpy())
    parts = [_report_confusion(predictions), _report_classes(predictions), _report_mistakes(predictions, dataset)]
    return join_reports(parts)


def _read_multi_label(class_names: Sequence[str], outputs: np.ndarray, labels: np.ndarray) -> _Predictions:
    logits, thresholds = split_thresholds(outputs, len(class_names))
    scores = expit(logits)
    return _Predictions(
        class_names=class_names,
        thresholds=thresholds,
        scores=csc_array(scores),
        is_true=csr_array(labels > 0.5),
        is_predicted=csr_array(scores > thresholds),
        top_scores=scores.max(1),
        losses=log_losses(torch.from_numpy(logits), torch.from_numpy(labels)).numpy(),
    )


def _read_single_label(class_names: Sequence[str], outputs: np.ndarray, labels: np.ndarray) -> _Predictions:
    shape = len(labels), len(class_names)
    rows = np.arange(len(labels))
    predicted = outputs[:, 1].astype(int)
    class_ids, scores = np.split(outputs[:, 2:], 2, axis=1)  # each (images, kept classes)
    positions = rows.repeat(scores.shape[1]), class_ids.ravel().astype(int)
    marks = np.ones(len(labels), bool)
    return _Predictions(
        class_names=class_names,
        thresholds=None,
        scores=csc_array((scores.ravel(), positions), shape),
        is_true=csr_array((marks, (rows, labels)), shape),
        is_predicted=csr_array((marks, (rows, predicted)), shape),
        top_scores=scores[:, 0],
        losses=outputs[:, 0],
    )


def _report_confusion(predictions: _Predictions) -> Report:
    if predictions.thresholds is not None:  # each label is a yes-or-no question, and there is no confusion matrix
        scores = predictions.scores.toarray()
        is_right = (scores > 0.5) == predictions.is_true.toarray()
        bins = reliability_bins(np.maximum(scores, 1 - scores).ravel(), is_right.ravel(), _NUM_PLOTTED_BINS)
        return Report({}, [Section("Reliability", plots=[plot_reliability(*bins)])])

    true = predictions.is_true.indices  # one class for each image
    predicted = predictions.is_predicted.indices
    matrix = plot_confusion_matrix(true, predicted, predictions.class_names)
    bins = reliability_bins(predictions.top_scores, true == predicted, _NUM_PLOTTED_BINS)
    section = Section("Confusion and reliability", plots=[matrix, plot_reliability(*bins)])
    return Report({"confusion_matrix.png": matrix}, [section])


def _describe_label(predictions: _Predictions, thresholds: np.ndarray, index: int) -> dict[str, float]:
    scores, is_true = predictions.of_classes([index])
    average_precision = average_precision_score(is_true[:, 0], scores[:, 0]) if is_true.any() else 0.0
    return {"average_precision": float(average_precision), "threshold": float(thresholds[index])}


def _report_classes(predictions: _Predictions) -> Report:
    support = predictions.is_true.sum(0)
    num_predicted = predictions.is_predicted.sum(0)
    num_right = (predictions.is_true * predictions.is_predicted).sum(0)
    precision = num_right / num_predicted.clip(min=1)
    recall = num_right / support.clip(min=1)
    f1 = 2 * num_right / (support + num_predicted).clip(min=1)
    records = []
    table: list[list[Any]] = [["Class", "Precision", "Recall", "F1", "Images"]]
    if predictions.thresholds is not None:
        table[0][1:1] = ["Average precision", "Threshold"]
    for index in np.flatnonzero(support + num_predicted).tolist():
        name = predictions.class_names[index]
        scores = {"precision": precision[index], "recall": recall[index], "f1": f1[index]}
        if predictions.thresholds is not None:
            scores = _describe_label(predictions, predictions.thresholds, index) | scores
        records.append({"label": name, **scores, "num_images": int(support[index])})
        table.append([name, *(f"{score:.3f}" for score in scores.values()), int(support[index])])

    weakest_first = [index for index in f1.argsort(kind="stable").tolist() if support[index]]
    shown = weakest_first[:_NUM_PLOTTED_CLASSES]
    names = [predictions.class_names[index] for index in shown]
    thresholds = None if predictions.thresholds is None else predictions.thresholds[shown]
    plot = plot_thresholds(*predictions.of_classes(shown), names, thresholds, shows_all=shown == weakest_first)
    return Report({"per_class.json": records}, [Section("Classes", table=table, plots=[plot])])


def _report_mistakes(predictions: _Predictions, dataset: Dataset) -> Report:
    is_wrong = (predictions.is_true != predictions.is_predicted).sum(1) > 0
    wrong_rows = [row for row in np.argsort(-predictions.losses, kind="stable").tolist() if is_wrong[row]]
    groups = group_numbers(dataset)
    rows_by_mistake = defaultdict(list)
    for row in wrong_rows:
        true = predictions.names_of(predictions.is_true, row)
        predicted = predictions.names_of(predictions.is_predicted, row)
        rows_by_mistake[groups[row], true, predicted].append(row)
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
            "true": list(predictions.names_of(predictions.is_true, row)),
            "predicted": list(predictions.names_of(predictions.is_predicted, row)),
            "score": float(predictions.top_scores[row]),
            "num_alike": num_alike[row],
        }
        for row, origin in zip(rows, image_origins(dataset, rows), strict=True)
    ]
    sheet = plot_mistakes([read_row_image(dataset, row) for row in rows], records, num_mistakes)
    return Report({"mistakes.json": records, "mistakes.png": sheet}, [])
