"""The trainer's arguments: a recipe's, with the choices that depend on this machine.

Those choices stay out of the saved recipe, which another machine may run.
"""

import math
import os
from collections.abc import Mapping
from typing import Any

import torch
from datasets import Dataset, IterableDataset

from ..data.workers import default_num_workers
from ..distributed import world_size
from ..hardware import has_fast_bf16, resolve_device
from ..training.arguments import VisionTrainingArguments
from .spec import RunSpec

_PROCESS_GROUP_ARGUMENTS = ("use_cpu", "ddp_backend", "ddp_timeout")


def join_process_group(spec: RunSpec) -> None:
    """In a distributed run, connect the processes, so that the stages before training can broadcast."""
    if world_size() > 1:
        given = spec.request.training_arguments
        _build(spec, {name: given[name] for name in _PROCESS_GROUP_ARGUMENTS if name in given})


def default_stream_workers(device: torch.device) -> int:
    return default_num_workers(device, math.inf)


def build_training_arguments(
    spec: RunSpec, arguments: Mapping[str, Any], train: Dataset | IterableDataset
) -> VisionTrainingArguments:
    return _build(spec, _worker_defaults(spec, arguments, train) | _precision_defaults(spec) | dict(arguments))


def _worker_defaults(spec: RunSpec, arguments: Mapping[str, Any], train: Dataset | IterableDataset) -> dict[str, Any]:
    if "dataloader_num_workers" in spec.given_arguments:
        return {}
    num_workers = arguments.get("dataloader_num_workers")
    if num_workers is None:
        num_workers = default_num_workers(spec.request.device, len(train)) if isinstance(train, Dataset) else 0
    if not num_workers:
        return {}
    return {"dataloader_num_workers": num_workers, "dataloader_persistent_workers": True}


def _precision_defaults(spec: RunSpec) -> dict[str, Any]:
    """A GPU trains in mixed precision, unless the user or the launcher has chosen."""
    is_chosen_by_user = bool(spec.request.training_arguments.keys() & {"bf16", "fp16"})
    is_chosen_by_user |= "auto_bf16" in spec.given_arguments
    is_chosen_by_launcher = os.environ.get("ACCELERATE_MIXED_PRECISION", "no") != "no"
    if spec.request.device.type != "cuda" or is_chosen_by_user or is_chosen_by_launcher:
        return {}
    if has_fast_bf16(on_cpu=False):
        return {"bf16": True}
    return {"fp16": spec.task.trains_in_fp16}


def _build(spec: RunSpec, arguments: dict[str, Any]) -> VisionTrainingArguments:
    folder = spec.folder
    device = None if spec.device is None else resolve_device(spec.device)
    if device is not None and device.type == "cpu":
        arguments = arguments | {"use_cpu": True}
    if arguments.get("push_to_hub") and not arguments.get("hub_model_id"):
        arguments = arguments | {"hub_model_id": folder.path.absolute().name}  # and not the hidden work folder's name
    args = VisionTrainingArguments(output_dir=str(folder.work), **arguments)
    if device is not None and device.type not in ("cpu", "mps") and world_size() == 1:
        args._place_on(device)
    return args
