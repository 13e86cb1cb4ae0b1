"""The features that a model's linear `classifier` reads."""

import threading
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor, nn

from ...data.groups import group_numbers
from ..base.data import Batch, TaskData
from ..base.features import fast_autocast, map_batches
from ..base.inference import Model

_BATCH_SIZE = 16


@dataclass(frozen=True, kw_only=True)
class Features:
    """One row for each image of a dataset. The tensors are on the CPU."""

    vectors: Tensor  # (images, dimensions)
    logits: Tensor  # (images, classes)
    labels: Tensor  # class ids, or (images, classes) of 0 and 1 for multi-label data
    groups: np.ndarray

    def __len__(self) -> int:
        return len(self.vectors)

    def followed_by(self, other: Self) -> "Features":
        """The rows of both. Their groups stay apart."""
        return Features(
            vectors=torch.cat([self.vectors, other.vectors]),
            logits=torch.cat([self.logits, other.logits]),
            labels=torch.cat([self.labels, other.labels]),
            groups=np.concatenate([self.groups, other.groups + self.groups.max() + 1]),
        )


def features_and_logits(model: Model, inputs: Batch) -> tuple[Tensor, Tensor]:
    """The input and the output of the model's `classifier`, in float32."""
    # Another thread may run the same model at the same time, and would call this hook too.
    features_by_thread: dict[int, Tensor] = {}

    def keep_input(_: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        features_by_thread[threading.get_ident()] = arguments[0]

    with model.classifier.register_forward_pre_hook(keep_input):
        logits = model(**inputs).logits
    return features_by_thread[threading.get_ident()].float(), logits.float()


def extract_features(model: Model, task_data: TaskData, dataset: Dataset, num_workers: int | None) -> Features:
    def forward(batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        labels = batch.pop("labels")
        with fast_autocast(model):
            vectors, logits = features_and_logits(model, batch)
        return vectors.cpu(), logits.cpu(), labels.cpu()

    batches = map_batches(
        model,
        task_data.rows(dataset),
        collate=task_data.collate,
        forward=forward,
        title="Features",
        batch_size=_BATCH_SIZE if task_data.processor.output_size else 1,
        num_workers=num_workers,
    )
    vectors, logits, labels = zip(*batches, strict=True)
    return Features(
        vectors=torch.cat(vectors), logits=torch.cat(logits), labels=torch.cat(labels), groups=group_numbers(dataset)
    )


def sample_rows(num_rows: int, count: int) -> np.ndarray:
    """Up to `count` row numbers, in order. The sample is the same at every call."""
    return np.sort(np.random.default_rng(0).permutation(num_rows)[:count])


def sample_dataset(dataset: Dataset, count: int) -> Dataset:
    return dataset.select(sample_rows(len(dataset), count))
