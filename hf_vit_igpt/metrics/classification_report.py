"""Where a classifier goes wrong: per-class scores, a confusion matrix and its worst mistakes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support
from torch import Tensor
from torch.nn import functional as F

from ..models.images import read_image, to_pil
from ..outputs.files import Content
from ..plots.mistakes import plot_confusion_matrix, plot_mistakes

_MISTAKES_SHOWN = 24


def classification_report(
    image_at: Callable[[int], Any], names: Sequence[str], logits: Tensor, labels: Tensor
) -> dict[str, Content]:
    """`labels` are class ids, or (images, classes) marks for a multi-label model, which has no confusion matrix."""
    report: dict[str, Content] = {}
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
    examples = {index: image_at(index) for index in wrong[:_MISTAKES_SHOWN]}
    mistakes = [
        {
            "row": index,
            "path": image.get("path") if isinstance(image, dict) else None,
            "true": [names[c] for c in np.flatnonzero(truth[index]).tolist()],
            "predicted": [names[c] for c in np.flatnonzero(chosen[index]).tolist()],
            "score": float(scores[index].max()),
        }
        for index, image in examples.items()
    ]
    shown = [to_pil(read_image(image)) for image in examples.values()]
    return report | {
        "per_class.json": per_class,
        "mistakes.json": mistakes,
        "mistakes.png": plot_mistakes(shown, mistakes),
    }
