"""Trying out the stock arguments that Trainer reads only once a run has begun, so that a wrong one stops it at once."""

import json
import os
from collections.abc import Collection, Mapping
from dataclasses import fields
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import Trainer, TrainingArguments, get_scheduler
from transformers.training_args import OptimizerNames

from ..models.errors import InputError, UnusedOptionError, as_input_error

_DEFAULTS = {field.name: field.default for field in fields(TrainingArguments)}
_JSON_ARGUMENTS = (
    "lr_scheduler_kwargs",
    "activation_checkpointing_kwargs",
    "gradient_checkpointing_kwargs",
    "accelerator_config",
    "fsdp_config",
    "deepspeed",
)
_MAY_NAME_A_FILE = ("accelerator_config", "fsdp_config", "deepspeed")
_OPTIMIZER_SETTINGS = ("adam_beta1", "adam_beta2", "adam_epsilon", "optim_args")
_NUM_TRIAL_STEPS = 1000


def try_stock_arguments(arguments: Mapping[str, Any], given_names: Collection[str]) -> None:
    """`arguments` are some fields of `TrainingArguments`. Those that a resumed run read back are not `given_names`."""
    if arguments.get("deepspeed") and find_spec("deepspeed") is None:
        raise InputError("deepspeed needs the library of that name, which is not installed")
    parsed = {name: _read_json(name, arguments[name]) for name in _JSON_ARGUMENTS if arguments.get(name)}
    _try_compiler(arguments)
    _try_checkpointing(parsed.get("activation_checkpointing_kwargs") or parsed.get("gradient_checkpointing_kwargs"))
    if "lr_scheduler_type" in arguments:
        _try_scheduler(arguments["lr_scheduler_type"], parsed.get("lr_scheduler_kwargs"))
    if not arguments.get("optim_target_modules"):  # such an optimizer needs the real model
        _try_optimizer(arguments, given_names)


def _read_json(name: str, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if value.startswith("{"):
        with as_input_error(f"{name} is not valid JSON", ValueError):
            return json.loads(value)
    if name not in _MAY_NAME_A_FILE:
        raise InputError(f'{name}={value!r} must be JSON of the form {{"key": value}}')
    if not os.path.isfile(value):
        raise InputError(f"{name}={value!r} is neither a file nor JSON")
    return value


def _try_compiler(arguments: Mapping[str, Any]) -> None:
    mode = arguments.get("torch_compile_mode")
    backend = arguments.get("torch_compile_backend")
    if mode or backend:
        with as_input_error("torch_compile_backend or torch_compile_mode is wrong", RuntimeError, ValueError):
            torch.compile(nn.Identity(), mode=mode, backend=backend or "inductor")  # nothing is compiled until a call


def _try_checkpointing(settings: dict[str, Any] | None) -> None:
    if not settings:
        return
    for_torch = {name: value for name, value in settings.items() if name not in ("every_n_layers", "offload")}
    with as_input_error("activation_checkpointing_kwargs is wrong", TypeError, ValueError):
        checkpoint(nn.Identity(), torch.zeros(1, requires_grad=True), **{"use_reentrant": False, **for_torch})


def _try_scheduler(name: str, settings: dict[str, Any] | None) -> None:
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters(), lr=1.0)
    context = f"lr_scheduler_type={getattr(name, 'value', name)} does not work with lr_scheduler_kwargs={settings}"
    with as_input_error(context, TypeError, ValueError):
        get_scheduler(name, optimizer, 0, _NUM_TRIAL_STEPS, settings)


def _try_optimizer(arguments: Mapping[str, Any], given_names: Collection[str]) -> None:
    optimizer = _describe_optimizer(arguments)
    for name in _OPTIMIZER_SETTINGS:
        is_changed = name in given_names and arguments[name] != _DEFAULTS[name]
        if is_changed and _describe_optimizer({**arguments, name: _DEFAULTS[name]}) == optimizer:
            raise UnusedOptionError(name, "would do nothing with this optim", cause="optim")


def _describe_optimizer(arguments: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The optimizer's class and keywords. Real `TrainingArguments` would set up the devices."""
    args: Any = SimpleNamespace(**{**_DEFAULTS, **arguments})
    name = getattr(args.optim, "value", args.optim)
    with as_input_error(f"optim={name} cannot be used", ImportError, ValueError):
        args.optim = OptimizerNames(name)
        optimizer_class, keywords = Trainer.get_optimizer_cls_and_kwargs(args, nn.Linear(1, 1))
    keywords.pop("model", None)
    return optimizer_class, keywords
