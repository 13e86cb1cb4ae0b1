"""A run's recipe: the task's defaults, completed by those that all tasks share, under what the user gave.

A flag changes its own value. Another default changes with it only where the two would otherwise contradict each other.
"""

import math
import os
from collections.abc import Mapping
from typing import Any

from datasets import IterableDataset

from ..distributed import world_size
from ..outputs.recipes import format_recipe
from ..tasks.base.training import Duration, InitialModel, Recipe, TaskDefaults, TaskTraining
from ..training.clock import NO_END
from ..training.stock_arguments import try_stock_arguments
from .arguments import default_stream_workers, worker_defaults
from .source_names import name_of, recorded_name
from .spec import RunSpec
from .splits import Splits
from .unused_options import check_recipe_uses, check_stepless_run_reads

_COMMON_DEFAULTS = {
    "lr_scheduler_type": "cosine",
    "warmup_steps": 0.1,
    "per_device_eval_batch_size": 32,
    "eval_strategy": "epoch",
    "save_strategy": "epoch",
    "save_total_limit": 1,  # resuming needs only the last checkpoint
    "logging_steps": 0.02,
    "disable_tqdm": False,
}
_LORA_DEFAULTS = {"learning_rate": 5e-4, "layer_decay": 1.0}
_NUM_EVALUATIONS_OF_A_STREAM = 10
_CHECKPOINTS_OF_OWN_SCHEDULE = 2  # a user who sets a save schedule may want to go back one checkpoint


def choose_recipe(spec: RunSpec, task_training: TaskTraining, initial: InitialModel, splits: Splits) -> Recipe:
    """Refuses a flag that would do nothing in the recipe."""
    recipe = _complete_recipe(spec, task_training, initial, splits)
    if recipe.takes_steps:
        workers = worker_defaults(spec, recipe.training_arguments, splits.datasets["train"])
        arguments = {**workers, **recipe.training_arguments, "use_cpu": spec.request.device.type == "cpu"}
        check_recipe_uses(spec.given_arguments, arguments, has_validation="validation" in splits.datasets)
        try_stock_arguments(arguments, spec.given_names)  # again, beside the task's defaults
    else:
        check_stepless_run_reads(spec.options)
    return recipe


def _complete_recipe(spec: RunSpec, task_training: TaskTraining, initial: InitialModel, splits: Splits) -> Recipe:
    """A resumed run starts from its saved recipe, and any other from the defaults."""
    if spec.saved_recipe is not None:
        return Recipe(
            training_arguments=_override(spec.saved_recipe.training_arguments, spec.given_arguments, splits),
            task_options={**spec.saved_recipe.task_options, **spec.request.task_options},
        )
    task_defaults = task_training.choose_recipe(initial.model, initial.processor, splits.datasets)
    task_options = {**task_defaults.task_options, **spec.request.task_options}
    given = spec.request.training_arguments
    if task_defaults.duration is None:
        return Recipe(training_arguments=given, task_options=task_options, takes_steps=False)
    defaults = _default_arguments(spec, task_defaults, initial, splits)
    return Recipe(training_arguments=_override(defaults, given, splits), task_options=task_options)


def recipe_options(spec: RunSpec, splits: Splits, recipe: Recipe) -> dict[str, Any]:
    """Every setting of the run, as the keywords of `train` that repeat it."""
    return {
        "model": spec.model_name,
        "data": name_of(spec.data),
        "class_names": spec.class_names,
        "folds": spec.folds or splits.num_folds or None,
        "teacher": recorded_name(spec.options.get("teacher")),
        "unlabelled_data": recorded_name(spec.unlabelled_data),
        **recipe.task_options,
        **spec.data_options,
        "group_by": splits.group_by,
        **spec.request.config_fields,
        **recipe.training_arguments,
    }


def recipe_text(spec: RunSpec, splits: Splits, recipe: Recipe) -> str:
    return format_recipe(recipe_options(spec, splits, recipe))


def _default_arguments(
    spec: RunSpec, task_defaults: TaskDefaults, initial: InitialModel, splits: Splits
) -> dict[str, Any]:
    given = spec.request.training_arguments
    defaults = {**_COMMON_DEFAULTS, **task_defaults.training_arguments}
    defaults["metric_for_best_model"] = spec.task.main_metric_for(initial.model.config)
    defaults["seed"] = spec.seed

    if given.get("lora_rank"):
        defaults |= _LORA_DEFAULTS
        defaults.pop("muon", None)  # it is for whole matrices
    if given.get("freeze_backbone") and "head_learning_rate" in defaults:
        defaults["learning_rate"] = defaults.pop("head_learning_rate")  # only the head trains, so it is the one rate
    if given.get("fsdp") or os.environ.get("ACCELERATE_USE_FSDP") == "true":
        defaults.pop("num_preview_images", None)  # both need whole weights
        defaults.pop("muon", None)

    train = splits.datasets["train"]
    has_max_steps = given.get("max_steps", -1) >= 0
    assert task_defaults.duration is not None
    has_schedule = has_max_steps or "num_train_epochs" in given or not task_defaults.duration.fills_time_limit
    if given.get("time_limit") and not has_schedule:
        defaults.update(max_steps=NO_END, eval_steps=NO_END)  # the clock says when to evaluate, to save and to end
    elif isinstance(train, IterableDataset):
        interval = max(1, given.get("max_steps", 0) // _NUM_EVALUATIONS_OF_A_STREAM)
        defaults["eval_steps"] = given.get("save_steps") or interval
        if given.get("save_steps"):
            defaults["save_total_limit"] = _CHECKPOINTS_OF_OWN_SCHEDULE
    elif not has_max_steps:
        num_images = len(train) if splits.distillation_set is None else len(splits.distillation_set)
        arguments = {**defaults, **given}
        defaults["num_train_epochs"] = _num_epochs(spec, initial, task_defaults.duration, arguments, num_images)
    if isinstance(train, IterableDataset):
        # A stream's order depends on the number of workers, so a resumed run must have the same.
        defaults["dataloader_num_workers"] = default_stream_workers(spec.request.device)
    if "eval_steps" in defaults:
        defaults.update(eval_strategy="steps", save_strategy="steps", save_steps=defaults["eval_steps"])
    return defaults


def _num_epochs(
    spec: RunSpec, initial: InitialModel, duration: Duration, arguments: Mapping[str, Any], num_images: int
) -> int:
    """Enough for the task's minimum of steps. Each process takes its steps through its own part of the images."""
    batch_size = max(1, arguments["per_device_train_batch_size"])
    accumulation_steps = max(1, arguments.get("gradient_accumulation_steps", 1))
    images_per_process = max(1, num_images // world_size())
    task_data = spec.task.data(initial.model.config, initial.processor)
    num_batches = task_data.batches_per_epoch(images_per_process, batch_size)
    return duration.num_epochs(math.ceil(num_batches / accumulation_steps))


def _override(defaults: Mapping[str, Any], given: Mapping[str, Any], splits: Splits) -> dict[str, Any]:
    """The defaults under the given values. A default that would cancel one of those values gives way."""
    arguments = dict(defaults)
    changed = {name for name, value in given.items() if name not in defaults or defaults[name] != value}
    if "num_train_epochs" in changed:
        arguments.pop("max_steps", None)
    if changed & {"bf16", "fp16"}:
        arguments.pop("auto_bf16", None)
    if "eval_steps" in changed:
        arguments.update(eval_strategy="steps", save_strategy="steps", save_steps=given["eval_steps"])
    if "save_steps" in changed:
        arguments["save_strategy"] = "steps"
    if changed & {"eval_steps", "save_steps", "save_strategy"}:
        arguments["save_total_limit"] = _CHECKPOINTS_OF_OWN_SCHEDULE
    if "validation" not in splits.datasets:
        arguments["eval_strategy"] = "no"
    if given.get("eval_strategy", arguments["eval_strategy"]) == "no":
        arguments.pop("metric_for_best_model", None)
    if not _saves_at_each_evaluation({**arguments, **given}):
        arguments.pop("load_best_model_at_end", None)
    return {**arguments, **given}


def _saves_at_each_evaluation(arguments: Mapping[str, Any]) -> bool:
    if arguments["eval_strategy"] == "no" or arguments["eval_strategy"] != arguments["save_strategy"]:
        return False
    return arguments.get("eval_steps") == arguments.get("save_steps")
