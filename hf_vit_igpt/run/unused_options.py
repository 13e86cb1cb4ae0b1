"""Refusing an option of `train` that would do nothing, so that nobody believes it took effect.

To cover a new training argument, add it to a rule. A task's own options and a config's fields have
their own declarations: `Option.needs` and `VisionConfig.head_fields`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from ..distributed import world_size
from ..models.base_model import VisionPreTrainedModel
from ..models.errors import UnusedOptionError
from ..tasks.base.options import TASK_ARGUMENTS, is_on
from ..tasks.base.task import Task
from ..training.arguments import VisionTrainingArguments

Settings = Mapping[str, Any]

_DEFAULTS = {field.name: field.default for field in fields(VisionTrainingArguments)}
# Trainer's arguments for language models, or for a loop that `train` does not have.
_NEVER_READ = (
    "average_tokens_across_devices",
    "batch_eval_metrics",
    "eval_accumulation_steps",
    "eval_do_concat_batches",
    "eval_use_gather_object",
    "include_for_metrics",
    "include_num_input_tokens_seen",
    "label_names",
    "length_column_name",
    "liger_kernel_config",
    "neftune_noise_alpha",
    "prediction_loss_only",
    "remove_unused_columns",
    "use_cache",
    "use_liger_kernel",
)
# transformers' example scripts read these. `train` always does all three, so only `true` is accepted.
_ALWAYS_DONE = {
    "do_train": "train always trains; use evaluate to score a model",
    "do_eval": "a run always ends by scoring; eval_strategy=no stops the evaluations before that",
    "do_predict": "a run always scores the test split, if the data has one",
}
_DROPOUT_FIELDS = ("hidden_dropout_prob", "attention_probs_dropout_prob", "drop_path_rate")
_SCHEDULES_WITHOUT_WARMUP = ("constant", "reduce_lr_on_plateau", "greedy")


@dataclass(frozen=True)
class _Rule:
    """The `options` do nothing if `applies` holds for the value of the setting `cause`."""

    options: tuple[str, ...]
    cause: str
    applies: Callable[[Any], bool]
    reason: str


def _is_off(value: Any) -> bool:
    return not is_on(value)


def _is_not_steps(strategy: Any) -> bool:
    return strategy != "steps"


_RULES = (
    _Rule(("num_train_epochs",), "max_steps", lambda steps: steps > 0, "with max_steps, which sets the run's length"),
    _Rule(("lora_alpha",), "lora_rank", _is_off, "without lora_rank"),
    _Rule(("randaugment_ops",), "randaugment_magnitude", _is_off, "without randaugment_magnitude"),
    _Rule(("randaugment_magnitude",), "randaugment_ops", _is_off, "with randaugment_ops=0"),
    _Rule(
        ("layer_decay", "backbone_learning_rate", "frozen_blocks"),
        "freeze_backbone",
        is_on,
        "with freeze_backbone, which trains the head alone",
    ),
    _Rule(
        ("warmup_steps",),
        "lr_scheduler_type",
        lambda name: name in _SCHEDULES_WITHOUT_WARMUP,
        "with this lr_scheduler_type, which has no warm-up",
    ),
    _Rule(
        ("lr_scheduler_kwargs",),
        "lr_scheduler_type",
        lambda name: name in ("constant", "constant_with_warmup"),
        "with a constant learning rate",
    ),
    _Rule(
        ("eval_steps", "eval_delay", "metric_for_best_model", "greater_is_better", "num_preview_images"),
        "eval_strategy",
        _is_off,
        "in a run with no evaluations, for lack of a validation split or by eval_strategy=no",
    ),
    _Rule(("eval_on_start",), "has_validation", _is_off, "without a validation split"),
    _Rule(("eval_steps",), "eval_strategy", _is_not_steps, "unless eval_strategy is steps"),
    _Rule(("save_steps",), "save_strategy", _is_not_steps, "unless save_strategy is steps"),
    _Rule(("save_total_limit", "save_only_model"), "save_strategy", _is_off, "with save_strategy=no"),
    _Rule(("logging_steps",), "logging_strategy", _is_not_steps, "unless logging_strategy is steps"),
    _Rule(("auto_bf16",), "fp16", is_on, "with fp16"),
    _Rule(("fp16", "dataloader_pin_memory", "torch_empty_cache_steps"), "use_cpu", is_on, "on a CPU"),
    _Rule(
        ("dataloader_persistent_workers", "dataloader_prefetch_factor", "dataloader_multiprocessing_context"),
        "dataloader_num_workers",
        _is_off,
        "without workers; give dataloader_num_workers",
    ),
    _Rule(
        ("activation_checkpointing_kwargs", "gradient_checkpointing_kwargs"),
        "gradient_checkpointing",
        _is_off,
        "without activation_checkpointing",
    ),
    _Rule(
        ("train_sampling_strategy",),
        "train_sampling_strategy",
        lambda name: name not in ("random", "sequential"),
        "unless it is random or sequential, as images have no length",
    ),
    _Rule(
        ("optim_target_modules",),
        "optim",
        lambda name: not name.startswith(("galore", "apollo")),
        "unless optim is GaLore or APOLLO",
    ),
    _Rule(
        ("hub_model_id", "hub_token", "hub_strategy", "hub_revision", "hub_always_push"),
        "push_to_hub",
        _is_off,
        "without push_to_hub",
    ),
    _Rule(
        ("run_name", "project", "trackio_space_id", "trackio_bucket_id", "trackio_static_space_id"),
        "report_to",
        _is_off,
        "without report_to",
    ),
    _Rule(("debug",), "debug", lambda options: "tpu_metrics_debug" in options, "with tpu_metrics_debug, without a TPU"),
    _Rule(("fsdp_config",), "fsdp", _is_off, "without fsdp"),
    _Rule(
        (*(name for name in _DEFAULTS if name.startswith("ddp_")), "fsdp", "save_on_each_node", "log_level_replica"),
        "num_processes",
        lambda count: count == 1,
        "in one process",
    ),
)
# No task has a default for these, so they are off unless they are given.
_OFF_UNLESS_GIVEN = ("lora_rank", "push_to_hub", "report_to", "fsdp")


def check_options_have_effect(task: Task, given: Settings, is_resumed: bool) -> None:
    """Every refusal that needs no data. `given` has the training arguments of this command."""
    changed = {name: value for name, value in given.items() if name in _DEFAULTS and value != _DEFAULTS[name]}
    task.check_options([name for name in TASK_ARGUMENTS if name in changed], task.training_arguments)
    for name in _NEVER_READ:
        if name in changed and changed[name] != []:
            raise UnusedOptionError(name, "would do nothing: it is an argument of Trainer that train has no use for")
    for name, reason in _ALWAYS_DONE.items():
        if name in given and not given[name]:
            raise UnusedOptionError(name, f"cannot be false: {reason}")
    has_other_learning_rate = given.get("head_learning_rate") or given.get("backbone_learning_rate")
    if given.get("learning_rate") == 0 and not has_other_learning_rate:
        raise UnusedOptionError("learning_rate", "is 0, which would train nothing; freeze_backbone trains a head alone")
    if not is_resumed:  # or else the saved recipe has a say, and `check_recipe_uses` decides
        _apply_rules(given, {**dict.fromkeys(_OFF_UNLESS_GIVEN), **given})


def check_recipe_uses(given: Settings, arguments: Settings, has_validation: bool) -> None:
    """The refusals that depend on the task's defaults, the data or the machine. `arguments` are the trainer's."""
    settings = {**_DEFAULTS, **arguments, "has_validation": has_validation}
    if given.get("save_strategy") == "best" and settings["eval_strategy"] == "no":
        raise UnusedOptionError("save_strategy", "cannot be best in a run with no evaluations", cause="eval_strategy")
    settings["gradient_checkpointing"] = settings["gradient_checkpointing"] or settings.get("activation_checkpointing")
    _apply_rules(given, settings)


def check_stepless_run_reads(given: Settings) -> None:
    """Refuse a config field that acts only in a gradient step. `given` has all options of this command."""
    for name in _DROPOUT_FIELDS:
        if given.get(name):
            raise UnusedOptionError(name, "would do nothing in a run that takes no gradient steps", cause="method")


def check_head_reads(task: Task, model_class: type[VisionPreTrainedModel], field_names: set[str]) -> None:
    """Refuse a config field that only another head of the family reads."""
    head_fields = model_class.config_class.head_fields
    of_any_head = {name for names in head_fields.values() for name in names}
    of_this_head = head_fields.get(model_class._auto_class, ())
    task.check_options(of_any_head & field_names, of_this_head)


def _switched_on(given: Settings) -> list[str]:
    """An option that is switched off says what the run does anyway."""
    names = []
    for name, value in given.items():
        is_off_by_default_value = name in TASK_ARGUMENTS and value == _DEFAULTS[name]
        if is_on(value) and not is_off_by_default_value:
            names.append(name)
    return names


def _apply_rules(given: Settings, settings: Settings) -> None:
    """A rule whose cause is not among the `settings` is passed over."""
    settings = {**settings, "num_processes": world_size()}
    switched_on = _switched_on(given)
    for rule in _RULES:
        unused = [name for name in rule.options if name in switched_on]
        if unused and rule.cause in settings and rule.applies(settings[rule.cause]):
            raise UnusedOptionError(unused[0], f"would do nothing {rule.reason}", cause=rule.cause)
