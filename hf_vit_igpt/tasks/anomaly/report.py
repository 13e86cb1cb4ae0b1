"""The report: scores against the threshold, and the images that are on its wrong side."""

from collections.abc import Callable
from typing import Any

import numpy as np
from datasets import Dataset
from PIL import Image

from ...data.anomalies import IS_ANOMALOUS
from ...data.labels import class_names
from ...models.patch_bank import THRESHOLD
from ...plots.anomalies import plot_anomaly_scores
from ...plots.page import Report, Section, join_reports, thumbnail
from ..base.image_lists import read_row_image, report_images
from .heatmaps import draw_heatmap

REPORT_FILES = ("scores.png", "misses.csv", "false_alarms.csv")
TRAINING_REPORT_FILES = ("training_scores.png", "training_misses.csv", "unusual_training_images.csv")

PatchScores = Callable[[int], np.ndarray]  # of a row

_TILE_SIDE = 256
_MIN_UNUSUAL_IMAGES = 8
_MAX_TILES = 12
_HOW_TO_READ = "Each image is shown beside its heat map, which is orange at the threshold and red well above it."


class _ScoredImages:
    def __init__(self, dataset: Dataset, scores: np.ndarray, patch_scores: PatchScores) -> None:
        self.dataset = dataset
        self.scores = scores
        self.patch_scores = patch_scores
        self.is_anomalous = np.array(dataset[IS_ANOMALOUS][:], bool)
        self.is_flagged = scores > THRESHOLD
        names = class_names(dataset)
        self.classes = np.where(self.is_anomalous, "defect", "good")
        if names:
            self.classes = np.array(names)[dataset["label"][:]]

    def _scores_by_class(self, is_selected: np.ndarray) -> dict[str, np.ndarray]:
        names = np.unique(self.classes[is_selected]).tolist()
        return {name: self.scores[is_selected & (self.classes == name)] for name in names}

    def plot(self, title: str, lines: list[str], file_name: str) -> Report:
        good = self._scores_by_class(~self.is_anomalous)
        plot = plot_anomaly_scores(good, self._scores_by_class(self.is_anomalous), THRESHOLD)
        return Report({file_name: plot}, [Section(title, lines, plots=[plot])])

    def lowest_first(self, is_selected: np.ndarray) -> list[int]:
        rows = np.flatnonzero(is_selected)
        return rows[self.scores[rows].argsort(kind="stable")].tolist()

    def _draw(self, row: int) -> Image.Image:
        image = thumbnail(read_row_image(self.dataset, row), _TILE_SIDE)
        pair = Image.new("RGB", (2 * image.width + 2, image.height), "white")
        pair.paste(image)
        pair.paste(draw_heatmap(image, self.patch_scores(row)), (image.width + 2, 0))
        return pair

    def list_rows(self, title: str, summary: str, rows: list[int], table_name: str) -> Report:
        details: list[dict[str, Any]] = [
            {"label": str(self.classes[row]), "score": float(self.scores[row])} for row in rows
        ]
        if rows:
            summary += f" {_HOW_TO_READ}"
        return report_images(
            title, summary, self.dataset, rows, details, table_name, draw=self._draw, shown_rows=rows[:_MAX_TILES]
        )

    def list_misses(self, title: str, table_name: str) -> list[Report]:
        if not self.is_anomalous.any():
            return []
        rows = self.lowest_first(self.is_anomalous & ~self.is_flagged)
        summary = f"{len(rows):,} of {self.is_anomalous.sum():,} defects score under the threshold."
        return [self.list_rows(title, summary, rows, table_name)]


def report_scored_images(dataset: Dataset, scores: np.ndarray, patch_scores: PatchScores) -> Report:
    images = _ScoredImages(dataset, scores, patch_scores)
    parts = [images.plot("Scores against the threshold", [], "scores.png"), *images.list_misses("Misses", "misses.csv")]
    is_good = ~images.is_anomalous
    if is_good.any():
        rows = images.lowest_first(is_good & images.is_flagged)[::-1]
        summary = f"{len(rows):,} of {is_good.sum():,} good images score over the threshold."
        parts.append(images.list_rows("False alarms", summary, rows, "false_alarms.csv"))
    return join_reports(parts)


def report_training_images(dataset: Dataset, scores: np.ndarray, patch_scores: PatchScores, on_rate: str) -> Report:
    """`scores` are from a bank without each image's relatives. `on_rate` is a sentence about the threshold."""
    images = _ScoredImages(dataset, scores, patch_scores)
    method = "Each good image is scored without its own group, and without its neighbours in the data's order."
    is_good = ~images.is_anomalous
    count = max(_MIN_UNUSUAL_IMAGES, (is_good & images.is_flagged).sum())
    unusual_rows = images.lowest_first(is_good)[::-1][:count]
    summary = (
        "These good training images score highest. A defect among them is in the memory bank, where it hides defects "
        "like it and raises the threshold: leave it out with --exclude, and train again."
    )
    return join_reports(
        [
            images.plot("The training images' scores", [f"{method} {on_rate}"], "training_scores.png"),
            *images.list_misses("Misses among the training split's defects", "training_misses.csv"),
            images.list_rows(
                "Training images that look anomalous", summary, unusual_rows, "unusual_training_images.csv"
            ),
        ]
    )
