"""What the metrics share."""

from typing import Any

import evaluate
from datasets import Features


class LocalMetric(evaluate.Metric):
    """Stays in memory: Trainer has gathered the batches of all processes already."""

    inputs: dict[str, Any]

    def __init__(self) -> None:
        super().__init__(keep_in_memory=True, seed=0)

    def _info(self) -> evaluate.MetricInfo:
        return evaluate.MetricInfo(description=self.__doc__ or "", citation="", features=Features(self.inputs))
