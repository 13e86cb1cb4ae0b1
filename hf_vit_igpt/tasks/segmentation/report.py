"""Where a segmenter goes wrong: each class's scores, and the truth beside the prediction for the worst images."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from datasets import Dataset
from PIL import Image
from torch import Tensor

from ...data.origins import image_origins
from ...metrics.segmentation import find_background
from ...models.base_config import VisionConfig
from ...models.images import to_pil
from ...outputs.files import Content
from ...outputs.tables import format_csv
from ...plots.comparisons import (
    NUM_WORST_IMAGES,
    PANEL_SIDE,
    Comparison,
    comparison_section,
    comparison_sheet,
    panel_size,
)
from ...plots.masks import count_pixels, draw_legend, tint_by_class
from ...plots.page import Report, Section, format_cell, join_reports

REPORT_FILES = ("per_class.json", "worst_images.csv", "worst_images.png")
_MAX_DRAWN_SIDE = 4 * PANEL_SIDE


@dataclass(frozen=True, kw_only=True)
class MaskedImage:
    pixels: Tensor  # (channels, height, width)
    truth: np.ndarray  # class ids, (height, width)
    predicted: np.ndarray


@dataclass(frozen=True, kw_only=True)
class _Areas:
    """Numbers of labelled pixels, each (images, classes)."""

    right: np.ndarray
    predicted: np.ndarray
    true: np.ndarray

    @property
    def union(self) -> np.ndarray:
        return self.predicted + self.true - self.right


def segmentation_report(
    config: VisionConfig,
    dataset: Dataset,
    predictions: np.ndarray,
    references: np.ndarray,
    segment_row: Callable[[int], MaskedImage],
) -> Report:
    """`predictions` and `references` hold each image's `class_areas`."""
    areas = _Areas(right=predictions[:, 0], predicted=predictions[:, 1], true=references)
    return join_reports(
        [_report_classes(config.class_names, areas), _report_images(config, dataset, areas, segment_row)]
    )


def _ratio(part: int, whole: int) -> float | None:
    return float(part / whole) if whole else None


def _report_classes(names: Sequence[str], areas: _Areas) -> Report:
    right = areas.right.sum(0)
    predicted = areas.predicted.sum(0)
    true = areas.true.sum(0)
    records = []
    for index in np.flatnonzero(predicted + true).tolist():
        records.append(
            {
                "label": names[index],
                "iou": _ratio(right[index], predicted[index] + true[index] - right[index]),
                "dice": _ratio(2 * right[index], predicted[index] + true[index]),
                "precision": _ratio(right[index], predicted[index]),
                "recall": _ratio(right[index], true[index]),
                "pixel_fraction": _ratio(true[index], true.sum()),
                "num_images": int(np.count_nonzero(areas.true[:, index])),
            }
        )
    table = [["Class", "IoU", "Dice", "Precision", "Recall", "Fraction of pixels", "Images"]]
    table += [[format_cell(value) for value in record.values()] for record in records]
    return Report({"per_class.json": records}, [Section("Classes", table=table)])


def _describe_images(names: Sequence[str], areas: _Areas) -> list[dict[str, Any]]:
    """Each image's IoU, and how much of the split's IoU its wrong pixels cost. The costs sum to 1 - IoU.

    Ranking by an image's own IoU would put first those where a few pixels of an absent class are predicted.
    """
    union = areas.union
    is_scored = union.sum(0) > 0
    background = find_background(names)
    if background is not None and is_scored.sum() > is_scored[background]:
        is_scored[background] = False
    costs = (union - areas.right) / union.sum(0).clip(min=1) * is_scored / is_scored.sum()  # (images, classes)
    ious = areas.right / union.clip(min=1)

    details = []
    for row, row_costs in enumerate(costs):
        occurs = is_scored & (union[row] > 0)
        details.append(
            {
                "iou": float(ious[row, occurs].mean()) if occurs.any() else None,
                "iou_lost": float(row_costs.sum()),
                "worst_class": names[row_costs.argmax()] if row_costs.any() else None,
            }
        )
    return details


def _report_images(
    config: VisionConfig, dataset: Dataset, areas: _Areas, segment_row: Callable[[int], MaskedImage]
) -> Report:
    details = _describe_images(config.class_names, areas)
    rows = sorted(range(len(details)), key=lambda row: -details[row]["iou_lost"])
    origins = image_origins(dataset, rows)
    records = [
        {"split": each.split, "file": each.file, **details[row]} for row, each in zip(rows, origins, strict=True)
    ]

    names = [*config.class_names, "unlabelled"]
    background = find_background(config.class_names)
    comparisons = []
    is_shown = np.zeros(len(names), bool)
    for row, origin in zip(rows[:NUM_WORST_IMAGES], origins, strict=False):
        if details[row]["worst_class"] is None:
            break
        image = segment_row(row)
        truth = np.where(image.truth == config.semantic_loss_ignore_index, len(names) - 1, image.truth)
        is_shown |= count_pixels(truth, len(names)) + count_pixels(image.predicted, len(names)) > 0
        remark = f"IoU {details[row]['iou']:.3f}, and the costliest errors are in {details[row]['worst_class']}"
        panels = [_draw_panel(image.pixels, ids, len(names), background) for ids in (truth, image.predicted)]
        comparisons.append(Comparison(str(origin), remark, *panels))

    files: dict[str, Content] = {"worst_images.csv": format_csv(records, list(records[0]))}
    if not comparisons:
        return Report(files, [comparison_section([], ["Every labelled pixel is right."])])
    legend = draw_legend(names, np.flatnonzero(is_shown).tolist(), background, 2 * PANEL_SIDE)
    files["worst_images.png"] = comparison_sheet(comparisons, legend)
    summary = (
        f"These {len(comparisons)} of the {len(rows):,} images lower the split's IoU the most. "
        "worst_images.csv ranks them all."
    )
    return Report(files, [comparison_section(comparisons, [summary], legend)])


def _draw_panel(pixels: Tensor, ids: np.ndarray, num_classes: int, background: int | None) -> Image.Image:
    """A large image is tinted before it is shrunk, so that thin structures fade and do not break up."""
    height, width = ids.shape
    step = max(1, max(height, width) // _MAX_DRAWN_SIDE)
    tinted = tint_by_class(to_pil(pixels[:, ::step, ::step]), ids[::step, ::step], num_classes, background)
    method = Image.Resampling.NEAREST if 2 * max(height, width) < PANEL_SIDE else Image.Resampling.LANCZOS
    return tinted.resize(panel_size((width, height)), method)
