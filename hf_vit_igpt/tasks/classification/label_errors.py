"""Likely label errors, by confident learning (Northcutt, Jiang and Chuang, 2021)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from datasets import Dataset
from torch import Tensor

from ...data.origins import image_origins
from ...plots.page import Report
from ..base.image_lists import report_images

_RECORDS_NAME = "label_issues.json"
_TABLE_NAME = "label_issues.csv"
LABEL_ISSUE_FILES = (_RECORDS_NAME, _TABLE_NAME)
_LISTED_FRACTION = 0.2
_MAX_LISTED = 1000
_ROWS_AT_ONCE = 256  # each may have thousands of classes
_MAX_USEFUL_ERROR_RATE = 0.35  # a classifier that is wrong more often cannot tell wrong labels from hard images


@dataclass(frozen=True, kw_only=True)
class LabelIssue:
    row: int
    given: int
    suggested: int
    margin: float  # the given label's probability, less the suggested one's
    is_likely: bool  # the suggested class is at least as probable here as on its own images, on average


def _compare_with_rival(logits: Tensor, labels: Tensor) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each image: the probability of its label, that of the likeliest other class, and that class."""
    probabilities = logits.softmax(1).numpy()  # (images, classes)
    given = np.arange(len(labels)), labels.numpy()
    self_confidence = probabilities[given]
    probabilities[given] = -1  # leaves the other classes
    return self_confidence, probabilities.max(1), probabilities.argmax(1)


def rank_label_issues(logits: Tensor, labels: Tensor) -> list[LabelIssue]:
    """Every image, the most suspect first. `logits` are out-of-fold predictions."""
    given = labels.numpy()
    num_classes = logits.shape[1]
    batches = map(_compare_with_rival, logits.split(_ROWS_AT_ONCE), labels.split(_ROWS_AT_ONCE))
    self_confidence, suggested_confidence, suggested = map(np.concatenate, zip(*batches, strict=True))

    class_sizes = np.bincount(given, minlength=num_classes)
    class_thresholds = np.bincount(given, self_confidence, num_classes) / np.maximum(1, class_sizes)
    class_thresholds[class_sizes == 0] = np.inf

    margins = self_confidence - suggested_confidence
    is_likely = (margins < 0) & (suggested_confidence >= class_thresholds[suggested])
    return [
        LabelIssue(
            row=row,
            given=int(given[row]),
            suggested=int(suggested[row]),
            margin=float(margins[row]),
            is_likely=bool(is_likely[row]),
        )
        for row in margins.argsort(kind="stable").tolist()
    ]


def report_label_errors(logits: Tensor, labels: Tensor, images: Dataset, class_names: Sequence[str]) -> Report:
    """`logits` are the out-of-fold predictions for `images`."""
    ranked = rank_label_issues(logits, labels)
    num_likely = sum(issue.is_likely for issue in ranked)
    num_listed = max(round(_LISTED_FRACTION * len(ranked)), num_likely)
    listed = ranked[: min(num_listed, _MAX_LISTED)]
    image_rows = [issue.row for issue in listed]
    origins = image_origins(images, image_rows)

    records: list[dict[str, Any]] = []
    details: list[dict[str, Any]] = []
    for issue, origin in zip(listed, origins, strict=True):
        finding = {
            "label": class_names[issue.given],
            "suggested": class_names[issue.suggested],
            "margin": issue.margin,
            "likely": issue.is_likely,
        }
        details.append(finding)
        records.append({"split": origin.split, "file": origin.file, "path": origin.path or origin.file, **finding})
    details_of_row = dict(zip(image_rows, details, strict=True))

    summary = (
        f"{num_likely:,} of {len(ranked):,} labels look wrong to a classifier that saw neither the image nor its "
        "group. Hard images look the same to it, so check each before you change it."
    )
    error_rate = float((logits.argmax(1) != labels).float().mean())
    if error_rate > _MAX_USEFUL_ERROR_RATE:
        summary += f" It gets {error_rate:.0%} of them wrong, so on this data the list says little."
    summary += f" Here are the {len(listed):,} most suspect labels, with a thumbnail only for likely errors."
    listing = report_images(
        "Labels to check",
        summary,
        images,
        image_rows,
        details,
        table_name=_TABLE_NAME,
        shown_rows=[row for row in image_rows if details_of_row[row]["likely"]],
        caption=lambda row: "labelled: {label}\nsuggested: {suggested}".format_map(details_of_row[row]),
    )
    return Report({_RECORDS_NAME: records, **listing.files}, listing.sections)
