"""The options of a resumed run: those of its saved recipe, and the changes to them that can still take effect."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from ..data.split_settings import split_settings
from ..distributed import run_on_main
from ..hub.loading import preset_family
from ..models.remote_code import is_local_path
from ..outputs.recipes import read_saved_recipe
from ..training.arguments import VisionTrainingArguments
from ..training.resuming import refuse_change
from .folder import RunFolder
from .source_names import IN_MEMORY, is_checkpoint_of_run, is_same_source, name_of, recorded_name

# These are not read back. They say where one command runs and whether it publishes, and not what it trains.
_PER_COMMAND_PREFIXES = ("push_to_hub", "report_to", "use_cpu", "ddp_", "fsdp", "deepspeed")
# The checkpoint holds the optimizer, with its parameters and its settings, so a new value would have no effect.
_OPTIMIZER_ARGUMENTS = (
    "learning_rate",
    "head_learning_rate",
    "backbone_learning_rate",
    "layer_decay",
    "weight_decay",
    "optim",
    "optim_args",
    "adam_beta1",
    "adam_beta2",
    "adam_epsilon",
    "muon",
    "freeze_backbone",
    "frozen_blocks",
    "lora_rank",
    "lora_alpha",
)


def read_back_recipe(task_name: str, folder: RunFolder) -> dict[str, Any]:
    if folder.recipe_folder is None:
        return {}
    saved = run_on_main(partial(read_saved_recipe, folder.recipe_folder, task_name))  # other hosts lack the file
    return {name: value for name, value in saved.items() if not name.startswith(_PER_COMMAND_PREFIXES)}


def merge_options(checkpoint: Path | None, saved: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The saved options under the given ones. A change that the checkpoint would overrule is refused."""
    options = {**saved, **given}
    if checkpoint is None or not saved:
        return options

    if is_checkpoint_of_run(given.get("model"), checkpoint):
        options["model"] = saved.get("model")  # the run still started from that one
    _check_same_model(checkpoint, saved.get("model"), name_of(options.get("model")))
    _check_same_teacher(checkpoint, saved, given)

    before = _fixed_settings(saved)
    for name, value in _fixed_settings(options).items():
        if value != before[name]:
            raise refuse_change(checkpoint, f"its {name} was {before[name]}, and is now {value}")
    return options


def _fixed_settings(options: Mapping[str, Any]) -> dict[str, Any]:
    """What the checkpoint's optimizer and its record of the split were made with."""
    settings = {name: options.get(name, getattr(VisionTrainingArguments, name)) for name in _OPTIMIZER_ARGUMENTS}
    split = split_settings(options)
    settings["validation_fraction"] = split.fraction
    settings["split_seed"] = split.seed
    settings["group_by"] = options.get("group_by")
    settings["folds"] = options.get("folds")
    return settings


def _check_same_model(checkpoint: Path, before: str | None, now: str | None) -> None:
    if before is None or now is None or is_same_source(before, now):
        return
    has_moved = preset_family(before) is None and is_local_path(before) and not os.path.exists(before)
    if not has_moved:
        raise refuse_change(checkpoint, f"its run started from {before}, and not from {now}")


def _check_same_teacher(checkpoint: Path, saved: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    """A resumed run must learn from what it learned from before. What was in memory cannot be read back."""
    for name in ("teacher", "unlabelled_data"):
        before = saved.get(name)
        now = recorded_name(given.get(name))
        if now is None and before != IN_MEMORY:
            continue
        if before is None or now is None or not is_same_source(before, now):
            raise refuse_change(checkpoint, f"its {name} was {before or 'none'}, and is now {now or 'none'}")
