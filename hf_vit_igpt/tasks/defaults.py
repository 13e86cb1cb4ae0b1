"""The training arguments that a run gets where the user gave none."""

import os
from typing import Any

from datasets import IterableDataset

from ..training.processes import num_launched
from ..training.task import Task

_COMMON_DEFAULTS = {
    "lr_scheduler_type": "cosine",
    "warmup_steps": 0.1,
    "per_device_eval_batch_size": 32,
    "eval_strategy": "epoch",
    "save_strategy": "epoch",
    "save_total_limit": 2,
    "logging_steps": 0.02,
    "disable_tqdm": False,
}

_LORA_RATES = {"learning_rate": 5e-4, "layer_decay": 1.0}
_EVALUATIONS_OF_A_STREAM = 10


def with_defaults(
    given: dict[str, Any], task: Task, pretrained: bool, train_split: Any, has_validation: bool
) -> dict[str, Any]:
    is_stream = isinstance(train_split, IterableDataset)
    # Epochs are chosen to give enough steps, and each process takes its steps through its own share of the images.
    num_images = 1 if is_stream else max(1, len(train_split) // num_launched())
    defaults = _COMMON_DEFAULTS | task.default_arguments(pretrained, num_images)
    defaults["metric_for_best_model"] = task.main_metric
    if "max_steps" in given:
        del defaults["num_train_epochs"]
    if given.get("lora_rank"):
        defaults |= _LORA_RATES
    if "learning_rate" in given and (given.get("freeze_backbone") or given["learning_rate"] > 1e-3):
        defaults.pop("head_learning_rate", None)
    if "bf16" in given:
        defaults.pop("auto_bf16", None)
    if "fsdp" in given or os.environ.get("ACCELERATE_USE_FSDP") == "true":
        defaults.pop("num_preview_images", None)
    if is_stream:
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
