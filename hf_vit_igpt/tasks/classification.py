"""The `classification` task: one label for each image, or several."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset, DatasetDict
from torch import Tensor
from transformers import AutoModelForImageClassification

from ..data.labels import is_multi_label
from ..data.rows import Example, ImageRows, seeded
from ..data.summary import class_counts
from ..metrics.base import LocalMetric
from ..metrics.classification import Accuracy, MultiLabelScores
from ..models.losses import MULTI_LABEL
from ..training.task import Task
from .classes import classes_of, labelled_rows, warn_of_untrained_classes
from .classification_report import write_classification_report

_SMALL_SIDE = 64
_SMALL_WIDTH = 128

_USAGE = """
from transformers import pipeline

SOURCE
classify = pipeline("image-classification", name, revision=revision, trust_remote_code=True)
print(classify("photo.jpg"))
"""


class Classification(Task):
    name = "classification"
    auto_class = AutoModelForImageClassification
    main_metric = "accuracy"
    other_metrics = ("macro_f1", "top5_accuracy", "micro_f1", "map")
    hub_task, usage = "image-classification", _USAGE
    unsupported = ("num_preview_images",)

    @property
    def multi_label(self) -> bool:
        return self.config.problem_type == MULTI_LABEL

    @classmethod
    def config_for(cls, data: DatasetDict, source: Any, overrides: dict[str, Any]) -> dict[str, Any]:
        warn_of_untrained_classes(data)
        problem_type = MULTI_LABEL if is_multi_label(data["train"]) else "single_label_classification"
        return {"id2label": classes_of(data["train"], overrides), "problem_type": problem_type}

    def default_arguments(self, pretrained: bool, num_images: int) -> dict[str, Any]:
        batch_size, epochs, least_steps = (16, 3, 40) if pretrained else (32, 30, 500)
        defaults: dict[str, Any] = {
            "per_device_train_batch_size": batch_size,
            # A small folder needs more passes to take enough steps.
            "num_train_epochs": max(epochs, math.ceil(least_steps / math.ceil(num_images / batch_size))),
            "learning_rate": 1e-3,
            "weight_decay": 0.05,
            "label_smoothing_factor": 0.0 if self.multi_label else 0.1,
        }
        if pretrained and self.config.hidden_size > _SMALL_WIDTH:
            defaults.update(learning_rate=5e-5, layer_decay=0.8, head_learning_rate=2e-3, auto_bf16=True)
        side = min(self.processor.output_size or (224,))
        if side < _SMALL_SIDE:  # crops would blur them, and many such sets are digits or letters, which do not mirror
            return defaults | {"random_shift": side // 16}
        if pretrained:
            return defaults | {"min_crop_area": 0.7, "horizontal_flip": 0.5}
        defaults.update(min_crop_area=0.35, horizontal_flip=0.5, random_erasing=0.25, mixup_alpha=0.2, auto_bf16=True)
        return defaults | ({"randaugment_magnitude": 9} if self.processor.num_channels in (1, 3) else {})

    def can_score(self, dataset: Dataset) -> bool:
        return "label" in dataset.features

    def rows(self, dataset: Dataset) -> ImageRows:
        rows = labelled_rows(dataset, self.config)
        if is_multi_label(dataset) and self.config.problem_type is None:
            self.config.problem_type = MULTI_LABEL
        if is_multi_label(dataset) and not self.multi_label:
            raise ValueError("the data has a list of labels for each image, but the model predicts one")
        return rows

    def class_frequencies(self, rows: ImageRows) -> Tensor:
        shares = torch.zeros(self.config.num_labels)
        for index, count in class_counts(rows.source).items():
            shares[(rows.class_ids or {})[index]] += count / len(rows)
        return shares

    def collate(self, examples: Sequence[Example]) -> dict[str, Any]:
        frames = [self.frame(example) for example in examples]
        mixes = examples[0].training and self.augmenter.mixes
        if self.multi_label or mixes:
            labels = torch.zeros(len(examples), self.config.num_labels)
            for row, example in zip(labels, examples, strict=True):
                row[example.label] = 1
        else:
            labels = torch.tensor([example.label for example in examples])
        if mixes:
            with seeded(examples[0].seed + 1):
                frames, labels = self.augmenter.mix(frames, labels)
        return {**self.processor.encode(frames), "labels": labels}

    def metric(self) -> LocalMetric:
        return MultiLabelScores() if self.multi_label else Accuracy()

    def summarise(self, logits: Tensor, batch: dict[str, Any]) -> tuple[Tensor, Tensor]:
        return logits.float(), batch["labels"]

    def write_report(self, folder: Path, rows: ImageRows, predictions: Tensor, references: Tensor) -> None:
        write_classification_report(folder, rows, self.config.class_names, predictions, references)

    def predict(self, model: Any, pictures: Sequence[Tensor], outputs: Sequence[Path]) -> list[dict[str, Any]]:
        logits, names = model(**self.inputs(model, pictures)).logits.float(), self.config.class_names
        records = []
        for scores in logits.sigmoid() if self.multi_label else logits.softmax(-1):
            record: dict[str, Any] = {"label": names[int(scores.argmax())], "score": float(scores.max())}
            if self.multi_label:
                record["labels"] = {names[index]: float(scores[index]) for index in (scores > 0.5).nonzero()[:, 0]}
            records.append(record)
        return records
