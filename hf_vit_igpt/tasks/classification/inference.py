"""A classifier's scores and predictions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ...data.decoding import Decoded
from ...data.labels import format_list
from ...data.rows import ImageRows
from ...metrics.base import LocalMetric
from ...metrics.calibration import wilson_interval
from ...metrics.classification import Accuracy, MultiLabelScores
from ...models.calibration import DEFAULT_THRESHOLD
from ...models.errors import InputError
from ...models.losses import MULTI_LABEL
from ...models.vit_classification import PatchViTForImageClassification
from ...plots.page import Report
from ...plots.scores import plot_scores
from ...prelabels.kinds import Tags
from ..base.data import Batch
from ..base.explanation import Explanation
from ..base.inference import Model, TaskInference
from ..base.results import Result, View
from ..image_level.features import features_and_logits
from .class_evidence import class_evidence
from .report import classification_report, keep_likeliest_classes

_MAX_INTERVAL_WIDTH = 0.2  # a wider interval of the accuracy gets a warning


@dataclass(eq=False)
class Classification(Result):
    """The likeliest class, and the `top_k` likeliest. A multi-label model also has `labels`, by their thresholds.

    `unfamiliar` flags an out-of-distribution image: one unlike the training data. It is None for a model that has no
    out-of-distribution detector.
    """

    label: str
    score: float
    top_k: list[dict[str, Any]]
    labels: dict[str, float] | None = None
    unfamiliar: bool | None = None

    def _record(self) -> dict[str, Any]:
        record = {"label": self.label, "score": self.score, "top_k": self.top_k, "unfamiliar": self.unfamiliar}
        if self.labels is not None:
            record["labels"] = self.labels
        return record

    def to_prelabel(self) -> Tags:
        if self.labels is None:
            return Tags({self.label: self.score}, is_multi_label=False)
        return Tags(self.labels, is_multi_label=True)

    def plot(self) -> Image.Image:
        return plot_scores(self.input, {entry["label"]: entry["score"] for entry in self.top_k})

    def view(self) -> View:
        warning = "This image is unlike those that the model was trained on, so do not trust these scores."
        bars = [(entry["label"], entry["score"]) for entry in self.top_k]
        return View([("", self.input)], bars, warning if self.unfamiliar else None)


class ClassificationInference(TaskInference):
    @property
    def is_multi_label(self) -> bool:
        return self.config.problem_type == MULTI_LABEL

    def metric(self) -> LocalMetric:
        return MultiLabelScores() if self.is_multi_label else Accuracy()

    def postprocess(self, model: Model, outputs: Tensor) -> Tensor:
        """A multi-label model's thresholds follow each image's logits, for the metric and the report."""
        if model.label_thresholds is None:
            return outputs
        thresholds = model.label_thresholds.thresholds.to(outputs.device).expand_as(outputs)
        return torch.cat([outputs.float(), thresholds], dim=1)

    def summarise(self, logits: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        return logits.float(), batch["labels"]

    @staticmethod
    def confidence_intervals(scores: Mapping[str, Any], groups: np.ndarray) -> dict[str, list[float]]:
        return {"accuracy_interval": wilson_interval(scores["accuracy"], groups)}

    @staticmethod
    def score_warning(split: str, scores: Mapping[str, Any]) -> str | None:
        if "map" in scores:  # a multi-label model's accuracy, of all labels at once, is not its main score
            return None
        low, high = scores["accuracy_interval"]
        if high - low <= _MAX_INTERVAL_WIDTH:
            return None
        is_held_out_part = split == "validation" and "folds" not in scores
        advice = "Give more images, or cross-validate with --folds 3." if is_held_out_part else "Give more images."
        name = split.replace("_", "-")
        return f"The {name} set is too small to mean much: its accuracy may be from {low:.2f} to {high:.2f}. {advice}"

    def keep_for_report(self, predictions: Tensor, references: Tensor) -> tuple[Tensor, Tensor]:
        if self.is_multi_label:
            return predictions, references
        return keep_likeliest_classes(predictions, references), references

    def report(self, rows: ImageRows, predictions: Tensor, references: Tensor) -> Report:
        return classification_report(rows.source, self.config.class_names, predictions, references)

    def choices(self) -> dict[str, list[str]]:
        return {"label": self.config.class_names}

    def explains(self, model: Model) -> bool:
        return isinstance(model, PatchViTForImageClassification)

    def explain(self, model: Model, pixels: Tensor, label: str | None) -> Explanation:
        if not isinstance(model, PatchViTForImageClassification):
            return super().explain(model, pixels, label)
        names = self.config.class_names
        if label is not None and label not in names:
            raise InputError(f"label={label!r} is not among the model's classes: {format_list(names)}")
        if not self.config.num_hidden_layers:  # with no attention there is no gradient to read
            return super().explain(model, pixels, None)

        pixel_values = self.inputs(model, [Decoded(None, pixels)])["pixel_values"]
        evidence, logits = class_evidence(model, pixel_values, None if label is None else names.index(label))
        predicted = names[int(logits.argmax())]
        if label is None and not evidence[:, self.config.num_prefix_tokens :].any():  # no patch speaks for the class
            return replace(super().explain(model, pixels, None), label=predicted)
        explanation = self._draw_over_image(model, pixels, pixel_values, evidence)
        return replace(explanation, label=predicted, shown_label=label or predicted)

    def export_facts(self) -> dict[str, Any]:
        return super().export_facts() | {"output_kind": "class_scores", "is_multi_label": self.is_multi_label}

    def predict(self, model: Model, images: Sequence[Decoded], **options: Any) -> list[Classification]:
        features, logits = features_and_logits(model, self.inputs(model, images))
        probabilities = logits.sigmoid() if self.is_multi_label else logits.softmax(-1)  # (images, classes)
        unfamiliar = [None] * len(images) if model.ood_detector is None else model.ood_detector(features).tolist()
        thresholds = DEFAULT_THRESHOLD if model.label_thresholds is None else model.label_thresholds.thresholds.cpu()
        return [
            self._result(scores, thresholds, options["top_k"], is_unfamiliar)
            for scores, is_unfamiliar in zip(probabilities.cpu(), unfamiliar, strict=True)
        ]

    def _result(
        self, scores: Tensor, thresholds: Tensor | float, top_k: int, is_unfamiliar: bool | None
    ) -> Classification:
        names = self.config.class_names
        ranking = scores.argsort(descending=True, stable=True)[:top_k].tolist()
        likeliest = [{"label": names[index], "score": float(scores[index])} for index in ranking]
        labels = None
        if self.is_multi_label:
            labels = {names[index]: float(scores[index]) for index in (scores > thresholds).nonzero()[:, 0].tolist()}
        return Classification(
            label=names[ranking[0]], score=float(scores.max()), top_k=likeliest, labels=labels, unfamiliar=is_unfamiliar
        )
