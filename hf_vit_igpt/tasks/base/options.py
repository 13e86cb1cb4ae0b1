"""A task declares its options once. The command line, the server and the demo page are built from the declarations."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

from ...models.errors import InputError

# Training arguments that only some tasks can use.
FLIPS = ("horizontal_flip", "vertical_flip")
CROPS_AND_COLORS = ("min_crop_area", "color_jitter")
FINE_TUNING = ("layer_decay", "head_learning_rate", "freeze_backbone", "frozen_blocks")
TASK_ARGUMENTS = (
    *FLIPS,
    *CROPS_AND_COLORS,
    *FINE_TUNING,
    "random_shift",
    "randaugment_magnitude",
    "random_erasing",
    "mixup_alpha",
    "cutmix_alpha",
    "label_smoothing_factor",
    "class_weights",
    "patch_dropout",
    "token_fraction",
    "lora_rank",
    "num_preview_images",
    "progressive_resizing",
)


@dataclass(frozen=True, kw_only=True)
class Option:
    """A keyword in Python, and the flag of the same name."""

    name: str
    type: type[int] | type[float] | type[bool] | type[str]  # of the flag's value
    help: str
    default: Any = None
    minimum: float | None = None
    maximum: float | None = None
    choices: tuple[str, ...] = ()
    is_list: bool = False  # the flag takes several values
    takes_images: bool = False  # the flag is a path, and Python also takes images in memory
    is_required: bool = False
    is_for_files: bool = False  # it decides which files the command writes, so a server has no use for it
    needs_choices_for: str | None = None  # it applies only to a model that has choices for the option of this name
    label: str | None = None  # of its control on the demo page; without one it has no control

    def check(self, value: Any) -> None:
        if self.choices and value not in self.choices:
            raise InputError(f"{self.name}={value!r} must be one of {', '.join(self.choices)}")
        if self.minimum is None:
            return
        is_number = isinstance(value, Real)
        if self.maximum is None:
            if not (is_number and value >= self.minimum):
                raise InputError(f"{self.name}={value} must be at least {self.minimum}")
        elif not (is_number and self.minimum <= value <= self.maximum):
            raise InputError(f"{self.name}={value} must be from {self.minimum} to {self.maximum}")


# Options of `sample` for every task that generates images.
COMMON_SAMPLE_OPTIONS = (
    Option(name="num_images", type=int, help="how many (16; or 6 for each image to complete)", label="Images"),
    Option(name="seed", type=int, help="of the random choices", default=0, label="Seed"),
    Option(name="batch_size", type=int, help="images per pass", default=64),
)
# Options of `sample` that several tasks have.
TEMPERATURE = Option(
    name="temperature",
    type=float,
    help="under 1 gives tamer images; 0 the likeliest",
    default=1.0,
    minimum=0,
    label="Temperature",
)
COMPLETE = Option(name="complete", type=str, help="images to complete", is_list=True, takes_images=True)
