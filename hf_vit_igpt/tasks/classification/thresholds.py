"""Each label's threshold, for a multi-label model."""

import torch
from torch import Tensor

from ...models.calibration import LabelThresholds

_CANDIDATE_LOGITS = torch.linspace(-4, 4, 81)  # scores from 0.02 to 0.98
_BANDWIDTH = 0.25  # in logits
_MIN_EXAMPLES = 3  # both with the label and without it
_TOLERANCE = 0.005  # of F1


def _smoothed_f1(logits: Tensor, is_true: Tensor) -> Tensor:
    """One label's F1 at each candidate.

    An image close to a threshold counts partly on either side. The plain F1 of a rare label jumps with every image,
    and its maximum lies right beside one of them.
    """
    is_predicted = torch.sigmoid((logits - _CANDIDATE_LOGITS[:, None]) / _BANDWIDTH)  # (candidates, images)
    true_positives = is_predicted[:, is_true].sum(1)
    return 2 * true_positives / (is_predicted.sum(1) + is_true.sum())


def fit_thresholds(logits: Tensor, labels: Tensor) -> LabelThresholds:
    """The thresholds with the best F1 on held-out predictions. Both arguments are (images, labels).

    Of thresholds that are about equally good, a label gets the nearest to one half. A label with too few examples
    keeps one half.
    """
    fitted = LabelThresholds(logits.shape[1])
    for label, is_true in enumerate(labels.T > 0.5):
        if min(is_true.sum(), (~is_true).sum()) < _MIN_EXAMPLES:
            continue
        f1_scores = _smoothed_f1(logits[:, label].float(), is_true)
        best = _CANDIDATE_LOGITS[f1_scores >= f1_scores.max() - _TOLERANCE]
        if len(best):  # there is none after a run that diverged
            fitted.thresholds[label] = best[best.abs().argmin()].sigmoid()
    return fitted
