"""`train`: from names and options to a trained, scored and saved model."""

import json
import logging
import os
from dataclasses import fields
from pathlib import Path
from typing import Any

from datasets import DatasetDict

from ..data.loading import Source, load_images
from ..data.summary import describe
from ..plots.curves import History, plot_learning_curves
from ..training.arguments import VisionTrainingArguments
from ..training.task import Task
from ..training.trainer import VisionTrainer
from .evaluation import score
from .opening import ModelSource, model_class_for, open_trained, preset_family, saved_family, task_named
from .run_folder import check_free, checkpoint_to_resume, clear_earlier_run, save_recipe
from .starting import new_model, pretrained_model

logger = logging.getLogger(__name__)

DATA_OPTIONS = tuple(load_images.__kwdefaults__ or ())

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


def train(
    task: str,
    model: ModelSource,
    data: Source,
    output_dir: str | os.PathLike,
    *,
    class_names: list[str] | None = None,
    overwrite_output_dir: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Train `model` (a preset, folder or Hub id), save it in `output_dir`, and return its held-out scores.

    `options` are fields of `VisionTrainingArguments` or of the model's config, or arguments of `load_images`.
    Those not given get defaults that suit the task, and differ between fine-tuning and training from scratch.
    """
    task_class, folder = task_named(task), Path(output_dir).expanduser()
    from_scratch = preset_family(model) is not None
    family = preset_family(model) or saved_family(model)
    model_class = model_class_for(family, task_class)
    training, loading, overrides = _sort_options(options, family)
    checkpoint = checkpoint_to_resume(folder, training.pop("resume_from_checkpoint", None))
    resumes_here = checkpoint is not None and checkpoint.parent.resolve() == folder.resolve()
    check_free(folder, overwrite_output_dir or resumes_here)

    splits = load_images(data, **loading)
    if "train" not in splits:
        raise ValueError(f"the data has no train split, only {', '.join(splits)}")
    logger.info(describe(splits))
    named = {"id2label": dict(enumerate(class_names))} if class_names else {}
    settings = {**overrides, **task_class.config_for(splits, data, {**overrides, **named})}
    seed = training.get("seed", VisionTrainingArguments.seed)
    if checkpoint is not None:  # its palette and statistics, not new ones
        network, processor = pretrained_model(family, model_class, checkpoint, _still_open(settings), seed)
    elif from_scratch:
        network, processor = new_model(family, model_class, str(model), splits["train"], settings, seed)
    else:
        network, processor = pretrained_model(family, model_class, model, settings, seed)

    runner = task_class(network.config, processor)
    held_out = _held_out_splits(runner, splits)
    training = _with_defaults(training, runner, not from_scratch, len(splits["train"]), "validation" in held_out)
    args = VisionTrainingArguments(output_dir=str(folder), **training)
    trainer = VisionTrainer(network, args, None, splits["train"], held_out.get("validation"), processor)
    if trainer.is_world_process_zero():
        if not resumes_here:
            clear_earlier_run(folder)
        sources = {"model": model, "data": data if isinstance(data, str | os.PathLike) else None}
        save_recipe(folder, {**sources, "class_names": class_names, **loading, **overrides, **training})
    logger.info(f"Training {network.num_parameters(only_trainable=True):,} parameters on {args.device}.")
    run = trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    trainer.save_model()
    trainer.save_state()

    results = {
        "task": task,
        "output_dir": str(folder),
        "num_parameters": network.num_parameters(),
        "train_seconds": round(run.metrics["train_runtime"], 1),
    }
    if trainer.is_world_process_zero():
        plot_learning_curves({task: History(trainer.state.log_history, runner.main_metric)}, folder / "curves.png")
        # Scoring the saved files in float32 gives exactly what `evaluate` prints later.
        saved = open_trained(folder)
        for name, dataset in held_out.items():
            results[name] = score(*saved, dataset, args.per_device_eval_batch_size)
        (folder / "results.json").write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")
    return results


def _sort_options(options: dict[str, Any], family: Any) -> tuple[dict[str, Any], ...]:
    """Into training arguments, data options and config fields."""
    rest = dict(options)
    kinds = (
        [field.name for field in fields(VisionTrainingArguments)],
        DATA_OPTIONS,
        [field.name for field in family.config_class.own_fields()],
    )
    sorted_options = tuple({name: rest.pop(name) for name in names if name in rest} for names in kinds)
    if rest:
        raise ValueError(f"{', '.join(rest)}: not a training argument, a data option or a field of {family.name}")
    return sorted_options


def _still_open(settings: dict[str, Any]) -> dict[str, Any]:
    """A fitted palette may be shorter than was asked for, and resuming must not ask again."""
    return {name: value for name, value in settings.items() if name != "num_colors"}


def _held_out_splits(task: Task, splits: DatasetDict) -> dict[str, Any]:
    held_out = {name: dataset for name, dataset in splits.items() if name != "train" and task.can_score(dataset)}
    for name in splits.keys() - held_out.keys() - {"train"}:
        logger.warning(f"The {name} split has nothing to score against, and is not used.")
    if "test" in held_out:
        task.rows(held_out["test"])  # a mismatch should stop the run now, not after training
    return held_out


def _with_defaults(
    given: dict[str, Any], task: Task, pretrained: bool, num_images: int, has_validation: bool
) -> dict[str, Any]:
    defaults = _COMMON_DEFAULTS | task.default_arguments(pretrained, num_images)
    defaults["metric_for_best_model"] = task.main_metric
    if "learning_rate" in given and (given.get("freeze_backbone") or given["learning_rate"] > 1e-3):
        defaults.pop("head_learning_rate", None)
    if "bf16" in given:
        defaults.pop("auto_bf16", None)
    if "eval_steps" in given:
        defaults.update(eval_strategy="steps", save_strategy="steps", save_steps=given["eval_steps"])
    if "save_steps" in given:
        defaults["save_strategy"] = "steps"
    if not has_validation:
        defaults["eval_strategy"] = "no"
    merged = defaults | given
    if merged["eval_strategy"] == "no" or merged["eval_strategy"] != merged["save_strategy"]:
        defaults.pop("load_best_model_at_end", None)
    return defaults | given
