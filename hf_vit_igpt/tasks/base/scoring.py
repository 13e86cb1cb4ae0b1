"""Scoring a model. The trainer's evaluations, the end of a run and `evaluate` all go through `Scorer`."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from datasets import Dataset
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ...data.groups import group_numbers
from ...data.partitions import renumber_groups
from ...models.errors import InputError
from ...models.losses import IGNORED
from ...plots.page import Report
from .data import Batch, TaskData
from .features import map_batches
from .inference import Model, TaskInference
from .leaks import WITHOUT_LEAKS
from .task import Task

Summary = tuple[Tensor, Tensor]  # a metric's predictions and references, with one row for each image
_ROWS_AT_ONCE = 256  # of outputs that exist already; each may have thousands of classes


class Scorer:
    """Feeds a task's metric batch by batch. `gather` joins the rows of several processes."""

    def __init__(self, inference: TaskInference, gather: Callable[[Summary], Summary] | None = None) -> None:
        self.inference = inference
        self.gather = gather
        self.metric = inference.metric()

    @torch.no_grad()
    def add(self, model: Model, batch: Batch, logits: Any = None) -> Summary:
        """If a pass for the loss has given the `logits` already, the model does not run again."""
        if logits is None:
            summary = self.inference.assess(model, batch)
        else:
            summary = self.inference.summarise(self.inference.postprocess(model, logits), batch)
        predictions, references = summary if self.gather is None else self.gather(summary)
        self.metric.add_tensors(predictions, references)
        return summary

    def compute(self) -> dict[str, float]:
        return self.metric.compute()


class _SubsetScorer:
    """Scores the rows that a mask selects, from the summaries of all rows in order."""

    def __init__(self, inference: TaskInference, is_selected: np.ndarray) -> None:
        self.inference = inference
        self.is_selected = is_selected
        self.metric = inference.metric()
        self.num_rows_seen = 0

    def add(self, summary: Summary) -> None:
        predictions, references = summary
        start = self.num_rows_seen
        self.num_rows_seen += len(predictions)
        rows = np.flatnonzero(self.is_selected[start : self.num_rows_seen]).tolist()
        if rows:
            self.metric.add_tensors(predictions[rows], references[rows])

    def compute(self, groups: np.ndarray) -> dict[str, Any]:
        """`groups` is for all rows. If the selected ones cannot be scored, the result has only their number."""
        scores: dict[str, Any] = {"num_images": int(self.is_selected.sum())}
        if not self.is_selected.any():
            return scores
        try:
            scores |= self.metric.compute()
        except InputError:  # such as images without a box, or queries without a match
            return scores
        return scores | self.inference.confidence_intervals(scores, renumber_groups(groups[self.is_selected]))


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    scores: dict[str, Any]
    report: Report
    batch_seconds: list[float]  # each batch's time in the model and the metric


@dataclass(frozen=True, kw_only=True)
class Evaluator:
    """Scores a model on whole datasets, in one process."""

    task: Task
    task_data: TaskData
    inference: TaskInference
    batch_size: int
    num_workers: int | None

    def evaluate(
        self,
        model: Model,
        dataset: Dataset,
        with_report: bool = False,
        warm_up: bool = False,
        is_leak: np.ndarray | None = None,
    ) -> Evaluation:
        """`warm_up` runs the first batch twice, so that building an engine does not count in `batch_seconds`.

        `is_leak` marks the copies of training images. If there are any, the other rows are also scored by themselves.
        """
        rows = self.task_data.rows(dataset)
        scorer = Scorer(self.inference)
        batch_seconds: list[float] = []

        def score_batch(batch: Batch) -> Summary:
            if warm_up and not batch_seconds:
                self.inference.assess(model, batch)
            started = time.perf_counter()
            summary = scorer.add(model, batch)
            batch_seconds.append(time.perf_counter() - started)
            return summary

        summaries = map_batches(
            model,
            rows,
            collate=self.task_data.collate,
            forward=score_batch,
            title="Scoring",
            batch_size=self.inference.batch_size(self.batch_size),
            num_workers=self.num_workers,
        )
        scores, report = self._conclude(model, dataset, scorer, summaries, with_report, is_leak)
        return Evaluation(scores=scores, report=report, batch_seconds=batch_seconds)

    def evaluate_outputs(
        self,
        model: Model,
        dataset: Dataset,
        outputs: Tensor,
        labels: Tensor,
        with_report: bool = False,
        is_leak: np.ndarray | None = None,
    ) -> Evaluation:
        """Score outputs that exist already, one row for each image, as if `model` had given them."""
        scorer = Scorer(self.inference)
        batches = zip(outputs.split(_ROWS_AT_ONCE), labels.split(_ROWS_AT_ONCE), strict=True)
        summaries = (scorer.add(model, {"labels": own_labels}, own_outputs) for own_outputs, own_labels in batches)
        scores, report = self._conclude(model, dataset, scorer, summaries, with_report, is_leak)
        return Evaluation(scores=scores, report=report, batch_seconds=[])

    def _conclude(
        self,
        model: Model,
        dataset: Dataset,
        scorer: Scorer,
        summaries: Iterable[Summary],
        with_report: bool,
        is_leak: np.ndarray | None,
    ) -> tuple[dict[str, Any], Report]:
        """`scorer` has had every batch once `summaries` is exhausted."""
        leak_free = None
        if is_leak is not None and is_leak.any():
            leak_free = _SubsetScorer(self.inference, ~is_leak)
        kept_summaries = []
        for summary in summaries:
            if leak_free is not None:
                leak_free.add(summary)
            if with_report:
                kept_summaries.append(self.inference.keep_for_report(*send_to_device(summary, "cpu")))

        scores: dict[str, Any] = {"num_images": len(dataset), **scorer.compute()}
        if remark := self.task.remark_for(self.inference.config):
            scores["remark"] = remark
        groups = group_numbers(dataset)
        scores |= self.inference.confidence_intervals(scores, groups)
        if leak_free is not None:
            scores[WITHOUT_LEAKS] = leak_free.compute(groups)
        if not with_report:
            return scores, Report({}, [])
        predictions = _concatenate([predictions for predictions, _ in kept_summaries])
        references = _concatenate([references for _, references in kept_summaries])
        return scores, self.inference.report_with_model(model, self.task_data.rows(dataset), predictions, references)


def _concatenate(batches: Sequence[Tensor]) -> Tensor:
    """Batches may differ along their second axis, as a detector's do in their numbers of boxes."""
    if len({batch.shape[1:] for batch in batches}) == 1:
        return torch.cat(list(batches))
    return pad_sequence([row for batch in batches for row in batch], batch_first=True, padding_value=IGNORED)
