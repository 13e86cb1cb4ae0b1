"""Logistic regression on fixed features."""

import warnings
from dataclasses import dataclass

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

INVERSE_STRENGTHS = (0.001, 0.01, 0.1, 1.0, 10.0)
_NEVER = -1e4  # the bias of a class with no training image

Labelled = tuple[np.ndarray, np.ndarray]  # features (images, dimensions) and class ids


@dataclass(frozen=True)
class LinearProbe:
    weight: np.ndarray  # (classes, dimensions), on features as the model gives them
    bias: np.ndarray
    inverse_strength: float

    def accuracy(self, data: Labelled) -> float:
        features, labels = data
        return float(((features @ self.weight.T + self.bias).argmax(1) == labels).mean())


def fit_probe(train: Labelled, validation: Labelled, num_classes: int) -> LinearProbe:
    """Fit on standardised features, and keep the regularisation that does best on `validation`."""
    scaler = StandardScaler().fit(train[0])
    # A feature that is constant but for rounding must not be blown up into a signal.
    scale = np.maximum(scaler.scale_, 1e-4 * np.abs(scaler.mean_))
    standardised = ((train[0] - scaler.mean_) / scale).astype(np.float32)
    regression = LogisticRegression(max_iter=500, warm_start=True)
    probes = []
    for inverse_strength in INVERSE_STRENGTHS:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            regression.set_params(C=inverse_strength).fit(standardised, train[1])
        coefficients, intercepts = regression.coef_ / scale, regression.intercept_
        if len(regression.classes_) == 2:  # scikit-learn keeps only the second class's logit
            coefficients, intercepts = np.pad(coefficients, ((1, 0), (0, 0))), np.pad(intercepts, (1, 0))
        weight, bias = np.zeros((num_classes, len(scale))), np.full(num_classes, _NEVER)
        weight[regression.classes_] = coefficients
        bias[regression.classes_] = intercepts - coefficients @ scaler.mean_
        probes.append(LinearProbe(weight, bias, inverse_strength))
    return max(probes, key=lambda probe: probe.accuracy(validation))
