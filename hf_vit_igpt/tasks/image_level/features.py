"""The features that a model's linear `classifier` reads, and a head that is fitted to them."""

import threading
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor, nn
from torch.nn import functional as F

from ...data.groups import group_numbers
from ..base.data import Batch, TaskData
from ..base.features import fast_autocast, map_batches
from ..base.inference import Model

_CPU_BATCH_SIZE = 8  # larger batches fall out of a CPU's cache
_ACCELERATOR_BATCH_SIZE = 32


@dataclass(frozen=True, kw_only=True)
class Features:
    """One row for each image of a dataset. The tensors are on the CPU."""

    vectors: Tensor  # (images, dimensions)
    logits: Tensor  # the model's outputs, (images, outputs)
    labels: Tensor  # class ids, or else (images, outputs)
    groups: np.ndarray

    def __len__(self) -> int:
        return len(self.vectors)

    def select(self, rows: np.ndarray) -> "Features":
        return Features(
            vectors=self.vectors[rows], logits=self.logits[rows], labels=self.labels[rows], groups=self.groups[rows]
        )


@dataclass(frozen=True)
class LinearHead:
    weight: Tensor  # (outputs, dimensions)
    bias: Tensor  # (outputs,)

    @classmethod
    def zeros(cls, num_outputs: int, num_dimensions: int) -> Self:
        return cls(torch.zeros(num_outputs, num_dimensions), torch.zeros(num_outputs))

    @classmethod
    def of(cls, layer: nn.Linear) -> Self:
        return cls(layer.weight.detach().float().cpu().clone(), layer.bias.detach().float().cpu().clone())

    def __call__(self, vectors: Tensor) -> Tensor:
        return F.linear(vectors, self.weight, self.bias)

    def copy_to(self, layer: nn.Module) -> None:
        layer.load_state_dict({"weight": self.weight, "bias": self.bias})


def features_and_logits(model: Model, inputs: Batch) -> tuple[Tensor, Tensor]:
    """The input and the output of the model's `classifier`, in float32."""
    # Another thread may run the same model at the same time, and would call this hook too.
    features_by_thread: dict[int, Tensor] = {}

    def keep_input(_: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        features_by_thread[threading.get_ident()] = arguments[0]

    with model.classifier.register_forward_pre_hook(keep_input):
        logits = model(**inputs).logits
    return features_by_thread[threading.get_ident()].float(), logits.float()


def extract_features(
    model: Model, task_data: TaskData, dataset: Dataset, num_workers: int | None, with_logits: bool = True
) -> Features:
    """Logits take more memory than the features where there are many classes. Without them, `logits` has no columns."""

    def forward(batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        labels = batch.pop("labels")
        with fast_autocast(model):
            vectors, logits = features_and_logits(model, batch)
        if not with_logits:
            logits = logits.new_empty(len(logits), 0)
        return vectors.cpu(), logits.cpu(), labels.cpu()

    batch_size = _CPU_BATCH_SIZE if model.device.type == "cpu" else _ACCELERATOR_BATCH_SIZE
    batches = map_batches(
        model,
        task_data.rows(dataset),
        collate=task_data.collate,
        forward=forward,
        title="Features",
        batch_size=batch_size if task_data.processor.output_size else 1,
        num_workers=num_workers,
    )
    vectors, logits, labels = zip(*batches, strict=True)
    return Features(
        vectors=torch.cat(vectors), logits=torch.cat(logits), labels=torch.cat(labels), groups=group_numbers(dataset)
    )
