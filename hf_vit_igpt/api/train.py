"""`train`: from names and options to a trained, scored and saved model."""

import os
import time
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from datasets import DatasetDict
from transformers import PrinterCallback
from transformers.trainer import DEFAULT_PROGRESS_CALLBACK

from ..data.loading import DATA_OPTIONS, Source
from ..global_state import restore_global_state
from ..hub.loading import preset_family
from ..hub.public_command import public_command
from ..models.base_processor import VisionImageProcessor
from ..models.errors import InputError, as_input_error
from ..outputs.files import explain_write_errors
from ..tasks import get_task
from ..tasks.task import Task, card_facts
from ..training.checkpoints import RoomForCheckpoints
from ..training.console import Console, print_status
from ..training.processes import num_processes_launched
from ..training.trainer import VisionTrainer
from .finishing import finish_classifier
from .folds import cross_validate
from .loading import Device, ModelSource, as_saved_model
from .methods import HEAD
from .planning import Plan, Request, plan_run
from .run import Run
from .run_folder import RunFolder, recipe_text
from .saving import Outcome, finish_run, saved_model, scored
from .time_limit import deadline_for, training_seconds

_OF_THE_LAST_RUN = ("push_to_hub", "report_to")


@restore_global_state()
def train(
    task: str,
    data: Source,
    output_dir: str | os.PathLike | None = None,
    *,
    model: ModelSource | None = None,
    processor: VisionImageProcessor | None = None,
    device: Device = None,
    class_names: list[str] | None = None,
    overwrite_output_dir: bool = False,
    method: str | None = None,
    folds: int | None = None,
    teacher: ModelSource | None = None,
    unlabelled_data: Source | None = None,
    **options: Any,
) -> Run:
    """Train a model with the defaults that suit its task, score it on the held-out splits, and save it.

    Args:
        task: `classification`, `segmentation`, `detection`, `reid`, `restoration`, `gan`, `next-pixel`,
            `masked-pixel` or `masked-patch`.
        data: Anything that `load_images` takes.
        output_dir: Gets the model, its card, its plots and its last checkpoint. Without it, no file is kept.
        model: A preset such as `"vit-nano"`, a folder, a Hub id, a `Run`, or a model in memory with its `processor`,
            of which a copy is trained. Each task has a default.
        device: Such as `"cpu"` or `"cuda:1"`. The default is the accelerator, if there is one.
        class_names: For the class ids 0, 1, ..., where the data has only ids.
        overwrite_output_dir: Replace an earlier run, once this one has ended well.
        method: For a pretrained classifier: `head` fits a linear head on frozen features, `finetune` trains
            the network, and `auto`, the default, fine-tunes unless a time limit is too short for that.
        folds: Cross-validate a classifier this many ways, and then train it on every image.
        teacher: A trained model with the data's classes, to distil: one of ours, or a classifier of transformers.
        unlabelled_data: More images, which the teacher labels.
        **options: Any other flag of `hf-vit-igpt train`, such as `time_limit` or `group_by`: a field of
            `VisionTrainingArguments` or of the model's config, or an argument of `load_images`.
    """
    chosen, deadline = get_task(task), deadline_for(options.get("time_limit"))
    if folds is not None:
        _check_folds(folds, chosen, options)
    with ExitStack() as stack:
        place = stack.enter_context(TemporaryDirectory()) if output_dir is None else output_dir
        resume = options.pop("resume_from_checkpoint", None)
        folder = RunFolder(place, resume, overwrite_output_dir)
        if model is None:
            model = (resume and folder.saved_option("model")) or folder.checkpoint or chosen.default_model
            print_status(f"No model was named, so this run starts from {model}.")
        name = _name_of(model)
        teaching = {"teacher": _recorded(teacher), "unlabelled_data": _recorded(unlabelled_data)}
        folder.check_same(teaching)
        source = stack.enter_context(as_saved_model(model, processor))
        request = Request(device, class_names, method, deadline, not folds, teacher, unlabelled_data)
        started = time.monotonic()
        plan = plan_run(
            chosen, data, folder, source, request._replace(deadline=_part_of(deadline, 1 + (folds or 0))), options
        )
        outcome = Outcome(time.monotonic() - started if plan.study or plan.soft_labels else 0.0)
        if folds:
            run_fold = partial(_run_fold, plan, source, request, options)
            scores, outcome.temperature = cross_validate(plan.train, folds, options.get("split_seed", 0), run_fold)
            outcome.scores["cross_validation"] = scores
        given: dict[str, Any] = {"class_names": class_names, "folds": folds, **teaching}
        recipe = recipe_text({"model": name, "data": _name_of(data), **given, **plan.settings})
        try:
            trainer = _fit(plan, folder, recipe, deadline)
        except InputError:
            folder.abandon()
            raise
        facts = card_facts(
            chosen,
            Path(trainer.args.hub_model_id or folder.path).absolute().name,
            base_model=None if preset_family(source) else name or "a model in memory",
            dataset=_name_of(data),
            dataset_name=trainer.args.dataset_name,
            license=trainer.args.license,
            command=public_command(task, name, data, {**given, "method": method, **options}),
        )
        run = finish_run(plan, trainer, folder, recipe, facts, outcome)
        if run.scores:
            if output_dir is None:
                run.output_dir = run.scores["output_dir"] = None
            print_status("\n".join(run._summary()))
            if trainer.args.push_to_hub:
                run.scores["url"] = trainer.repository.upload(folder.path, "End of training").commit_url
        return run


def _part_of(deadline: float | None, num_runs: int) -> float | None:
    return deadline and time.monotonic() + (deadline - time.monotonic()) / num_runs


def _check_folds(folds: int, task: Task, options: dict[str, Any]) -> None:
    if not task.is_classifier or folds < 2 or options.get("streaming") or num_processes_launched() > 1:
        raise InputError(f"folds={folds} must be at least 2, and is for classification of stored data in one process")


def _run_fold(
    whole: Plan, source: str, request: Request, options: dict[str, Any], splits: DatasetDict, num_left: int
) -> tuple[dict[str, Any], float]:
    """The validation scores and the temperature of a run that keeps no file."""
    own = {name: value for name, value in options.items() if name not in (*DATA_OPTIONS, *_OF_THE_LAST_RUN)}
    request = request._replace(holds_out=True, deadline=_part_of(request.deadline, num_left))
    with TemporaryDirectory() as place:
        folder = RunFolder(place, None, False)
        plan = plan_run(whole.task, splits, folder, source, request, own)
        trainer = _fit(plan, folder, recipe_text({}), request.deadline)
        model = saved_model(plan, trainer, Path(place, "model"))
    assert trainer.task_data is not None
    temperature = finish_classifier(plan, model, trainer.task_data, None)
    return scored(plan, trainer, model, splits["validation"])[0], temperature


def _name_of(data: Any) -> str | None:
    return os.fspath(data) if isinstance(data, str | os.PathLike) else None


def _recorded(source: Any) -> str | None:
    return None if source is None else _name_of(source) or "IN_MEMORY"


def _fit(plan: Plan, folder: RunFolder, recipe: str, deadline: float | None) -> VisionTrainer:
    args, validation = plan.args, plan.held_out.get("validation")
    with explain_write_errors(folder.path), as_input_error("a training argument is wrong", ValueError):
        trainer = VisionTrainer(
            plan.model, args, None, plan.soft_labels or plan.train, validation, plan.processor, task=plan.task.name
        )
    if trainer.inference is not None and plan.held_out:
        trainer.inference.metric()  # what scoring needs should stop the run now, not at its end
    trainer.remove_callback(PrinterCallback if args.disable_tqdm else DEFAULT_PROGRESS_CALLBACK)
    trainer.add_callback(RoomForCheckpoints(folder.path))
    if trainer.is_world_process_zero():
        folder.begin(recipe)
    trainer.accelerator.wait_for_everyone()
    if plan.method == HEAD:
        return trainer
    if deadline is not None and trainer._clock is not None:
        trainer._clock.seconds = training_seconds(plan, trainer, deadline)
    print_status(f"Training {plan.model.num_parameters(only_trainable=True):,} parameters on {args.device}.")
    with closing(Console(plan.task.main_metric)) as console:
        trainer.add_callback(console)
        trainer.train(resume_from_checkpoint=folder.checkpoint)
    return trainer
