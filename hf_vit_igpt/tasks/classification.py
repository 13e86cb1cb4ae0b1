"""The `classification` task: one label for each image, or several."""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from datasets import Dataset, DatasetDict
from torch import Tensor

from ..data.classes import classes_of, labelled_rows, warn_of_untrained_classes
from ..data.decoding import Decoded
from ..data.groups import group_numbers
from ..data.label_maps import LabelMap
from ..data.labels import UNLABELLED, is_multi_label
from ..data.rows import Example, ImageRows, seeded
from ..data.summary import class_counts
from ..hub.model_card import pipeline_usage
from ..metrics.base import LocalMetric
from ..metrics.classification import Accuracy, MultiLabelScores
from ..metrics.classification_report import classification_report
from ..metrics.familiarity import Familiarity
from ..models.base_config import VisionConfig
from ..models.cvt import StagedCvTForImageClassification
from ..models.errors import InputError
from ..models.igpt_heads import IGPTForImageClassification
from ..models.losses import MULTI_LABEL
from ..models.tnt import TNTForImageClassification
from ..models.vit_classification import PatchViTForImageClassification
from ..plots.page import Report
from .results import Classification
from .task import (
    CROPS_AND_COLORS,
    FINE_TUNING,
    FLIPS,
    HIGHER,
    LOWER,
    Batch,
    Duration,
    Model,
    Task,
    TaskData,
    TaskInference,
)

_SMALL_SIDE = 64
SMALL_WIDTH = 128


def features_and_logits(model: Model, inputs: Batch) -> tuple[Tensor, Tensor]:
    """What the model's `classifier` reads, and what it gives."""
    read, thread = [], threading.get_ident()
    with model.classifier.register_forward_pre_hook(lambda _, given: read.append((threading.get_ident(), given[0]))):
        logits = model(**inputs).logits
    return dict(read)[thread].float().cpu(), logits.float().cpu()


class ClassificationData(TaskData):
    data_options = {"target": "labels"}

    @property
    def multi_label(self) -> bool:
        return self.config.problem_type == MULTI_LABEL

    @classmethod
    def config_for(
        cls, data: DatasetDict, label_map: LabelMap | None, overrides: dict[str, Any], start: VisionConfig | None
    ) -> dict[str, Any]:
        warn_of_untrained_classes(data)
        problem_type = MULTI_LABEL if is_multi_label(data["train"]) else "single_label_classification"
        return {"id2label": classes_of(data["train"], overrides), "problem_type": problem_type}

    def defaults(self, pretrained: bool) -> tuple[Duration, dict[str, Any]]:
        duration = Duration(3, 40) if pretrained else Duration(30, 500)
        defaults: dict[str, Any] = {
            "per_device_train_batch_size": 16 if pretrained else 32,
            "learning_rate": 1e-3,
            "weight_decay": 0.05,
            "label_smoothing_factor": 0.0 if self.multi_label else 0.1,
        }
        if pretrained and self.config.hidden_size > SMALL_WIDTH:
            defaults.update(learning_rate=5e-5, layer_decay=0.8, head_learning_rate=2e-3, auto_bf16=True)
        side = min(self.processor.output_size or (224,))
        if side < _SMALL_SIDE:  # crops would blur them, and many such sets are digits or letters, which do not mirror
            return duration, defaults | {"random_shift": side // 16}
        if pretrained:
            return duration, defaults | {"min_crop_area": 0.7, "horizontal_flip": 0.5}
        defaults.update(min_crop_area=0.35, horizontal_flip=0.5, random_erasing=0.25, mixup_alpha=0.2, auto_bf16=True)
        return duration, defaults | ({"randaugment_magnitude": 9} if self.processor.num_channels in (1, 3) else {})

    def can_score(self, dataset: Dataset) -> bool:
        return "label" in dataset.features

    def rows(self, dataset: Dataset) -> ImageRows:
        rows = labelled_rows(dataset, self.config)
        if is_multi_label(dataset) and self.config.problem_type is None:
            self.config.problem_type = MULTI_LABEL
        if is_multi_label(dataset) and not self.multi_label:
            raise InputError("the data has a list of labels for each image, but the model predicts one")
        return rows

    def class_frequencies(self, rows: ImageRows) -> Tensor:
        fractions, counts = torch.zeros(self.config.num_labels), class_counts(rows.source)
        num_labelled = len(rows) - counts.pop(UNLABELLED, 0)
        for index, count in counts.items():
            fractions[(rows.class_ids or {})[index]] += count / num_labelled
        return fractions

    def _target(self, example: Example) -> Tensor:
        """The label, the teacher's probabilities, or half of each."""
        target, soft_labels = torch.zeros(self.config.num_labels), example.soft_labels
        if example.label is not None:
            target[example.label] = 1
        if soft_labels is None:
            return target
        soft_labels = soft_labels if self.multi_label else (soft_labels + 1e-9) / (soft_labels + 1e-9).sum()
        return soft_labels if example.label is None else (target + soft_labels) / 2

    def collate(self, examples: Sequence[Example]) -> Batch:
        frames = [self.resize_and_crop(example) for example in examples]
        mixes = examples[0].training and self.augmenter.mixes
        if self.multi_label or mixes or examples[0].soft_labels is not None:
            labels = torch.stack([self._target(example) for example in examples])
        else:
            labels = torch.tensor([example.label for example in examples])
        if mixes:
            with seeded(examples[0].seed + 1):
                frames, labels = self.augmenter.mix(frames, labels)
        return {**self.processor.encode(frames), "labels": labels}


class ClassificationInference(TaskInference):
    def metric(self) -> LocalMetric:
        return MultiLabelScores() if self.config.problem_type == MULTI_LABEL else Accuracy()

    def summarise(self, logits: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        return logits.float(), batch["labels"]

    def report(self, rows: ImageRows, predictions: Tensor, references: Tensor) -> Report:
        names, groups = self.config.class_names, group_numbers(rows.source)
        return classification_report(lambda row: rows[row].image, names, predictions, references, groups)

    def choices(self) -> dict[str, list[str]]:
        return {"label": self.config.class_names}

    def explains(self, model: Model) -> bool:
        return isinstance(model, PatchViTForImageClassification)

    def export_facts(self) -> dict[str, Any]:
        return super().export_facts() | {"is_multi_label": self.config.problem_type == MULTI_LABEL}

    def predict(self, model: Model, images: Sequence[Decoded], **options: Any) -> list[Classification]:
        (features, logits), names = features_and_logits(model, self.inputs(model, images)), self.config.class_names
        summary = self.config.familiarity
        unfamiliar = Familiarity.from_dict(summary).is_unfamiliar(features) if summary else [None] * len(logits)
        multi_label, results = self.config.problem_type == MULTI_LABEL, []
        for scores, is_new in zip(logits.sigmoid() if multi_label else logits.softmax(-1), unfamiliar, strict=True):
            ranked = scores.argsort(descending=True, stable=True)[: options.get("top_k", 5)].tolist()
            top_k = [{"label": names[index], "score": float(scores[index])} for index in ranked]
            labels = {names[index]: float(scores[index]) for index in (scores > 0.5).nonzero()[:, 0]}
            results.append(
                Classification(names[ranked[0]], float(scores.max()), top_k, labels if multi_label else None, is_new)
            )
        return results


CLASSIFICATION = Task(
    name="classification",
    model_classes=(
        PatchViTForImageClassification,
        IGPTForImageClassification,
        StagedCvTForImageClassification,
        TNTForImageClassification,
    ),
    default_model="facebook/dinov2-small",
    metrics=dict.fromkeys(("accuracy", "macro_f1", "balanced_accuracy", "top5_accuracy", "micro_f1", "map"), HIGHER)
    | dict.fromkeys(("log_loss", "calibration_error"), LOWER),
    data=ClassificationData,
    inference=ClassificationInference,
    usage=pipeline_usage("image-classification", 'print(pipe("photo.jpg"))'),
    training_options=(
        *(*FLIPS, *CROPS_AND_COLORS, *FINE_TUNING, "random_shift", "randaugment_magnitude", "random_erasing"),
        *("mixup_alpha", "cutmix_alpha", "label_smoothing_factor", "class_weights", "patch_dropout", "lora_rank"),
        "progressive_resizing",
    ),
    predict_options=("top_k",),
    has_report=True,
    is_classifier=True,
    takes_teacher=True,
)
