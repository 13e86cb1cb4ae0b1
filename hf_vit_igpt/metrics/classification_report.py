"""Where a classifier goes wrong: per-class scores, a confusion matrix and its worst mistakes."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support
from torch import Tensor
from torch.nn import functional as F

from ..models.images import read_image, to_pil
from ..plots.mistakes import plot_confusion_matrix, plot_mistakes
from ..plots.page import Report, Section, Tile, thumbnail
from ..plots.thresholds import plot_reliability, plot_thresholds
from .calibration import reliability

_MISTAKES_SHOWN = 24


def classification_report(
    image_at: Callable[[int], Any], names: Sequence[str], logits: Tensor, labels: Tensor, groups: np.ndarray
) -> Report:
    """`labels` are class ids, or (images, classes) marks for a multi-label model, which has no confusion matrix."""
    report: dict[str, Any] = {}
    if labels.ndim == 2:
        truth, chosen = labels.numpy() > 0.5, logits.numpy() > 0
        losses = F.binary_cross_entropy_with_logits(logits, labels, reduction="none").sum(1)
        scores = logits.sigmoid().numpy()
    else:
        ids = np.arange(len(names))
        truth, chosen = labels.numpy()[:, None] == ids, logits.argmax(1).numpy()[:, None] == ids
        losses = F.cross_entropy(logits, labels, reduction="none")
        scores = logits.softmax(1).numpy()
        counts = confusion_matrix(truth.argmax(1), chosen.argmax(1), labels=ids)
        report["confusion_matrix.png"] = plot_confusion_matrix(counts, names)

    precision, recall, f1, support = precision_recall_fscore_support(truth, chosen, zero_division=0)
    per_class = [
        {"label": names[c], "precision": precision[c], "recall": recall[c], "f1": f1[c], "num_images": int(support[c])}
        for c in np.flatnonzero((truth | chosen).any(0)).tolist()
    ]
    wrong = [index for index in losses.argsort(descending=True).tolist() if (truth[index] != chosen[index]).any()]
    alike = defaultdict(list)  # the same mistake within a group is shown once
    for index in wrong:
        alike[groups[index], truth[index].tobytes(), chosen[index].tobytes()].append(index)
    repeats = {rows[0]: len(rows) - 1 for rows in list(alike.values())[:_MISTAKES_SHOWN]}
    examples = {index: image_at(index) for index in repeats}
    mistakes = [
        {
            "row": index,
            "path": image.get("path") if isinstance(image, dict) else None,
            "true": [names[c] for c in np.flatnonzero(truth[index]).tolist()],
            "predicted": [names[c] for c in np.flatnonzero(chosen[index]).tolist()],
            "score": float(scores[index].max()),
            "num_alike": repeats[index],
        }
        for index, image in examples.items()
    ]
    shown = [to_pil(read_image(image)) for image in examples.values()]
    report |= {"per_class.json": per_class, "mistakes.json": mistakes, "mistakes.png": plot_mistakes(shown, mistakes)}

    is_multi = labels.ndim == 2
    said = np.maximum(scores, 1 - scores).ravel() if is_multi else scores.max(1)
    right = (truth == chosen).ravel() if is_multi else (truth == chosen).all(1)
    weakest = [index for index in f1.argsort(kind="stable").tolist() if support[index]]
    table = [
        [row["label"], *(f"{row[key]:.3f}" for key in ("precision", "recall", "f1")), row["num_images"]]
        for row in per_class
    ]
    matrix = [report["confusion_matrix.png"]] if not is_multi else []
    sections = [
        Section("Confusion and reliability", plots=[*matrix, plot_reliability(*reliability(said, right, 10))]),
        Section(
            "Classes",
            table=[["Class", "Precision", "Recall", "F1", "Images"], *table],
            plots=[plot_thresholds(scores, truth, names, weakest)],
        ),
        Section(
            "Mistakes",
            [f"{len(wrong):,} of {len(truth):,} images are wrong." + " The worst come first." * bool(wrong)],
            strips=[
                ("", [Tile(thumbnail(image), _caption(each)) for image, each in zip(shown, mistakes, strict=True)])
            ],
        ),
    ]
    return Report(report, sections)


def _caption(mistake: dict[str, Any]) -> str:
    name = "/".join(PurePath(mistake["path"]).parts[-2:]) if mistake["path"] else f"row {mistake['row']}"
    true, said = (", ".join(mistake[key]) or "nothing" for key in ("true", "predicted"))
    alike = f"\nand {mistake['num_alike']} more like it" * bool(mistake["num_alike"])
    return f"{name}\ntrue: {true}\nsaid: {said} {mistake['score']:.2f}{alike}"
