"""What the metrics share."""

from typing import Any

import evaluate
import numpy as np
from datasets import Features, Value
from torch import Tensor

from ..hardware import cache_folder


class LocalMetric(evaluate.Metric):
    """Stays in memory: Trainer has gathered the batches of all processes already."""

    inputs: dict[str, Any]

    def __init__(self) -> None:
        # `evaluate` creates a folder in its cache even for a metric that stays in memory.
        super().__init__(keep_in_memory=True, seed=0, cache_dir=str(cache_folder("metrics")))

    def _info(self) -> evaluate.MetricInfo:
        return evaluate.MetricInfo(description=self.__doc__ or "", citation="", features=Features(self.inputs))

    def add_tensors(self, predictions: Tensor, references: Tensor) -> None:
        """`add_batch` for tensors. A metric that keeps less than it is given need not turn them into lists."""
        self.add_batch(predictions=predictions.tolist(), references=references.tolist())


def _to_bytes(rows: Any) -> list[bytes]:
    return [np.asarray(row, np.float32).tobytes() for row in rows]


def _from_bytes(rows: list[bytes]) -> np.ndarray:
    return np.stack([np.frombuffer(row, np.float32) for row in rows])


class VectorMetric(LocalMetric):
    """For long rows of floats. They are kept as bytes, since `evaluate` hands lists back at eight times the memory."""

    inputs = {"predictions": Value("large_binary"), "references": Value("large_binary")}

    def add_batch(self, *, predictions: Any = None, references: Any = None, **kwargs: Any) -> None:
        """Rows of floats. `evaluate` appends to this docstring, and fails without one."""
        super().add_batch(predictions=_to_bytes(predictions), references=_to_bytes(references))

    def _compute(self, predictions: Any, references: Any) -> dict[str, float]:
        return self.score(_from_bytes(predictions), _from_bytes(references))

    def score(self, predictions: np.ndarray, references: np.ndarray) -> dict[str, float]:
        raise NotImplementedError
