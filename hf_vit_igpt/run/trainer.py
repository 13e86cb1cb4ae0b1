"""The trainer of a fold, or of the run that gives the saved model."""

from contextlib import closing

from transformers import PrinterCallback
from transformers.trainer import DEFAULT_PROGRESS_CALLBACK

from ..console import print_status
from ..models.errors import as_input_error
from ..outputs.files import explain_write_errors
from ..tasks.base.training import InitialModel, Recipe
from ..training.console import Console
from ..training.rotation import ProtectUserFolders
from ..training.trainer import VisionTrainer
from .arguments import build_training_arguments
from .spec import RunSpec
from .splits import Splits


def build_trainer(spec: RunSpec, initial: InitialModel, splits: Splits, recipe: Recipe) -> VisionTrainer:
    train = splits.datasets["train"] if splits.distillation_set is None else splits.distillation_set
    args = build_training_arguments(spec, recipe.training_arguments, train, initial.model.config)
    with explain_write_errors(spec.folder.path), as_input_error("a training argument is wrong", ValueError):
        trainer = VisionTrainer(
            initial.model,
            args,
            train_dataset=train,
            eval_dataset=splits.datasets.get("validation"),
            processing_class=initial.processor,
            task=spec.task.name,
        )
    trainer.remove_callback(PrinterCallback if args.disable_tqdm else DEFAULT_PROGRESS_CALLBACK)
    trainer.add_callback(ProtectUserFolders(spec.folder.path))
    return trainer


def take_steps(spec: RunSpec, trainer: VisionTrainer) -> None:
    num_parameters = trainer.network.num_parameters(only_trainable=True)
    print_status(f"Training {num_parameters:,} parameters on {trainer.args.device}.")
    with closing(Console(spec.task.main_metric_for(trainer.network.config))) as console:
        trainer.add_callback(console)
        trainer.train(resume_from_checkpoint=spec.folder.checkpoint)
