"""`train`: from names and options to a trained, scored and saved model."""

import json
import logging
import os
import shlex
from dataclasses import fields
from pathlib import Path
from typing import Any

from datasets import DatasetDict

from ..data.bad_images import check_readable
from ..data.loading import DATA_OPTIONS, Source, load_images
from ..data.summary import describe
from ..training.arguments import VisionTrainingArguments
from ..training.hub import Repository
from ..training.lora import is_adapter
from ..training.task import Task
from ..training.trainer import VisionTrainer
from .defaults import with_defaults
from .evaluation import score
from .opening import ModelSource, Opened, model_class_for, open_trained, preset_family, saved_family, task_named
from .run_command import public_command
from .run_folder import check_free, check_not_source, checkpoint_to_resume, clear_earlier_run, save_recipe
from .starting import new_model, pretrained_model

logger = logging.getLogger(__name__)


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
    Of several processes, the first returns the scores and the others nothing.
    """
    task_class, folder = task_named(task), Path(output_dir).expanduser()
    from_scratch = preset_family(model) is not None
    family = preset_family(model) or saved_family(model, task_class)
    model_class = model_class_for(family, task_class)
    training, loading, overrides = _sort_options(options, family)
    if training.get("lora_rank") and from_scratch:
        raise ValueError(f"lora_rank adapts a trained model, but {model} is an untrained preset")
    if loading.get("streaming") and training.get("max_steps", 0) < 1:
        raise ValueError("a stream has no known length, so streaming needs max_steps")
    checkpoint = checkpoint_to_resume(folder, training.pop("resume_from_checkpoint", None))
    resumes_here = checkpoint is not None and checkpoint.parent.resolve() == folder.resolve()
    check_free(folder, overwrite_output_dir or resumes_here)
    if not resumes_here:
        check_not_source(folder, model, needs_source=bool(training.get("lora_rank")))

    splits = load_images(data, **task_class.data_options | loading)
    if "train" not in splits:
        raise ValueError(f"the data has no train split, only {', '.join(splits)}")
    logger.info(describe(splits))
    named = {"id2label": dict(enumerate(class_names))} if class_names else {}
    settings = {**overrides, **task_class.config_for(splits, data, {**overrides, **named})}
    seed: int = training.setdefault("seed", int(VisionTrainingArguments.seed))
    if checkpoint is not None and not is_adapter(checkpoint):  # its palette and statistics, not new ones
        network, processor = pretrained_model(family, model_class, checkpoint, _still_open(settings), seed, True)
    elif from_scratch:
        network, processor = new_model(family, model_class, str(model), splits["train"], settings, seed)
    else:
        network, processor = pretrained_model(family, model_class, model, settings, seed, task_class.renumbers_classes)
    network._check_room_for_code(folder)

    runner = task_class(network.config, processor)
    held_out = _held_out_splits(runner, splits)
    if not loading.get("skip_bad_images"):  # training would meet these files last
        for name, dataset in held_out.items():
            check_readable(dataset, name)
    training = with_defaults(training, runner, not from_scratch, splits["train"], "validation" in held_out)
    args = VisionTrainingArguments(output_dir=str(folder), **training)
    trainer = VisionTrainer(network, args, None, splits["train"], held_out.get("validation"), processor)
    sources = {"model": model, "data": data if isinstance(data, str | os.PathLike) else None}
    recipe = {**sources, "class_names": class_names, **loading, **overrides, **training}
    if trainer.is_world_process_zero() and not resumes_here:
        clear_earlier_run(folder)
        save_recipe(folder, recipe)
    logger.info(f"Training {network.num_parameters(only_trainable=True):,} parameters on {args.device}.")
    run = trainer.train(resume_from_checkpoint=checkpoint)
    trainer.save_model(_internal_call=True)  # the push waits for the scores
    trainer.save_state()
    if not trainer.is_world_process_zero():
        return {}

    save_recipe(folder, recipe)  # a resumed run may have had other flags
    # Scoring the saved files in float32 gives exactly what `evaluate` prints later.
    saved = open_trained(folder)
    scores = _final_scores(saved, held_out, args.per_device_eval_batch_size, folder)
    results = {
        "task": task,
        "output_dir": str(folder),
        "num_parameters": saved.model.num_parameters(),
        "train_seconds": round(run.metrics["train_runtime"], 1),
        **scores,
    }
    (folder / "results.json").write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")
    saved.task.illustrate(saved.model, folder)
    trainer.create_model_card(
        finetuned_from="" if from_scratch else os.fspath(model),
        dataset=os.fspath(data) if isinstance(data, str | os.PathLike) else None,
        scores=scores,
        command=public_command(task, model, data, {"class_names": class_names, **options}),
    )
    return results | (_push(trainer.repository, folder) if trainer.repository else {})


def _final_scores(saved: Opened, held_out: dict[str, Any], batch_size: int, folder: Path) -> dict[str, Any]:
    reported = list(held_out)[-1] if held_out and saved.task.has_report() else None
    return {
        name: score(*saved, dataset, batch_size, folder / "report" if name == reported else None)
        for name, dataset in held_out.items()
    }


def _push(repository: Repository, folder: Path) -> dict[str, str]:
    try:
        return {"url": repository.upload(folder, "End of training").commit_url}
    except OSError as error:
        branch = ["--revision", repository.revision] if repository.revision else []
        again = shlex.join(["hf-vit-igpt", "push", str(folder), repository.repo_id, *branch])
        raise OSError(f"{error}. The model and its scores are saved; try again with `{again}`") from error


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
