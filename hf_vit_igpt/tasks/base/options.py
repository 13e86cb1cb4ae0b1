"""A task declares its options once. The command line, the server and the demo page are built from the declarations."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ...models.errors import InputError, UnusedOptionError
from ...ranges import Range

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
# The training arguments that mean something in a run without gradient steps, and the prefixes of others that do.
_STEPLESS_ARGUMENTS = (
    *("seed", "use_cpu", "per_device_eval_batch_size", "dataloader_num_workers", "disable_tqdm", "log_level"),
    *("time_limit", "class_weights", "license", "dataset_name", "push_to_hub"),
)
_STEPLESS_PREFIXES = ("hub_", "do_")


def is_on(value: Any) -> bool:
    """False for the values with which an argument is switched off. 0 is one of them."""
    return value not in (None, False, "no", "none", [])


def is_step_argument(name: str) -> bool:
    """Whether a training argument matters only to a run that takes gradient steps."""
    return name not in _STEPLESS_ARGUMENTS and not name.startswith(_STEPLESS_PREFIXES)


@dataclass(frozen=True, kw_only=True)
class Option:
    """A keyword in Python, and the flag of the same name."""

    name: str
    type: type[int] | type[float] | type[bool] | type[str]  # of the flag's value
    help: str
    default: Any = None
    minimum: float | None = None
    maximum: float | None = None
    excludes_minimum: bool = False
    excludes_maximum: bool = False
    needs: str | None = None  # it is refused without the option of this name, as it would do nothing
    overruled_by: str | None = None  # it is refused beside the option of this name, for the same reason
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
        if self.type in (int, float):
            allowed = Range(self.minimum, self.maximum, self.excludes_minimum, self.excludes_maximum, self.type is int)
            numbers = value if self.is_list else [value]
            for number in numbers:
                allowed.check(self.name, number)

    def check_has_effect(self, given: Mapping[str, Any]) -> None:
        """`given` has this option, and all that were given with it."""
        if self.needs is not None and given.get(self.needs) is None:
            raise UnusedOptionError(self.name, f"would do nothing without {self.needs}", cause=self.needs)
        if self.overruled_by is not None and given.get(self.overruled_by) is not None:
            raise UnusedOptionError(self.name, f"would do nothing with {self.overruled_by}", cause=self.overruled_by)


# Options of `sample` for every task that generates images.
COMMON_SAMPLE_OPTIONS = (
    Option(
        name="num_images", type=int, help="how many (16; or 6 for each image to complete)", minimum=1, label="Images"
    ),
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
