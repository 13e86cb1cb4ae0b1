"""From an anomaly detector's outputs to scores and results."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ...data.decoding import Decoded
from ...data.rows import ImageRows
from ...hardware import has_accelerator
from ...metrics.anomaly import NUM_BINS, AnomalyScores, count_pixels
from ...metrics.base import LocalMetric
from ...models.errors import InputError
from ...models.images import to_pil
from ...models.patch_bank import whole_patch_grid
from ...plots.anomalies import grey_heatmap, tint_legend
from ...plots.page import Report
from ...prelabels.kinds import Tags
from ..base.data import REFERENCES, Batch
from ..base.explanation import Explanation
from ..base.inference import Model, TaskInference
from ..base.results import Result, View
from .data import Truth
from .heatmaps import draw_heatmap, resize_heatmap
from .report import report_scored_images

GOOD = "good"
ANOMALOUS = "anomalous"
_MAX_EXPLAINED_SIDE = 1024
_REPORT_GRID = (32, 32)  # of the heat maps that the report keeps, where images differ in shape
_MAX_CPU_BATCH_SIZE = 4  # an image has many tokens, and a larger batch falls out of the CPU's cache


@dataclass(eq=False)
class Anomaly(Result):
    """An image is anomalous if its `score` is over the `threshold`, which is 1 unless another was given."""

    score: float
    threshold: float
    patch_scores: np.ndarray = field(repr=False)  # (rows, columns)
    _size: tuple[int, int] = field(repr=False)  # the image's height and width

    @property
    def is_anomalous(self) -> bool:
        return self.score > self.threshold

    @property
    def heatmap(self) -> np.ndarray:
        """Each pixel's score, (height, width), at the image's own size."""
        return resize_heatmap(torch.from_numpy(self.patch_scores), self._size).numpy()

    def _record(self) -> dict[str, Any]:
        return {"score": self.score, "is_anomalous": self.is_anomalous}

    def plot(self) -> Image.Image:
        return draw_heatmap(self.input, self.patch_scores / max(self.threshold, 1e-6))

    def render(self, key: str) -> Image.Image:
        return grey_heatmap(self.heatmap) if key == "heatmap" else self.plot()

    def to_prelabel(self) -> Tags:
        return Tags({ANOMALOUS if self.is_anomalous else GOOD: self.score}, is_multi_label=False)

    def files(self) -> dict[str, Image.Image]:
        return {"heatmap": self.render("heatmap")}

    def view(self) -> View:
        warning = f"Anomalous: its score is over the threshold of {self.threshold:g}."
        return View(
            images=[("The image", self.input), ("Heat map", self.plot())],
            warning=warning if self.is_anomalous else None,
            legend=tint_legend(),
            values=[("Result", ANOMALOUS if self.is_anomalous else GOOD), ("Score", f"{self.score:.3f}")],
        )


def _summarise_truth(truth: Truth, patch_scores: Tensor) -> Tensor:
    is_anomalous = patch_scores.new_tensor([truth.is_anomalous])
    if truth.mask is None:
        return is_anomalous
    counts = patch_scores.new_zeros(2, NUM_BINS)
    if truth.mask.numel():
        counts += count_pixels(resize_heatmap(patch_scores, truth.mask.shape), truth.mask)
    return torch.cat([is_anomalous, counts.flatten()])


class AnomalyInference(TaskInference):
    def batch_size(self, wanted: int) -> int:
        size = super().batch_size(wanted)
        return size if has_accelerator() else min(size, _MAX_CPU_BATCH_SIZE)

    def _report_grid(self) -> tuple[int, int]:
        size = self.processor.output_size
        return _REPORT_GRID if size is None else whole_patch_grid(*size, self.config.patch_size)

    def metric(self) -> LocalMetric:
        return AnomalyScores()

    def summarise(self, logits: tuple[Tensor, Tensor], batch: Batch) -> tuple[Tensor, Tensor]:
        """A prediction is the image's score and then, for the report, those of its patches."""
        scores, patch_scores = logits
        maps = torch.stack([resize_heatmap(each, self._report_grid()) for each in patch_scores])
        references = [_summarise_truth(*pair) for pair in zip(batch[REFERENCES], patch_scores, strict=True)]
        return torch.cat([scores[:, None], maps.flatten(1)], dim=1), torch.stack(references)

    def report(self, rows: ImageRows, predictions: Tensor, references: Tensor) -> Report:
        maps = predictions[:, 1:].unflatten(1, self._report_grid()).numpy()
        return report_scored_images(rows.source, predictions[:, 0].numpy(), maps.__getitem__)

    def choices(self) -> dict[str, list[str]]:
        return {"label": [GOOD, ANOMALOUS]}

    def prepare(self, model: Model, **options: Any) -> dict[str, Any]:
        if model.untrained_keys:
            raise InputError('this model has no memory bank yet; fill one with train("anomaly", ...)')
        return options

    def predict(self, model: Model, images: Sequence[Decoded], **options: Any) -> list[Anomaly]:
        outputs = model(**self.inputs(model, images))
        results = []
        for image, score, patch_scores in zip(images, outputs.scores, outputs.patch_scores.cpu(), strict=True):
            _, height, width = image.pixels.shape
            results.append(Anomaly(float(score), options["threshold"], patch_scores.numpy(), (height, width)))
        return results

    def suffixes(self, **options: Any) -> dict[str, str]:
        return {"heatmap": ".heatmap.png", "overlay": ".overlay.png"}

    def explain(self, model: Model, pixels: Tensor, label: str | None) -> Explanation:
        if label not in (None, ANOMALOUS):
            raise InputError(f"label={label!r} must be {ANOMALOUS}: the model finds no evidence for anything else")
        outputs = model(**self.inputs(model, [Decoded(None, pixels)]))
        image = to_pil(pixels)
        image.thumbnail((_MAX_EXPLAINED_SIDE, _MAX_EXPLAINED_SIDE))
        return Explanation(
            image=image,
            heat=outputs.patch_scores[0].cpu().numpy(),
            label=ANOMALOUS if outputs.is_anomalous[0] else GOOD,
            shown_label=ANOMALOUS,
        )

    def export_facts(self) -> dict[str, Any]:
        return super().export_facts() | {"output_kind": "anomaly_scores"}
