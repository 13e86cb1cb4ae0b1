"""Trainer's card and Hub methods, replaced so that a push holds the model's code and nothing private."""

import logging
import shutil
import tempfile
from pathlib import Path
from typing import Any

from transformers import Trainer
from transformers.trainer import TRAINING_ARGS_NAME
from transformers.trainer_utils import HubStrategy
from transformers.utils import PushInProgress

from ..hub.loading import is_adapter
from ..hub.model_card import PLOTS, card_text
from ..hub.uploading import Repository, shared_files, suggest_retry_command
from ..models.remote_code import LOCAL_PATHS_FILE
from ..outputs.files import write
from ..outputs.folders import OutputFolder
from ..outputs.ownership import CARD_NAME
from ..plots.curves import History, plot_learning_curves
from ..tasks.task import Task, card_facts

logger = logging.getLogger(__name__)

_PRIVATE_FILES = (TRAINING_ARGS_NAME, LOCAL_PATHS_FILE)
_TIMINGS = ("runtime", "samples_per_second", "steps_per_second", "model_preparation_time")


def split_scores(metrics: dict[str, Any], prefix: str) -> dict[str, Any]:
    named = {name.removeprefix(f"{prefix}_"): value for name, value in metrics.items() if name.startswith(f"{prefix}_")}
    return {name: value for name, value in named.items() if name not in _TIMINGS}


class SharingMixin(Trainer):
    task: Task | None
    repository: Repository
    hub_model_id: str | None
    push_in_progress: Any = None

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        if self.is_world_process_zero():
            self._prepare_repository(token, private, self.args.hub_revision)

    @property
    def _repository_name(self) -> str:
        return self.hub_model_id or self.args.hub_model_id or Path(self.args.output_dir).absolute().name

    def _prepare_repository(self, token: str | None, private: bool | None, revision: str | None) -> None:
        args = self.args
        private = args.hub_private_repo if private is None else private
        self.repository = Repository.prepare(
            self._repository_name, private, revision, token or args.hub_token, args.license
        )
        self.hub_model_id = self.repository.repo_id

    def _final_scores(self) -> dict[str, dict[str, Any]]:
        """Only scores of the weights that the model holds now."""
        state = self.state
        step = state.best_global_step if self.args.load_best_model_at_end else state.global_step
        logged = [entry for entry in state.log_history if entry["step"] == step and "eval_runtime" in entry]
        return ({"validation": split_scores(logged[0], "eval")} if logged else {}) | self.scores_since_training

    def create_model_card(
        self,
        *,
        license: str | None = None,
        tags: str | list[str] | None = None,
        model_name: str | None = None,
        finetuned_from: str | None = None,
        dataset: str | None = None,
        scores: dict[str, dict[str, Any]] | None = None,
        command: str | None = None,
        **stock_arguments: Any,
    ) -> None:
        """Write README.md and the learning curves. Of Trainer's other arguments, only `dataset_tags` has an effect."""
        if not self.is_world_process_zero() or self.task is None:
            return
        folder, dataset = (
            Path(self.args.output_dir),
            self.args.dataset_name or stock_arguments.get("dataset_tags") or dataset,
        )
        output = OutputFolder(folder)
        if output.is_users("curves.png"):
            logger.warning(f"{folder / 'curves.png'} is your own, so the learning curves do not replace it.")
        else:
            history = History(self.state.log_history, self.task.main_metric)
            output.add({"curves.png": plot_learning_curves({self.task.name: history})})
        facts = card_facts(
            self.task,
            model_name or Path(self.args.hub_model_id or folder).absolute().name,
            scores=self._final_scores() if scores is None else scores,
            base_model=self.network.name_or_path if finetuned_from is None else finetuned_from,
            dataset=dataset[0] if isinstance(dataset, list) else dataset,
            license=license or self.args.license,
            command=command,
            tags=[tags] if isinstance(tags, str) else tags or (),
            plots=[name for name in PLOTS if name in output.replaceable],
        )
        with output.replacing() as staging:
            write(staging / CARD_NAME, card_text(self.plain_model(), self.processing_class, facts))

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card_arguments: Any,
    ) -> Any:
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        self.save_model(_internal_call=True)
        if not self.is_world_process_zero():
            return None
        self.create_model_card(**card_arguments)
        self._finish_current_push()
        revision, private = (
            revision or self.args.hub_revision,
            self.args.hub_private_repo if private is None else private,
        )
        with suggest_retry_command(self.args.output_dir, self._repository_name, revision, private=private):
            self._prepare_repository(token, private, revision)
        arguments = Path(self.args.output_dir), commit_message or "End of training"
        if blocking:
            return self.repository.upload(*arguments)
        return self.repository.api.run_as_future(self.repository.upload, *arguments)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        args, checkpoint = self.args, Path(checkpoint_folder)
        busy = self.push_in_progress is not None and not self.push_in_progress.is_done()
        if (
            not self.is_world_process_zero()
            or args.hub_strategy == HubStrategy.END
            or (busy and not args.hub_always_push)
        ):
            return
        self.callback_handler.on_push_begin(args, self.state, self.control)
        files = {} if is_adapter(checkpoint) else {file.name: file for file in shared_files(checkpoint)}
        if args.hub_strategy != HubStrategy.EVERY_SAVE:
            prefix = "last-checkpoint" if args.hub_strategy == HubStrategy.CHECKPOINT else checkpoint.name
            resumable = [file for file in checkpoint.iterdir() if file.is_file() and file.name not in _PRIVATE_FILES]
            files |= {f"{prefix}/{file.name}": file for file in resumable}
        if files:
            # Training goes on, and may delete the checkpoint before the upload ends.
            staging = tempfile.TemporaryDirectory(prefix=".upload-", dir=args.output_dir)
            staged = {file: shutil.copy(file, staging.name) for file in set(files.values())}
            copies = {name: staged[file] for name, file in files.items()}
            job = self.repository.api.run_as_future(self._upload_staged, staging, copies, self.state.global_step)
            self.push_in_progress = PushInProgress([*(self.push_in_progress.jobs if busy else ()), job])

    def _upload_staged(self, staging: tempfile.TemporaryDirectory, files: dict[str, str], step: int) -> None:
        with staging:
            try:
                self.repository.commit(files, f"Training in progress, step {step}")
            except OSError as error:
                logger.warning(f"Step {step} was not uploaded, and training goes on: {error}")
