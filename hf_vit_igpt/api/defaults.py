"""The training arguments that a run gets where the user gave none."""

import math
import os
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset, IterableDataset

from ..hardware import has_fast_bf16
from ..outputs.ownership import is_format_1
from ..tasks.task import Duration, Task, TaskData
from ..training.clock import NO_END
from ..training.processes import num_processes_launched

_COMMON_DEFAULTS = {
    "lr_scheduler_type": "cosine",
    "warmup_steps": 0.1,
    "per_device_eval_batch_size": 32,
    "eval_strategy": "epoch",
    "save_strategy": "epoch",
    "logging_steps": 0.02,
    "disable_tqdm": False,
}

_LORA_DEFAULTS = {"learning_rate": 5e-4, "layer_decay": 1.0}
_STEP_SIZES = ("per_device_train_batch_size", "gradient_accumulation_steps")
_EVALUATIONS_OF_A_STREAM = 10


def _num_epochs(
    given: dict[str, Any], defaults: dict[str, Any], task_data: TaskData, duration: Duration, num_images: int
) -> int:
    """Enough for the task's least number of steps. Each process takes its steps through its own part of the images."""
    settings = {"gradient_accumulation_steps": 1} | defaults | given
    batch_size, accumulated = (max(1, settings[name]) for name in _STEP_SIZES)
    num_batches = task_data.batches_per_epoch(max(1, num_images // num_processes_launched()), batch_size)
    return duration.num_epochs(math.ceil(num_batches / accumulated))


def for_hardware(given: dict[str, Any], task: Task, device: torch.device, num_workers: int) -> dict[str, Any]:
    """Workers and mixed precision. They stay out of the recipe, which another machine may run."""
    chosen: dict[str, Any] = {}
    if "dataloader_num_workers" not in given and num_workers:
        chosen.update(dataloader_num_workers=num_workers, dataloader_persistent_workers=True)
    is_told = given.keys() & {"bf16", "fp16", "auto_bf16"} or os.environ.get("ACCELERATE_MIXED_PRECISION", "no") != "no"
    if device.type == "cuda" and not is_told:
        chosen.update({"bf16": True} if has_fast_bf16(on_cpu=False) else {"fp16": task.trains_in_fp16})
    return {name: value for name, value in chosen.items() if name not in given}


def with_defaults(
    given: dict[str, Any],
    task: Task,
    task_data: TaskData,
    duration: Duration,
    suited: dict[str, Any],
    train_split: Dataset | IterableDataset,
    has_validation: bool,
    checkpoint: Path | None,
) -> dict[str, Any]:
    is_stream = isinstance(train_split, IterableDataset)
    defaults = _COMMON_DEFAULTS | suited | {"metric_for_best_model": task.main_metric}
    if is_timed := bool(given.get("time_limit")) and not given.keys() & {"max_steps", "num_train_epochs"}:
        defaults.update(max_steps=NO_END, eval_steps=NO_END)  # the clock says when to evaluate, to save and to end
    elif "max_steps" not in given:
        # The first release counted steps at the default batch size, and its runs keep their length.
        defaults["num_train_epochs"] = _num_epochs(
            {} if is_format_1(checkpoint) else given, defaults, task_data, duration, len(train_split)
        )
    # Resuming needs the last checkpoint alone. Who says when to save may want one to go back to.
    defaults["save_total_limit"] = 2 if given.keys() & {"save_steps", "save_strategy", "eval_steps"} else 1
    if given.get("lora_rank"):
        defaults |= _LORA_DEFAULTS
    if given.keys() & {"lora_rank", "optim"}:
        defaults.pop("muon", None)
    if "learning_rate" in given and (given.get("freeze_backbone") or given["learning_rate"] > 1e-3):
        defaults.pop("head_learning_rate", None)
    if given.keys() & {"bf16", "fp16"}:
        defaults.pop("auto_bf16", None)
    if "fsdp" in given or os.environ.get("ACCELERATE_USE_FSDP") == "true":
        defaults.pop("num_preview_images", None)
        defaults.pop("muon", None)
    if is_stream and not is_timed:
        defaults["eval_steps"] = given.get("save_steps") or max(1, given["max_steps"] // _EVALUATIONS_OF_A_STREAM)
    if interval := given.get("eval_steps", defaults.get("eval_steps")):
        defaults.update(eval_strategy="steps", save_strategy="steps", save_steps=interval)
    if "save_steps" in given:
        defaults["save_strategy"] = "steps"
    if not has_validation:
        defaults["eval_strategy"] = "no"
    merged = defaults | given
    in_step = merged["eval_strategy"] == merged["save_strategy"] and merged.get("eval_steps") == merged.get(
        "save_steps"
    )
    if merged["eval_strategy"] == "no" or not in_step:
        defaults.pop("load_best_model_at_end", None)
    return defaults | given
