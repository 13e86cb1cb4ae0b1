"""The end of a run: its model is scored, and appears together with all that describes it."""

from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from datasets import Dataset

from ..data.rows import download_if_remote
from ..data.summary import shuffled_images
from ..hub.loading import load_weights
from ..hub.model_card import CardFacts, card_text
from ..models.igpt_sampling import evaluation_mode
from ..outputs.files import Content, write
from ..outputs.folders import OutputFolder
from ..outputs.ownership import CARD_NAME, DESCRIPTION, MODEL, PAGE_NAME, RECIPE_NAMES, STATE_NAME
from ..plots.curves import History, plot_learning_curves
from ..plots.page import Report
from ..tasks.task import Model, SampleRequest
from ..training.trainer import VisionTrainer
from .evaluate import score
from .finishing import finish_classifier
from .planning import Plan
from .report_page import label_issues, report_page
from .run import Run
from .run_folder import RunFolder
from .splitting import SplitRecord


@dataclass
class Outcome:
    """What is known before the last training starts."""

    seconds: float  # that features and the head took
    scores: dict[str, dict[str, Any]] = field(default_factory=dict)
    temperature: float | None = None


def saved_model(plan: Plan, trainer: VisionTrainer, folder: Path) -> Model:
    """Scoring the saved files in float32 gives exactly what `evaluate` prints later."""
    trainer._write_model(folder)
    return load_weights(type(plan.model), str(folder)).to(trainer.args.device)


def scored(
    plan: Plan, trainer: VisionTrainer, model: Model, dataset: Dataset, with_report: bool = False
) -> tuple[dict[str, Any], Report]:
    assert trainer.task_data is not None and trainer.inference is not None
    batch_size = trainer.args.per_device_eval_batch_size
    return score(
        model, plan.task, trainer.task_data, trainer.inference, dataset, batch_size, with_report, plan.num_workers
    )


def finish_run(
    plan: Plan, trainer: VisionTrainer, folder: RunFolder, recipe: str, facts: CardFacts, outcome: Outcome
) -> Run:
    task, work, history = plan.task, OutputFolder(folder.work), trainer.state.log_history
    if not trainer.is_world_process_zero():
        trainer._write_model(work.staging)  # under FSDP, every process hands over its part
        return Run({}, folder.path, trainer.network, plan.processor)
    assert trainer.task_data is not None and trainer.inference is not None
    record = (
        SplitRecord.of(plan.held_out["validation"]) if plan.chose_validation and "validation" in plan.held_out else None
    )
    with work.replacing(MODEL, DESCRIPTION) as staging:
        model = saved_model(plan, trainer, staging)
        temperature = (
            finish_classifier(plan, model, trainer.task_data, outcome.temperature) if task.is_classifier else 1
        )
        model.config.needs_split_record = record is not None and plan.is_regrouped
        (model if plan.method else model.config).save_pretrained(staging)
        trainer.state.save_to_json(staging / STATE_NAME)
        if record is not None:
            record.save(staging)
        model.name_or_path = model.config.name_or_path = str(folder.path)

        facts.scores, report = dict(outcome.scores), Report({}, [])
        for split, dataset in plan.held_out.items():
            is_reported = task.has_report and split == list(plan.held_out)[-1]
            facts.scores[split], report = scored(plan, trainer, model, dataset, is_reported)
        results = {
            "task": task.name,
            "output_dir": str(folder.path),
            "num_parameters": model.num_parameters(),
            "train_seconds": round(outcome.seconds + (history[-1]["train_runtime"] if history else 0), 1),
            **({"method": plan.method, "temperature": temperature} if plan.method else {}),
            **facts.scores,
        }
        plots = {"curves": plot_learning_curves({task.name: History(history, task.main_metric)})} if history else {}
        if task.num_card_samples:
            plots["samples"] = trainer.inference.generate(model, SampleRequest(task.num_card_samples)).plot()
        if task.num_card_completions:
            images = islice(shuffled_images(plan.held_out.get("validation", plan.train)), task.num_card_completions)
            with evaluation_mode(model):
                plots["samples"] = trainer.inference.generate(
                    model, SampleRequest(complete=[*map(download_if_remote, images)])
                ).plot()
        issues = label_issues(plan.study, model.config.class_names)
        page = report_page(facts.name, facts.scores, plots, report.sections + issues.sections)
        files: dict[str, Content] = {RECIPE_NAMES[0]: recipe, "results.json": results}
        files |= {f"{name}.png": plot for name, plot in plots.items()}
        files |= {f"report/{name}": each for name, each in (report.files | issues.files | {PAGE_NAME: page}).items()}
        facts.plots = list(files)
        files[CARD_NAME] = card_text(model, plan.processor, facts)
        for name, content in files.items():
            write(staging / name, content)
    folder.end()
    shown: Any = plots.get("curves") or report.files.get("confusion_matrix.png")
    return Run(results, folder.path, model, plan.processor, shown, record)
