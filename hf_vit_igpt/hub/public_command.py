"""The command that repeats a run, for its model card.

A card is published, and any text that a user types can name a person, a path or a secret. So text is shown only for
the options that are listed here. For every other option it becomes a placeholder: the option's name in capitals.
"""

import shlex
from enum import Enum
from numbers import Real
from typing import Any

from ..distributed import world_size
from ..models.auto import SOURCE_FIELDS
from ..models.remote_code import names_hub_repo
from .loading import preset_family

# Options that take one of a fixed set of words. A run with any other value is refused, and gets no card.
_CHOICE_OPTIONS = (
    "box_format",
    "class_weights",
    "decimal_mark",
    "eval_strategy",
    "hidden_act",
    "layout",
    "logging_strategy",
    "lr_scheduler_type",
    "method",
    "metric_for_best_model",
    "objective",
    "optim",
    "pixel_order",
    "pooling",
    "position_interpolation",
    "resnet_block",
    "restorations",
    "save_strategy",
    "segmentation_head",
    "target",
    "train_split",
    "uncertain_as",
)
# Options whose text is meant to be public: two that fill in the card, and the subset of a dataset on the Hub.
_PUBLIC_TEXT_OPTIONS = ("dataset_name", "license", "data_config")
# Options that name a model or a dataset. A Hub id is shown, and a local path is not.
_SOURCE_OPTIONS = ("teacher", "unlabelled_data", *SOURCE_FIELDS)
# Options that are left out altogether: they change no weight, and would make the reader push or log somewhere.
_OMITTED_PREFIXES = ("hub_", "push_to_hub", "report_to", "run_name", "project", "trackio_", "resume_from_checkpoint")


def public_command(task: str, model: str | None, data: object, options: dict[str, Any]) -> str:
    """`model`, `data` and `options` are as the user gave them to `train`."""
    shows_model = model is not None and (names_hub_repo(model) or preset_family(model) is not None)
    shows_data = names_hub_repo(data) or (isinstance(data, str) and data == "digits")
    flags = [
        ["--model", str(model) if shows_model else "MODEL"],
        ["--data", str(data) if shows_data else "DATA"],
    ]
    for name, value in options.items():
        if value is None or name.startswith(_OMITTED_PREFIXES):
            continue
        if _is_public(name, value):
            flags.append(flag_words(name, value))
        else:
            flags.append([f"--{name}", name.upper()])
    flags.append(["--output_dir", "run"])
    lines = [f"{_program()} train {task}", *map(shlex.join, flags)]
    return " \\\n    ".join(lines)


def flag_words(name: str, value: Any) -> list[str]:
    """An option as the words of a command line."""
    words = [f"--{name}"]
    for item in _as_list(value):
        words.append(str(item.value if isinstance(item, Enum) else item))
    return words


def _is_public(name: str, value: Any) -> bool:
    if name in _SOURCE_OPTIONS:
        return names_hub_repo(value)
    if name == "class_names":  # even numbers: they may be the ids of people
        return False
    if name in _CHOICE_OPTIONS or name in _PUBLIC_TEXT_OPTIONS:
        return all(isinstance(item, str | Real | Enum) for item in _as_list(value))
    return all(isinstance(item, Real | Enum) for item in _as_list(value))  # a bool is a Real


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _program() -> str:
    if world_size() == 1:
        return "hf-vit-igpt"
    return f"torchrun --nproc_per_node {world_size()} -m hf_vit_igpt"
