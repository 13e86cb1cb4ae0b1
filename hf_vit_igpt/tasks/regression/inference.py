"""A regression model's scores and predictions."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ...console import format_number
from ...data.decoding import Decoded
from ...data.rows import ImageRows
from ...metrics.base import LocalMetric
from ...metrics.regression import RegressionScores, mae_interval
from ...plots.page import Report
from ...plots.scores import plot_titled
from ...plots.text import shorten
from ..base.data import Batch
from ..base.inference import Model, TaskInference
from ..base.results import Result, View
from ..image_level.features import features_and_logits
from .report import regression_report

_TARGETS_IN_TITLE = 6
_MIN_USEFUL_R2 = 0.0


def _format_prediction(value: float, interval: list[float] | None) -> str:
    """The numbers have the digits that give the interval's width to about a hundredth, since more would be noise."""
    if interval is None:
        return format_number(value)
    low, high = interval
    if not 0 < high - low < math.inf:
        return f"{format_number(value)} (90%: {format_number(low)} to {format_number(high)})"
    decimals = max(0, 2 - math.floor(math.log10(high - low)))
    return f"{value:,.{decimals}f} (90%: {low:,.{decimals}f} to {high:,.{decimals}f})"


@dataclass(eq=False)
class Regression(Result):
    """The predicted `value` in the target's own unit, and an `interval` that holds the true one nine times in ten.

    A model of several targets has a dict by name for each of the two. `interval` is None for a model that `train` did
    not make. `unfamiliar` flags an out-of-distribution image, for which the interval does not hold.
    """

    value: float | dict[str, float]
    interval: list[float] | dict[str, list[float]] | None = None
    unfamiliar: bool | None = None
    _name: str = "value"  # of a single target

    def _record(self) -> dict[str, Any]:
        return {"value": self.value, "interval": self.interval, "unfamiliar": self.unfamiliar}

    def _describe(self) -> list[tuple[str, str]]:
        """Each target's name, and its prediction in words."""
        values = self.value if isinstance(self.value, dict) else {self._name: self.value}
        intervals = self.interval if isinstance(self.interval, dict) else dict.fromkeys(values, self.interval)
        return [(name, _format_prediction(value, intervals[name])) for name, value in values.items()]

    def plot(self) -> Image.Image:
        lines = [f"{shorten(name, 36)}\n{text}" for name, text in self._describe()[:_TARGETS_IN_TITLE]]
        return plot_titled(self.input, "\n".join(lines))

    def view(self) -> View:
        warning = "This image is unlike those that the model was trained on, so do not trust this prediction."
        return View([("", self.input)], warning=warning if self.unfamiliar else None, values=self._describe())


class RegressionInference(TaskInference):
    def metric(self) -> LocalMetric:
        return RegressionScores(self.config.class_names)

    def postprocess(self, model: Model, outputs: Tensor) -> Tensor:
        """From (images, targets) to (images, targets, 3): each value, and the ends of its interval or NaN."""
        values = outputs.float()
        if model.intervals is None:
            ends = values.new_full((*values.shape, 2), torch.nan)
        else:
            ends = model.intervals(values).to(values.device)
        return torch.cat([values[..., None], ends], dim=-1)

    def summarise(self, logits: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        return logits.flatten(1), batch["labels"]

    @staticmethod
    def confidence_intervals(scores: Mapping[str, Any], groups: np.ndarray) -> dict[str, list[float]]:
        has_several_targets = any(name.startswith("mae/") for name in scores)
        interval = None if has_several_targets else mae_interval(scores["mae"], scores["rmse"], groups)
        return {} if interval is None else {"mae_interval": interval}

    @staticmethod
    def score_warning(split: str, scores: Mapping[str, Any]) -> str | None:
        r2_by_target = {name.removeprefix("r2/"): r2 for name, r2 in scores.items() if name.startswith("r2/")}
        weak = [name for name, r2 in r2_by_target.items() if r2 <= _MIN_USEFUL_R2]
        if not weak and scores["r2"] > _MIN_USEFUL_R2:
            return None
        targets = f" for {', '.join(weak)}" if weak else ""
        return f"On the {split.replace('_', '-')} images the model does no better than their mean would{targets}."

    def report(self, rows: ImageRows, predictions: Tensor, references: Tensor) -> Report:
        by_target = predictions.unflatten(1, (-1, 3))
        return regression_report(rows.source, self.config.class_names, by_target.numpy(), references.numpy())

    def export_facts(self) -> dict[str, Any]:
        return {"output_kind": "values", "labels": self.config.class_names}

    def predict(self, model: Model, images: Sequence[Decoded], **options: Any) -> list[Regression]:
        features, values = features_and_logits(model, self.inputs(model, images))
        unfamiliar = [None] * len(images) if model.ood_detector is None else model.ood_detector(features).tolist()
        predictions = self.postprocess(model, values).tolist()
        return [
            self._result(targets, model.intervals is not None, is_unfamiliar)
            for targets, is_unfamiliar in zip(predictions, unfamiliar, strict=True)
        ]

    def _result(self, targets: list[list[float]], has_interval: bool, is_unfamiliar: bool | None) -> Regression:
        names = self.config.class_names
        if len(names) == 1:
            value, *ends = targets[0]
            return Regression(value, ends if has_interval else None, is_unfamiliar, _name=names[0])
        values = {name: value for name, (value, *_) in zip(names, targets, strict=True)}
        intervals = {name: ends for name, (_, *ends) in zip(names, targets, strict=True)}
        return Regression(values, intervals if has_interval else None, is_unfamiliar)
