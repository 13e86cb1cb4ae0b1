"""A parser whose errors are one line."""

import argparse
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any, NoReturn

from transformers.hf_argparser import string_to_bool

from ..models.errors import InputError
from ..ranges import FINITE, check_given_values

# A flag that stands alone, or takes true or false as a recipe gives it.
SWITCH: dict[str, Any] = {"type": string_to_bool, "nargs": "?", "const": True}
_MIN_TYPO_SIMILARITY = 0.75
# What timm, Ultralytics and others call a flag, and its names here. The first that a command has is suggested.
_OTHER_NAMES = {
    "batch_size": ("per_device_train_batch_size",),
    "batch": ("per_device_train_batch_size", "batch_size"),
    "bs": ("per_device_train_batch_size", "batch_size"),
    "train_batch_size": ("per_device_train_batch_size",),
    "eval_batch_size": ("per_device_eval_batch_size", "batch_size"),
    "per_device_eval_batch_size": ("batch_size",),
    "epochs": ("num_train_epochs",),
    "epoch": ("num_train_epochs",),
    "num_epochs": ("num_train_epochs",),
    "max_epochs": ("num_train_epochs",),
    "steps": ("max_steps",),
    "iterations": ("max_steps",),
    "lr": ("learning_rate",),
    "lr0": ("learning_rate",),
    "wd": ("weight_decay",),
    "opt": ("optim",),
    "optimizer": ("optim",),
    "sched": ("lr_scheduler_type",),
    "scheduler": ("lr_scheduler_type",),
    "warmup": ("warmup_steps",),
    "warmup_ratio": ("warmup_steps",),
    "patience": ("early_stopping_patience",),
    "amp": ("auto_bf16",),
    "dropout": ("hidden_dropout_prob",),
    "freeze": ("freeze_backbone",),
    "workers": ("dataloader_num_workers",),
    "num_workers": ("dataloader_num_workers",),
    "size": ("image_size",),
    "imgsz": ("image_size",),
    "img_size": ("image_size",),
    "input_size": ("image_size",),
    "resolution": ("image_size",),
    "dataset": ("data",),
    "data_dir": ("data",),
    "train_dir": ("data",),
    "model_name_or_path": ("model",),
    "backbone": ("model",),
    "weights": ("model",),
    "out": ("output", "output_dir"),
    "resume": ("resume_from_checkpoint",),
    "val_split": ("validation_fraction",),
    "evaluation_strategy": ("eval_strategy",),
    "gpu": ("device",),
    "conf": ("threshold",),
}


class UsageError(InputError):
    pass


class HelpRequested(Exception):
    """Its message is the help, which belongs on standard output."""


def _as_key(name: str) -> str:
    return name.lstrip("-").replace("-", "_").lower()


def suggestion(name: str, known: Iterable[str]) -> str:
    """A name from another library comes first, then a near spelling, then a longer name with these words in it."""
    by_key = {_as_key(each): each for each in reversed(list(known))}
    key = _as_key(name)
    near_spellings = get_close_matches(key, [*by_key, *_OTHER_NAMES], cutoff=_MIN_TYPO_SIMILARITY)
    candidates = list(_OTHER_NAMES.get(key, ()))
    for spelling in near_spellings:
        candidates += [spelling, *_OTHER_NAMES.get(spelling, ())]
    candidates += sorted((other for other in by_key if f"_{key}_" in f"_{other}_"), key=len)
    close = [by_key[each] for each in candidates if each in by_key]
    return f"; did you mean {close[0]}?" if close else ""


class Parser(argparse.ArgumentParser):
    """Flags that are not given stay out of the result, so that defaults live with the functions they belong to."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs, argument_default=argparse.SUPPRESS, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UsageError(message)

    def print_help(self, file: Any = None) -> NoReturn:
        raise HelpRequested(self.format_help())

    def read(self, words: list[str]) -> dict[str, Any]:
        values, unknown = self.parse_known_args(words)
        if unknown and unknown[0].startswith("-"):
            flag = unknown[0].split("=")[0]
            self.error(f"unknown flag {flag}{suggestion(flag, self._option_string_actions)}")
        if unknown:
            self.error(f"unexpected argument {unknown[0]!r}")
        try:
            _check_values(vars(values))
        except InputError as error:
            self.error(str(error))
        return vars(values)


def _check_values(values: dict[str, Any]) -> None:
    check_given_values(values)
    for name, value in values.items():  # also those whose range depends on the task or on the model
        items = value if isinstance(value, list) else [value]
        for item in items:
            if isinstance(item, int | float) and not isinstance(item, bool):
                FINITE.check(name, item)
