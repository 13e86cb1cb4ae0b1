"""The arguments of `load_images` that say how data is read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

# What a model is to learn from the images. With IMAGES, labels are read if there are any, but not needed.
LABELS, MASKS, BOXES, PAIRS, IMAGES = "labels", "masks", "boxes", "pairs", "images"
VALUES = "values"  # numbers, for regression
ANOMALIES = "anomalies"  # which images are good, from labels if there are any
COLUMN_OF_TARGET = {
    ANOMALIES: "is_anomalous",
    BOXES: "objects",
    MASKS: "mask",
    PAIRS: "degraded",
    LABELS: "label",
    VALUES: "values",
    IMAGES: "image",
}
# The task that a message names for a target. The tasks import this package, so it cannot ask them.
TASK_OF_TARGET = {
    ANOMALIES: "anomaly",
    BOXES: "detection",
    MASKS: "segmentation",
    PAIRS: "restoration",
    LABELS: "classification",
    VALUES: "regression",
    IMAGES: "next-pixel",
}


@dataclass(frozen=True)
class ReadOptions:
    target: str | None = None
    hold_out_classes: bool = False
    layout: str | None = None
    image_pattern: str | None = None
    mask_pattern: str | None = None
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    image_column: str | None = None
    label_column: str | None = None
    mask_column: str | None = None
    label_pattern: str | None = None
    label_separator: str | None = None
    uncertain_as: str | None = None
    decimal_mark: str | None = None
    good_class: str | None = None
    box_format: str | None = None
    data_config: str | None = None
    group_by: str | None = None
    skip_bad_images: bool = False

    @property
    def has_label_pattern(self) -> bool:
        return bool(self.label_pattern) or "{label}" in (self.image_pattern or "")

    @property
    def names_layout(self) -> bool:
        """Whether the user has said how to read a folder, so that doubts and unexplained files do not stop it."""
        return bool(self.layout or self.mask_pattern or self.has_label_pattern)

    @property
    def task(self) -> str | None:
        return "reid" if self.hold_out_classes else TASK_OF_TARGET.get(self.target or "")


def format_flags(options: Mapping[str, Any]) -> list[str]:
    """The words of a command line that reads data in this way. The command's task stands for the target."""
    words: list[str] = []
    for name, value in options.items():
        if value is None or value is False or name in ("target", "pairs", "hold_out_classes"):
            continue
        if value is True:
            words.append(f"--{name}")
        elif isinstance(value, list | tuple):
            words += [f"--{name}", *value] if value else []
        elif str(value).startswith("-"):  # or it would be taken for another flag
            words.append(f"--{name}={value}")
        else:
            words += [f"--{name}", str(value)]
    return words
