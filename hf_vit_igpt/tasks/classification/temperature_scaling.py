"""Temperature scaling (Guo et al., 2017): one divisor of the logits that makes the scores well calibrated."""

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from torch import Tensor, nn
from torch.nn import functional as F

from ...data.rows import sample_rows
from ...metrics.calibration import effective_sample_size

_MIN_GROUPS = 12  # fewer held-out groups say too little to fit a temperature
_PRIOR_STD = 0.25  # of the temperature's logarithm
# With thousands of classes, a sample of the images is enough to fit one number.
_MAX_LOGITS = 2_000_000
_MIN_SAMPLED_IMAGES = 1000
_LOG_TEMPERATURE_BOUNDS = (-2.5, 2.5)


def fit_temperature(logits: Tensor, labels: Tensor, groups: np.ndarray | None = None, prior: float = 1.0) -> float:
    """The most probable temperature, given held-out predictions and a log-normal prior around `prior`."""
    num_samples = len(logits) if groups is None else effective_sample_size(groups)
    if num_samples < _MIN_GROUPS:
        return prior
    # If no image is wrong, the temperature would sharpen without limit. Platt's label smoothing prevents that.
    smoothing = 1 / (num_samples + 2)
    rows = sample_rows(len(logits), max(_MIN_SAMPLED_IMAGES, _MAX_LOGITS // logits.shape[1]))
    logits = logits[rows]
    labels = labels[rows]

    def negative_log_posterior(log_temperature: float) -> float:
        scaled_logits = logits.double() / np.exp(log_temperature)
        if labels.ndim == 2:
            targets = torch.lerp(labels.double(), 1 - labels.double(), smoothing)
            loss = F.binary_cross_entropy_with_logits(scaled_logits, targets) * labels.shape[1]
        else:
            loss = F.cross_entropy(scaled_logits, labels, label_smoothing=smoothing)
        prior_loss = ((log_temperature - np.log(prior)) / _PRIOR_STD) ** 2 / 2
        return num_samples * float(loss) + prior_loss

    best = minimize_scalar(negative_log_posterior, bounds=_LOG_TEMPERATURE_BOUNDS, method="bounded")
    return float(np.exp(best.x))


@torch.no_grad()
def apply_temperature(classifier: nn.Module, temperature: float) -> None:
    """Divide the layer's weights, so that `pipeline` and every export give the calibrated scores too."""
    for parameter in classifier.parameters():
        parameter.div_(temperature)
