"""A classifier's features of the training images, before any training: for the split, the head and the labels."""

import time
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor

from ..data.workers import read_batches
from ..hardware import has_fast_bf16
from ..models.base_processor import VisionImageProcessor
from ..models.errors import InputError
from ..models.igpt_sampling import evaluation_mode
from ..tasks.classification import SMALL_WIDTH, features_and_logits
from ..tasks.task import Model, TaskData
from ..training.linear_head import CrossFit, Head, cross_fit, fit_head, sample_of

_BATCH_SIZE = 16


class Features(NamedTuple):
    vectors: Tensor  # what the classifier reads
    labels: Tensor
    logits: Tensor


def fast_precision(model: Model) -> torch.autocast:
    """bf16 where that is faster, for outputs that serve to fit and to compare, and of which no score is made."""
    kind, is_wide = model.device.type, getattr(model.config, "hidden_size", 0) > SMALL_WIDTH
    return torch.autocast(kind, torch.bfloat16, is_wide and kind in ("cpu", "cuda") and has_fast_bf16(kind == "cpu"))


def features_of(model: Model, task_data: TaskData, dataset: Dataset, workers: int | None) -> Features:
    rows, device, parts = task_data.rows(dataset), model.device, []
    size = _BATCH_SIZE if task_data.processor.output_size else 1
    batches = read_batches(rows, size, task_data.collate, "Features", device, workers)
    with evaluation_mode(model), fast_precision(model):
        for batch in batches:
            labels = batch.pop("labels")
            vectors, logits = features_and_logits(model, {name: value.to(device) for name, value in batch.items()})
            parts.append((vectors, labels, logits))
    return Features(*(torch.cat(part).clone() for part in zip(*parts, strict=True)))


def seconds_per_image(model: Model, processor: VisionImageProcessor) -> float:
    """Of inference in float32."""
    pixel_values = torch.zeros(4, processor.num_channels, *processor.output_size or (), device=model.device)
    with evaluation_mode(model):
        model(pixel_values[:1]).logits.cpu()
        started = time.monotonic()
        model(pixel_values).logits.cpu()
    return (time.monotonic() - started) / len(pixel_values)


@dataclass
class Study:
    """What the starting model's features say of some rows of the given training split."""

    images: Dataset
    rows: np.ndarray
    features: Features
    start: Head  # what a saved head knew; zeros for the classes that are new to it
    cross_fit: CrossFit | None = None  # of all the rows
    trained: np.ndarray | None = None  # which of them the head was fitted to
    head_fit: CrossFit | None = None  # of those

    @classmethod
    def of(cls, model: Model, task_data: TaskData, images: Dataset, most: int, workers: int | None) -> Self:
        layer, rows = model.classifier, sample_of(len(images), most)
        weight = layer.weight.detach().float().cpu().clone()
        bias = torch.zeros(len(weight)) if layer.bias is None else layer.bias.detach().float().cpu().clone()
        is_known = "classifier.weight" not in model.untrained_keys
        features = features_of(model, task_data, images := images.select(rows), workers)
        return cls(images, rows, features, Head(weight * is_known, bias * is_known))

    def cross_validate(self, groups: np.ndarray, inverse_strength: float | None = None) -> None:
        """From a blank head, as a saved one may have learned the very labels that are in question."""
        blank = Head(*map(torch.zeros_like, self.start))
        self.cross_fit = cross_fit(
            self.features.vectors, self.features.labels, groups[self.rows], blank, inverse_strength
        )

    def give_head(self, model: Model, trained: np.ndarray, groups: np.ndarray, weights: Tensor | None) -> None:
        """Fitted to the rows that are `trained` on. No other row has a say, even in how strongly it is regularised."""
        if model.classifier.bias is None:
            raise InputError("method=head needs a classifier with a bias; pass --classifier_bias")
        own = self.trained = trained[self.rows]
        vectors, labels = self.features.vectors[own], self.features.labels[own]
        fit = cross_fit(vectors, labels, groups[self.rows][own], self.start)
        head = fit_head(vectors, labels, self.start, fit.inverse_strength, weights)
        model.classifier.load_state_dict(head._asdict())
        model.untrained_keys, self.head_fit = frozenset(), fit._replace(rows=np.flatnonzero(own)[fit.rows])
