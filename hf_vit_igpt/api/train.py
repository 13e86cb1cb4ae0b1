"""`train`: from names and options to a trained, scored and saved model."""

import os
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from ..console import print_status
from ..data.loading import Source
from ..distributed import is_main_process
from ..global_state import restore_global_state
from ..models.base_processor import VisionImageProcessor
from ..ranges import checks_arguments
from ..run.arguments import join_process_group
from ..run.evaluation import evaluate_splits
from ..run.fitting import fit_model
from ..run.folder import open_run_folder
from ..run.folds import cross_validate
from ..run.model import init_model
from ..run.recipe import choose_recipe
from ..run.result import Run
from ..run.saving import Findings, save_run
from ..run.soft_labels import add_soft_labels
from ..run.spec import parse_spec
from ..run.speed_profile import add_speed_profile
from ..run.splits import keep_scorable_splits, load_and_split
from ..run.time_limit import divide_time
from ..tasks import get_task
from ..tasks.loading import Device, ModelSource


@checks_arguments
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
        task: A task's name, such as `"classification"`. `hf-vit-igpt train --help` lists them.
        data: Anything that `load_images` takes.
        output_dir: Gets the model, its card, its plots and its last checkpoint. Without it, no file is kept.
        model: A preset such as `"vit-nano"`, a folder, a Hub id, a `Run`, or a model in memory with its `processor`,
            of which a copy is trained. Each task has a default.
        device: Such as `"cpu"` or `"cuda:1"`. The default is the accelerator, if there is one.
        class_names: For the class ids 0, 1, ..., where the data has only ids.
        overwrite_output_dir: Replace an earlier run, once this one has ended well.
        method: For classification and regression: `head` fits a linear head on frozen features, and `finetune` or
            `auto`, the default, trains the network too.
        folds: For those tasks: score every training image out of fold, and then train on all of them. A pretrained
            model gets 3 folds by default, unless the data or `validation_fraction` gives a validation split.
        teacher: A trained model with the data's classes, to distil: one of ours, or a classifier of transformers.
        unlabelled_data: More images, which the teacher labels.
        **options: Any other flag of `hf-vit-igpt train`, such as `time_limit` or `group_by`: a field of
            `VisionTrainingArguments` or of the model's config, or an argument of `load_images`.
    """
    resume = options.pop("resume_from_checkpoint", None)
    options = {
        "model": model,
        "class_names": class_names,
        "method": method,
        "folds": folds,
        "teacher": teacher,
        "unlabelled_data": unlabelled_data,
        **options,
    }
    join_process_group(options, device)
    with open_run_folder(output_dir, resume, overwrite_output_dir) as folder, ExitStack() as cleanup:
        spec = parse_spec(get_task(task), data, folder, options, processor=processor, device=device, cleanup=cleanup)
        splits = load_and_split(spec)
        task_training = spec.make_task_training()
        initial = init_model(spec, task_training, splits)
        splits = keep_scorable_splits(spec, splits, initial)
        splits = add_soft_labels(spec, splits, initial)
        recipe = choose_recipe(spec, task_training, initial, splits)
        inputs = task_training.describe_inputs(initial.processor, recipe)
        if inputs is not None:
            print_status(inputs)

        budget = divide_time(spec, task_training, initial, splits, recipe)
        cross_validation = cross_validate(spec, task_training, initial, splits, recipe, budget)
        fitted = fit_model(spec, task_training, initial, splits, recipe, cross_validation, budget)
        if not is_main_process():
            return Run({}, folder.path, fitted.model, initial.processor)

        out_of_fold = cross_validation.out_of_fold
        task_results = task_training.finalize(fitted.model, initial, splits.datasets, fitted.recipe, out_of_fold)
        if out_of_fold is not None and task_results.held_out_outputs is not None:
            out_of_fold = replace(out_of_fold, outputs=task_results.held_out_outputs)
        train_split = splits.datasets["train"]
        add_speed_profile(task_training, fitted.model, initial.processor, train_split, task_results.token_reduction)
        findings = Findings(
            inputs=inputs,
            out_of_fold=out_of_fold,
            task_results=task_results,
            evaluations=evaluate_splits(initial, fitted, splits, out_of_fold),
            data_report=task_training.report_on_data(initial, splits.datasets, recipe, out_of_fold),
        )
        return save_run(spec, splits, recipe, fitted, findings)
