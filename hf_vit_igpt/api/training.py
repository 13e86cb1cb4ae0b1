"""`train`: from names and options to a trained, scored and saved model."""

import os
import shlex
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from transformers import PrinterCallback
from transformers.trainer import DEFAULT_PROGRESS_CALLBACK

from ..data.loading import Source
from ..hub.loading import load_weights, preset_family
from ..hub.model_card import CardFacts, card_text
from ..hub.uploading import Repository
from ..models.base_processor import VisionImageProcessor
from ..models.errors import FileError, InputError, as_input_error
from ..outputs.files import Content, explained_write, write
from ..outputs.folders import OutputFolder
from ..outputs.ownership import CARD_NAME, DESCRIPTION, MODEL, RECIPE_NAMES, STATE_NAME
from ..plots.curves import History, plot_learning_curves
from ..tasks import task_named
from ..tasks.task import SampleRequest, card_facts
from ..training.checkpoints import RoomForCheckpoints
from ..training.console import Console, say
from ..training.trainer import VisionTrainer
from .evaluating import score
from .loading import Device, ModelSource, saved_somewhere
from .planning import Plan, plan_run
from .process_state import leaving_no_trace
from .run import Run
from .run_command import public_command
from .run_folder import RunFolder, recipe_text


@leaving_no_trace()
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
    **options: Any,
) -> Run:
    """Train a model with the defaults that suit its task, score it on the held-out splits, and save it.

    Args:
        task: `classification`, `segmentation`, `detection`, `reid`, `restoration`, `gan`, `next-pixel` or
            `masked-pixel`.
        data: Anything that `load_images` takes.
        output_dir: Gets the model, its card, its plots and its last checkpoint. Without it, no file is kept.
        model: A preset such as `"vit-nano"`, a folder, a Hub id, a `Run`, or a model in memory with its `processor`,
            of which a copy is trained. Each task has a default.
        device: Such as `"cpu"` or `"cuda:1"`. The default is the accelerator, if there is one.
        class_names: For the class ids 0, 1, ..., where the data has only ids.
        overwrite_output_dir: Replace an earlier run, once this one has ended well.
        **options: Any other flag of `hf-vit-igpt train`: a field of `VisionTrainingArguments` or of the model's
            config, or an argument of `load_images`.
    """
    chosen = task_named(task)
    with ExitStack() as stack:
        place = stack.enter_context(TemporaryDirectory()) if output_dir is None else output_dir
        resume = options.pop("resume_from_checkpoint", None)
        folder = RunFolder(place, resume, overwrite_output_dir)
        if model is None:
            model = (resume and folder.saved_option("model")) or folder.checkpoint or chosen.default_model
            say(f"No model was named, so this run starts from {model}.")
        name = os.fspath(model) if isinstance(model, str | os.PathLike) else None
        source = stack.enter_context(saved_somewhere(model, processor))
        plan = plan_run(chosen, data, folder, source, device, class_names, options)
        recipe = {"model": name, "data": _name_of(data), "class_names": class_names, **plan.settings}
        try:
            trainer = _fit(plan, folder, recipe_text(recipe))
        except InputError:
            folder.abandon()
            raise
        facts = card_facts(
            chosen,
            Path(trainer.args.hub_model_id or folder.path).absolute().name,
            base_model=None if preset_family(source) else name or "a model in memory",
            dataset=trainer.args.dataset_name or _name_of(data),
            license=trainer.args.license,
            command=public_command(task, name, data, {"class_names": class_names, **options}),
        )
        run = _finish(plan, trainer, folder, recipe_text(recipe), facts)
        if run.scores:
            if output_dir is None:
                run.output_dir = run.scores["output_dir"] = None
            say("\n".join(run._summary()))
            if trainer.args.push_to_hub:
                run.scores["url"] = _push(trainer.repository, folder.path)
        return run


def _name_of(data: Source) -> str | None:
    return os.fspath(data) if isinstance(data, str | os.PathLike) else None


def _fit(plan: Plan, folder: RunFolder, recipe: str) -> VisionTrainer:
    args, validation = plan.args, plan.held_out.get("validation")
    with explained_write(folder.path), as_input_error("a training argument is wrong", ValueError):
        trainer = VisionTrainer(plan.model, args, None, plan.train, validation, plan.processor, task=plan.task.name)
    if trainer.use is not None and plan.held_out:
        trainer.use.metric()  # what scoring needs should stop the run now, not at its end
    trainer.remove_callback(PrinterCallback if args.disable_tqdm else DEFAULT_PROGRESS_CALLBACK)
    trainer.add_callback(RoomForCheckpoints(folder.path))
    if trainer.is_world_process_zero():
        folder.begin(recipe)
    trainer.accelerator.wait_for_everyone()
    say(f"Training {plan.model.num_parameters(only_trainable=True):,} parameters on {args.device}.")
    with closing(Console(plan.task.main_metric)) as console:
        trainer.add_callback(console)
        trainer.train(resume_from_checkpoint=folder.checkpoint)
    return trainer


def _finish(plan: Plan, trainer: VisionTrainer, folder: RunFolder, recipe: str, facts: CardFacts) -> Run:
    """The model and all that describes it appear together."""
    task, work = plan.task, OutputFolder(folder.work)
    if not trainer.is_world_process_zero():
        trainer._write_model(work.staging)  # under FSDP, every process hands over its part
        return Run({}, folder.path, trainer.network, plan.processor)
    assert trainer.learning is not None and trainer.use is not None
    with work.replacing(MODEL, DESCRIPTION) as staging:
        trainer._write_model(staging)
        trainer.state.save_to_json(staging / STATE_NAME)
        # Scoring the saved files in float32 gives exactly what `evaluate` prints later.
        model = load_weights(type(plan.model), str(staging)).to(trainer.args.device)
        model.name_or_path = model.config.name_or_path = str(folder.path)
        files: dict[str, Content] = {RECIPE_NAMES[0]: recipe}
        for split, dataset in plan.held_out.items():
            is_reported = task.has_report and split == list(plan.held_out)[-1]
            batch_size = trainer.args.per_device_eval_batch_size
            facts.scores[split], report = score(
                model, task, trainer.learning, trainer.use, dataset, batch_size, is_reported
            )
            files |= {f"report/{name}": content for name, content in report.items()}
        files["results.json"] = results = {
            "task": task.name,
            "output_dir": str(folder.path),
            "num_parameters": model.num_parameters(),
            "train_seconds": round(trainer.state.log_history[-1]["train_runtime"], 1),
            **facts.scores,
        }
        files["curves.png"] = curves = plot_learning_curves(
            {task.name: History(trainer.state.log_history, task.main_metric)}
        )
        if task.num_card_samples:
            files["samples.png"] = trainer.use.generate(model, SampleRequest(task.num_card_samples)).plot()
        facts.plots = list(files)
        files[CARD_NAME] = card_text(model, plan.processor, facts)
        for name, content in files.items():
            write(staging / name, content)
    folder.end()
    return Run(results, folder.path, model, plan.processor, curves)


def _push(repository: Repository, folder: Path) -> str:
    try:
        return repository.upload(folder, "End of training").commit_url
    except FileError as error:
        branch = ["--revision", repository.revision] if repository.revision else []
        again = shlex.join(["hf-vit-igpt", "push", str(folder), repository.repo_id, *branch])
        raise FileError(f"{error}. The model and its scores are saved; try again with `{again}`") from error
