"""The range of each numeric option, declared once for the command line, recipes and Python.

An option of one task has its range in its `Option`, and a field of a model in its config.
"""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, ParamSpec, TypeVar

from .models.errors import InputError

Parameters = ParamSpec("Parameters")
Returned = TypeVar("Returned")

MAX_WHOLE_NUMBER = 2**63 - 1  # PyTorch and NumPy count in 64 bits


@dataclass(frozen=True)
class Range:
    """Finite numbers between two bounds. None is no bound."""

    minimum: float | None = None
    maximum: float | None = None
    excludes_minimum: bool = False
    excludes_maximum: bool = False
    is_whole: bool = False
    off_value: int | None = None  # outside the bounds, and stands for "not set"

    def check(self, name: str, value: Any) -> None:
        if isinstance(value, bool) or not isinstance(value, Real):
            raise InputError(f"{name}={value!r} must be a number")
        if value == self.off_value:
            return
        if not isinstance(value, Integral) and not math.isfinite(value):
            raise InputError(f"{name}={value} must be a finite number")
        if self.is_whole and not isinstance(value, Integral):
            raise InputError(f"{name}={value} must be a whole number")
        if not self._is_within_bounds(value):
            raise InputError(f"{name}={value} must be {self._describe_bounds()}")
        if isinstance(value, Integral) and abs(int(value)) > MAX_WHOLE_NUMBER:
            raise InputError(f"{name}={value} is too large")

    def _is_within_bounds(self, value: Any) -> bool:
        if self.minimum is not None and (value < self.minimum or (self.excludes_minimum and value == self.minimum)):
            return False
        return self.maximum is None or value < self.maximum or (value == self.maximum and not self.excludes_maximum)

    def _describe_bounds(self) -> str:
        is_closed = not (self.excludes_minimum or self.excludes_maximum)
        if self.minimum is not None and self.maximum is not None and is_closed:
            return f"from {self.minimum} to {self.maximum}"
        bounds = []
        if self.minimum is not None:
            bounds.append(f"{'over' if self.excludes_minimum else 'at least'} {self.minimum}")
        if self.maximum is not None:
            bounds.append(f"{'under' if self.excludes_maximum else 'at most'} {self.maximum}")
        return " and ".join(bounds)


FINITE = Range()
NOT_NEGATIVE = Range(0)
POSITIVE = Range(0, excludes_minimum=True)
PROBABILITY = Range(0, 1)
UNDER_ONE = Range(0, 1, excludes_maximum=True)
UP_TO_ONE = Range(0, 1, excludes_minimum=True)
COUNT = Range(1, is_whole=True)
COUNT_OR_ZERO = Range(0, is_whole=True)
SEED = Range(0, 2**32 - 1, is_whole=True)  # NumPy takes no other
_MAX_PROCESSES = 1024  # more is a slip of the keyboard, which would bring the machine down

RANGES = {
    # Several commands
    "batch_size": COUNT,
    "dataloader_num_workers": Range(0, _MAX_PROCESSES, is_whole=True),
    "seed": SEED,
    # Data
    "split_seed": SEED,
    "validation_fraction": UNDER_ONE,
    "validation_share": UNDER_ONE,
    # A run and its schedule
    "data_seed": SEED,
    "early_stopping_patience": COUNT,
    "eval_accumulation_steps": COUNT,
    "eval_delay": NOT_NEGATIVE,
    "eval_steps": POSITIVE,
    "folds": Range(2, is_whole=True),
    "gradient_accumulation_steps": COUNT,
    "logging_steps": POSITIVE,
    "max_steps": Range(1, is_whole=True, off_value=-1),
    "num_preview_images": COUNT_OR_ZERO,
    "num_train_epochs": POSITIVE,
    "per_device_eval_batch_size": COUNT,
    "per_device_train_batch_size": COUNT,
    "save_steps": POSITIVE,
    "save_total_limit": COUNT_OR_ZERO,
    "time_limit": POSITIVE,
    "warmup_steps": NOT_NEGATIVE,
    # The optimizer and what it trains
    "adam_beta1": UNDER_ONE,
    "adam_beta2": UNDER_ONE,
    "adam_epsilon": NOT_NEGATIVE,
    "backbone_learning_rate": NOT_NEGATIVE,
    "ema_decay": UNDER_ONE,
    "frozen_blocks": COUNT_OR_ZERO,
    "head_learning_rate": NOT_NEGATIVE,
    "layer_decay": UP_TO_ONE,
    "learning_rate": NOT_NEGATIVE,
    "lora_alpha": POSITIVE,
    "lora_rank": COUNT,
    "max_grad_norm": NOT_NEGATIVE,
    "weight_decay": NOT_NEGATIVE,
    # Augmentation and regularisation
    "color_jitter": PROBABILITY,
    "cutmix_alpha": NOT_NEGATIVE,
    "horizontal_flip": PROBABILITY,
    "label_smoothing_factor": UNDER_ONE,
    "min_crop_area": UP_TO_ONE,
    "mixup_alpha": NOT_NEGATIVE,
    "neftune_noise_alpha": NOT_NEGATIVE,
    "patch_dropout": UNDER_ONE,
    "progressive_resizing": UP_TO_ONE,
    "randaugment_magnitude": Range(0, 30, is_whole=True),
    "randaugment_ops": COUNT_OR_ZERO,
    "random_erasing": PROBABILITY,
    "random_shift": COUNT_OR_ZERO,
    "token_fraction": UP_TO_ONE,
    "vertical_flip": PROBABILITY,
    # Processes
    "dataloader_prefetch_factor": COUNT,
    "ddp_bucket_cap_mb": COUNT,
    "ddp_timeout": COUNT,
    "local_rank": Range(0, is_whole=True, off_value=-1),
    "num_processes": Range(1, _MAX_PROCESSES, is_whole=True),
    "torch_empty_cache_steps": COUNT,
    # The other commands
    "layer": Range(is_whole=True),
    "max_bytes": COUNT,
    "max_pixels": COUNT,
    "max_queue": COUNT,
    "max_train_images": Range(2, is_whole=True),
    "num_attention_heads": COUNT,
    "port": Range(0, 65535, is_whole=True),
}
_MAY_BE_EMPTY = ("label_separator",)  # where empty stands for `none`


def check_ranges(options: Mapping[str, Any]) -> None:
    """Refuse a number outside its range. None stands for an option that is not set."""
    for name, value in options.items():
        if name in RANGES and value is not None:
            RANGES[name].check(name, value)


def check_given_values(options: Mapping[str, Any]) -> None:
    """`check_ranges`, and refuse empty text. That is mostly an unset shell variable, and as a path it would be `.`."""
    check_ranges(options)
    for name, value in options.items():
        values = value if isinstance(value, list | tuple) else [value]
        if name not in _MAY_BE_EMPTY and any(isinstance(each, str) and not each for each in values):
            raise InputError(f"{name} is empty; give it a value")


def checks_arguments(function: Callable[Parameters, Returned]) -> Callable[Parameters, Returned]:
    """Decorate a public function, so that `check_given_values` sees its arguments before it starts."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def checked(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Returned:
        check_given_values({**signature.bind_partial(*args).arguments, **kwargs})
        return function(*args, **kwargs)

    return checked
