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
from ..models.base_config import VisionConfig
from ..models.vit_config import PatchViTConfig
from ..tasks.base.task import Task
from ..tasks.loading import Device
from ..training.arguments import VisionTrainingArguments
from ..training.processes import check_launch
from .spec import RunSpec

_PROCESS_GROUP_ARGUMENTS = ("use_cpu", "ddp_backend", "ddp_timeout")


def join_process_group(options: Mapping[str, Any], device: Device) -> None:
    """In a distributed run, connect the processes, so that every stage can broadcast.

    Building training arguments is what creates the process group, with the backend and the timeout that they name.
    """
    if world_size() == 1:
        return
    arguments = {name: options[name] for name in _PROCESS_GROUP_ARGUMENTS if options.get(name) is not None}
    if resolve_device(device).type == "cpu":
        arguments["use_cpu"] = True
    check_launch(VisionTrainingArguments(**arguments))


def default_stream_workers(device: torch.device) -> int:
    return default_num_workers(device, math.inf)


def build_training_arguments(
    spec: RunSpec, recipe_arguments: Mapping[str, Any], train: Dataset | IterableDataset, config: VisionConfig
) -> VisionTrainingArguments:
    device = spec.request.device
    arguments = worker_defaults(spec, recipe_arguments, train)
    if device.type == "cuda" and not _is_precision_chosen(spec):
        arguments |= choose_gpu_precision(spec.task, config)
    arguments |= recipe_arguments
    if device.type == "cpu":
        arguments["use_cpu"] = True
    if arguments.get("push_to_hub") and not arguments.get("hub_model_id"):
        arguments["hub_model_id"] = spec.folder.path.absolute().name  # and not the hidden work folder's name
    args = VisionTrainingArguments(output_dir=str(spec.folder.work), **arguments)
    # Trainer finds the only MPS device, and a launched process's own GPU, by itself.
    if spec.device is not None and device.type not in ("cpu", "mps") and world_size() == 1:
        args.place_on(device)
    return args


def worker_defaults(spec: RunSpec, arguments: Mapping[str, Any], train: Dataset | IterableDataset) -> dict[str, Any]:
    if "dataloader_num_workers" in spec.given_arguments:
        return {}
    num_workers = arguments.get("dataloader_num_workers")
    if num_workers is None:
        num_workers = default_num_workers(spec.request.device, len(train)) if isinstance(train, Dataset) else 0
    if not num_workers:
        return {}
    return {"dataloader_num_workers": num_workers, "dataloader_persistent_workers": True}


def _is_precision_chosen(spec: RunSpec) -> bool:
    """By the user or by the launcher."""
    if spec.request.training_arguments.keys() & {"bf16", "fp16"} or "auto_bf16" in spec.given_arguments:
        return True
    return os.environ.get("ACCELERATE_MIXED_PRECISION", "no") != "no"


def choose_gpu_precision(task: Task, config: VisionConfig) -> dict[str, bool]:
    """bf16 where the GPU has it. Otherwise fp16, unless its small range is a danger to this task or this model."""
    if has_fast_bf16(on_cpu=False):
        return {"bf16": True}
    # Rotary positions mark DINOv3 and the models tuned from it. Its authors advise against fp16.
    is_dinov3 = isinstance(config, PatchViTConfig) and config.rotary_base is not None
    return {"fp16": task.trains_in_fp16 and not is_dinov3}
