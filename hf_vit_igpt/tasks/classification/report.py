"""Where a classifier goes wrong: per-class scores, a confusion matrix and its worst mistakes."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import numpy as np
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support
from torch import Tensor

from ...metrics.calibration import reliability_bins
from ...models.images import read_image, to_pil
from ...outputs.files import Content
from ...plots.mistakes import plot_confusion_matrix, plot_mistakes
from ...plots.page import Report, Section, Tile, thumbnail
from ...plots.thresholds import plot_reliability, plot_thresholds
from .linear_probe import log_losses

REPORT_FILES = ("per_class.json", "mistakes.json", "mistakes.png", "confusion_matrix.png")
_MAX_MISTAKES_SHOWN = 24
_NUM_PLOTTED_BINS = 10


@dataclass(frozen=True, kw_only=True)
class _Predictions:
    """Single-label and multi-label predictions in one form. The arrays but `losses` are (images, classes)."""

    class_names: Sequence[str]
    is_multi_label: bool
    scores: np.ndarray
    is_true: np.ndarray
    is_predicted: np.ndarray
    losses: np.ndarray

    def names_of(self, marks: np.ndarray) -> list[str]:
        return [self.class_names[index] for index in np.flatnonzero(marks).tolist()]


def classification_report(
    image_at: Callable[[int], Any], class_names: Sequence[str], logits: Tensor, labels: Tensor, groups: np.ndarray
) -> Report:
    """`labels` are class ids, or (images, classes) of 0 and 1 for multi-label data."""
    predictions = _as_predictions(class_names, logits, labels)
    parts = [
        _report_confusion(predictions),
        _report_classes(predictions),
        _report_mistakes(predictions, image_at, groups),
    ]
    files = {name: content for part in parts for name, content in part.files.items()}
    return Report(files, [section for part in parts for section in part.sections])


def _as_predictions(class_names: Sequence[str], logits: Tensor, labels: Tensor) -> _Predictions:
    is_multi_label = labels.ndim == 2
    if is_multi_label:
        scores = logits.sigmoid().numpy()
        is_true = labels.numpy() > 0.5
        is_predicted = logits.numpy() > 0
    else:
        class_ids = np.arange(len(class_names))
        scores = logits.softmax(1).numpy()
        is_true = labels.numpy()[:, None] == class_ids
        is_predicted = logits.argmax(1).numpy()[:, None] == class_ids
    return _Predictions(
        class_names=class_names,
        is_multi_label=is_multi_label,
        scores=scores,
        is_true=is_true,
        is_predicted=is_predicted,
        losses=log_losses(logits, labels).numpy(),
    )


def _report_confusion(predictions: _Predictions) -> Report:
    is_right = predictions.is_true == predictions.is_predicted
    if predictions.is_multi_label:  # each label is a yes-or-no question, and there is no confusion matrix
        confidences = np.maximum(predictions.scores, 1 - predictions.scores)
        bins = reliability_bins(confidences.ravel(), is_right.ravel(), _NUM_PLOTTED_BINS)
        return Report({}, [Section("Reliability", plots=[plot_reliability(*bins)])])

    class_ids = np.arange(len(predictions.class_names))
    counts = confusion_matrix(predictions.is_true.argmax(1), predictions.is_predicted.argmax(1), labels=class_ids)
    matrix = plot_confusion_matrix(counts, predictions.class_names)
    bins = reliability_bins(predictions.scores.max(1), is_right.all(1), _NUM_PLOTTED_BINS)
    section = Section("Confusion and reliability", plots=[matrix, plot_reliability(*bins)])
    return Report({"confusion_matrix.png": matrix}, [section])


def _report_classes(predictions: _Predictions) -> Report:
    precision, recall, f1, support = precision_recall_fscore_support(
        predictions.is_true, predictions.is_predicted, zero_division=0
    )
    records = []
    table: list[list[Any]] = [["Class", "Precision", "Recall", "F1", "Images"]]
    occurs = (predictions.is_true | predictions.is_predicted).any(0)
    for index in np.flatnonzero(occurs).tolist():
        name = predictions.class_names[index]
        scores = {"precision": precision[index], "recall": recall[index], "f1": f1[index]}
        records.append({"label": name, **scores, "num_images": int(support[index])})
        table.append([name, *(f"{score:.3f}" for score in scores.values()), int(support[index])])

    weakest_first = [index for index in f1.argsort(kind="stable").tolist() if support[index]]
    plot = plot_thresholds(predictions.scores, predictions.is_true, predictions.class_names, weakest_first)
    return Report({"per_class.json": records}, [Section("Classes", table=table, plots=[plot])])


def _report_mistakes(predictions: _Predictions, image_at: Callable[[int], Any], groups: np.ndarray) -> Report:
    is_wrong = (predictions.is_true != predictions.is_predicted).any(1)
    wrong_rows = [row for row in np.argsort(-predictions.losses, kind="stable").tolist() if is_wrong[row]]
    rows_by_mistake = defaultdict(list)  # the same mistake within a group is shown once
    for row in wrong_rows:
        mistake = groups[row], predictions.is_true[row].tobytes(), predictions.is_predicted[row].tobytes()
        rows_by_mistake[mistake].append(row)

    records = []
    images = []
    for row, *alike_rows in list(rows_by_mistake.values())[:_MAX_MISTAKES_SHOWN]:
        image = image_at(row)
        images.append(to_pil(read_image(image)))
        records.append(
            {
                "row": row,
                "path": image.get("path") if isinstance(image, dict) else None,
                "true": predictions.names_of(predictions.is_true[row]),
                "predicted": predictions.names_of(predictions.is_predicted[row]),
                "score": float(predictions.scores[row].max()),
                "num_alike": len(alike_rows),
            }
        )

    summary = f"{len(wrong_rows):,} of {len(is_wrong):,} images are wrong."
    if wrong_rows:
        summary += " The worst come first."
    tiles = [Tile(thumbnail(image), _caption(record)) for image, record in zip(images, records, strict=True)]
    files: dict[str, Content] = {"mistakes.json": records, "mistakes.png": plot_mistakes(images, records)}
    return Report(files, [Section("Mistakes", [summary], strips=[("", tiles)])])


def _caption(mistake: dict[str, Any]) -> str:
    name = "/".join(PurePath(mistake["path"]).parts[-2:]) if mistake["path"] else f"row {mistake['row']}"
    true = ", ".join(mistake["true"]) or "nothing"
    predicted = ", ".join(mistake["predicted"]) or "nothing"
    lines = [name, f"true: {true}", f"predicted: {predicted} {mistake['score']:.2f}"]
    if mistake["num_alike"]:
        lines.append(f"and {mistake['num_alike']} more like it")
    return "\n".join(lines)
