"""The last stage: the model appears in its folder, together with all that describes it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from PIL import Image

from ..console import print_status
from ..data.rows import download_if_remote
from ..data.summary import shuffled_images
from ..hub.model_card import card_text
from ..hub.public_command import public_command
from ..models.evaluation import evaluation_mode
from ..outputs.files import Content, explain_write_errors, write
from ..outputs.integrity import STATE_NAME
from ..outputs.ownership import CARD_NAME, OUT_OF_FOLD_NAME, PAGE_NAME, RECIPE_NAME, RESULTS_NAME
from ..outputs.recipes import format_recipe
from ..plots.curves import History, plot_learning_curves
from ..plots.page import Report, join_reports
from ..tasks.base.held_out import HeldOutPredictions
from ..tasks.base.inference import SampleRequest
from ..tasks.base.leaks import describe_leaks, flatten_scores
from ..tasks.base.report_page import render_report_page
from ..tasks.base.scoring import Evaluation
from ..tasks.base.task import card_facts
from ..tasks.base.training import Recipe, TaskResults
from .fitting import FittedModel
from .fold_record import encode_out_of_fold
from .recipe import recipe_options
from .result import Run
from .source_names import name_of, recorded_name
from .spec import RunSpec
from .splits import Splits


@dataclass(frozen=True, kw_only=True)
class Findings:
    """All that a run found out about its model and its data."""

    inputs: str | None  # what the model sees
    out_of_fold: HeldOutPredictions | None  # calibrated
    task_results: TaskResults
    evaluations: Mapping[str, Evaluation]
    data_report: Report

    @property
    def scores(self) -> dict[str, dict[str, Any]]:
        """By split."""
        return {name: evaluation.scores for name, evaluation in self.evaluations.items()}

    @property
    def report(self) -> Report:
        parts = []
        for name, evaluation in self.evaluations.items():
            is_out_of_fold = "folds" in evaluation.scores
            parts.append(evaluation.report.about("train split, out of fold" if is_out_of_fold else f"{name} split"))
        return join_reports([*parts, self.task_results.report, self.data_report])


def save_run(spec: RunSpec, splits: Splits, recipe: Recipe, fitted: FittedModel, findings: Findings) -> Run:
    model = fitted.model
    trainer = fitted.trainer
    folder = spec.folder
    output_dir = None if folder.is_temporary else folder.path
    model.name_or_path = model.config.name_or_path = str(folder.path)
    trainer.split_record.attach_to(model)

    results = {
        "task": spec.task.name,
        "output_dir": None if output_dir is None else str(output_dir),
        "num_parameters": model.num_parameters(),
        "train_seconds": round(fitted.seconds, 1),
        **findings.task_results.values,
        **findings.scores,
    }
    fold_record = None
    if findings.out_of_fold is not None:
        fold_record = encode_out_of_fold(findings.out_of_fold)
        results["cross_validation"] = results["validation"]
    options = recipe_options(spec, splits, recipe)
    plots = _draw_plots(spec, splits, fitted)
    report = findings.report
    run_name = Path(trainer.args.hub_model_id or folder.path).absolute().name

    files: dict[str, Content] = {RECIPE_NAME: format_recipe(options), RESULTS_NAME: results}
    files |= {f"{name}.png": plot for name, plot in plots.items()}
    files |= {f"report/{name}": content for name, content in report.files.items()}
    page = render_report_page(spec.task, model.config, run_name, findings.scores, plots, report.sections)
    files[f"report/{PAGE_NAME}"] = page
    files[CARD_NAME] = _format_card(spec, fitted, run_name, findings, file_names=list(files))
    with explain_write_errors(folder.path, ". What it held is unchanged"):
        model.save_pretrained(folder.staging)  # again, as the task's `finalize` may have changed it
        trainer.processing_class.save_pretrained(folder.staging)
        trainer.state.save_to_json(folder.staging / STATE_NAME)
        trainer.split_record.save(folder.staging)
        if fold_record is not None:
            write(folder.staging / OUT_OF_FOLD_NAME, fold_record)
        for name, content in files.items():
            write(folder.staging / name, content)
    folder.commit()

    report_plots = [content for content in report.files.values() if isinstance(content, Image.Image)]
    main_plot = plots.get("curves") or next(iter(report_plots), None)
    run = Run(
        results, output_dir, model, trainer.processing_class, _plot=main_plot, _recipe=options, _fold_record=fold_record
    )
    print_status("\n".join(run.summary()))
    if trainer.args.push_to_hub:
        run.scores["url"] = trainer.repository.upload(folder.path, "End of training").commit_url
    return run


def _draw_plots(spec: RunSpec, splits: Splits, fitted: FittedModel) -> dict[str, Image.Image]:
    task = spec.task
    plots = {}
    log_history = fitted.trainer.state.log_history
    if log_history:
        main_metric = task.main_metric_for(fitted.model.config)
        plots["curves"] = plot_learning_curves({task.name: History(log_history, main_metric)})

    request = None
    if task.num_card_samples:
        request = SampleRequest(num_images=task.num_card_samples)
    elif task.num_card_completions:
        dataset = splits.datasets.get("validation", splits.datasets["train"])
        images = islice(shuffled_images(dataset), task.num_card_completions)
        request = SampleRequest(complete=[download_if_remote(image) for image in images])
    if request is not None:
        with evaluation_mode(fitted.model):
            plots["samples"] = fitted.evaluator.inference.generate(fitted.model, request).plot()
    return plots


def _format_card(spec: RunSpec, fitted: FittedModel, name: str, findings: Findings, file_names: list[str]) -> str:
    scores = findings.scores
    flags = {name: value for name, value in spec.options.items() if name not in ("model", "data")}
    for source_name in flags.keys() & {"teacher", "unlabelled_data"}:
        flags[source_name] = recorded_name(flags[source_name])
    base_model = None
    if spec.request.is_pretrained:
        base_model = spec.model_name or "a model in memory"
    args = fitted.trainer.args
    facts = card_facts(
        spec.task,
        fitted.model.config,
        name,
        scores=flatten_scores(scores),
        base_model=base_model,
        dataset=name_of(spec.data),
        dataset_name=args.dataset_name,
        license=args.license,
        command=public_command(spec.task.name, spec.model_name, spec.data, flags),
        plots=file_names,
    )
    facts.usage = replace(facts.usage, note=" ".join(filter(None, [findings.inputs, facts.usage.note])))
    main_metric = spec.task.main_metric_for(fitted.model.config)
    remarks = [describe_leaks(split, split_scores, main_metric) for split, split_scores in scores.items()]
    remarks += [split_scores.get("remark") for split_scores in scores.values()]
    facts.remark = " ".join(filter(None, dict.fromkeys([*remarks, facts.remark])))
    return card_text(fitted.model, fitted.trainer.processing_class, facts)
