"""Scoring a model batch by batch. The trainer's evaluations and `evaluate` both go through here."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..tasks.task import Batch, Model, TaskInference

Summary = tuple[Tensor, Tensor]


class Scorer:
    """`gather` joins the rows of several processes."""

    def __init__(
        self, inference: TaskInference, gather: Callable[[Summary], Summary] = lambda summary: summary
    ) -> None:
        self.inference, self.gather, self.metric = inference, gather, inference.metric()

    @torch.no_grad()
    def add(self, model: Model, batch: Batch, logits: Any = None) -> Summary:
        """With `logits`, which a pass for the loss has given already, the model does not run again."""
        summary = self.inference.assess(model, batch) if logits is None else self.inference.summarise(logits, batch)
        predictions, references = self.gather(summary)
        self.metric.add_batch(predictions=predictions.tolist(), references=references.tolist())
        return summary

    def compute(self) -> dict[str, float]:
        return self.metric.compute()
